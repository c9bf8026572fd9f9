//! A snapshot's private pools in a trace, which has no pools.
//!
//! A pool keeps its memory when its blocks are freed, so a trace of those blocks would fit a device that the job does
//! not. In their place it gets the memory that the pool takes, for as long as the pool lives.

use std::collections::{BTreeMap, HashMap};

use devheap_trace::{Call, Event, History, InvalidEvent, Trace, TraceBuilder};

use crate::replay::{self, Observations, PoolGrowth};
use crate::status::{Failure, Result};

const POOLS: &str = "A trace has no private pools, so it holds the memory that each graph's pool takes in place of \
    the pool's blocks.";

const PLAIN_HEAP: &str = "A trace is replayed on a plain heap, with none of PyTorch's rules for streams, captures \
    and empty_cache, so its figures can differ from the job's, and near the limit its verdict too. For those of \
    devheap.torch, replay the snapshot.";

/// Makes a snapshot's trace need the memory that its pools keep, and says in the warnings how the two still differ.
pub(super) fn make_plain(history: &mut History) -> Result<()> {
    let Some(recorded) = &history.recorded else { return Ok(()) };
    let differs = history.trace.stream_ids().len() > 1 || !recorded.calls.is_empty();
    if recorded.has_private_pools() {
        let observations = replay::observe(history)?;
        history.trace = with_pools_as_blocks(history, &observations)
            .map_err(|error| Failure::BadInput(format!("cannot make a trace of the snapshot: {error}")))?;
        history.warnings.push(POOLS.into());
    }
    if differs {
        history.warnings.push(PLAIN_HEAP.into());
    }
    Ok(())
}

#[derive(Default)]
struct Pool {
    /// The ids of the blocks that stand for its memory.
    memory: Vec<u64>,
    /// By id, the `alloc` of each of its own blocks that is live.
    blocks: BTreeMap<u64, Event>,
}

fn with_pools_as_blocks(history: &History, observed: &Observations) -> Result<Trace, InvalidEvent> {
    let mut trace = TraceBuilder::new();
    let mut pools = HashMap::<u32, Pool>::new();
    let mut pool_of_block = HashMap::new();
    let mut growth = observed.pool_growth.iter().peekable();
    // A snapshot's blocks are numbered from 0.
    let mut next_id = history.trace.alloc_ids().len() as u64;
    for (row, event) in replay::rows(history).zip(history.trace.events()) {
        for call in row.calls() {
            let Call::ReleasePool { pool } = call else { continue };
            let Pool { memory, blocks } = pools.remove(&pool).unwrap_or_default();
            memory.into_iter().try_for_each(|id| trace.push(Event::Free { id }))?;
            for (id, alloc) in blocks {
                pool_of_block.remove(&id);
                trace.push(alloc)?;
            }
        }
        while let Some(&PoolGrowth { pool, bytes, .. }) = growth.next_if(|growth| growth.row == row.index) {
            pools.entry(pool).or_default().memory.push(next_id);
            trace.push(Event::Alloc { id: next_id, size: bytes, stream: 0 })?;
            next_id += 1;
        }
        // Past a row that did not fit the simulator, a pool's size is unknown and its blocks stay.
        match (event, row.pool.filter(|_| row.index < observed.rows)) {
            (Event::Alloc { id, .. }, Some(pool)) => {
                pools.entry(pool).or_default().blocks.insert(id, event);
                pool_of_block.insert(id, pool);
            }
            (Event::Oom { .. }, Some(_)) => {}
            (Event::Free { id }, _) => match pool_of_block.remove(&id) {
                Some(pool) => _ = pools.entry(pool).or_default().blocks.remove(&id),
                None => trace.push(event)?,
            },
            _ => trace.push(event)?,
        }
    }
    Ok(trace.finish())
}
