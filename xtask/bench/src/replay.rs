//! Replays a trace's `alloc` and `free` rows, on one stream of any allocator.

use anyhow::Result;
use devheap_trace::{Row, Trace};

use crate::timing;

pub trait Allocator: Sync {
    type Block;

    fn alloc(&self, size: u64) -> Result<Self::Block>;
    fn free(&self, block: Self::Block) -> Result<()>;
}

pub struct Replay<'a, A: Allocator> {
    allocator: &'a A,
    trace: &'a Trace,
    slots: Vec<Option<A::Block>>,
}

impl<'a, A: Allocator> Replay<'a, A> {
    pub fn new(allocator: &'a A, trace: &'a Trace) -> Self {
        Self { allocator, trace, slots: (0..trace.slots()).map(|_| None).collect() }
    }

    /// Plays every row, and shows each new block to `observe`.
    pub fn play(&mut self, mut observe: impl FnMut(&A::Block)) -> Result<()> {
        for &row in self.trace.rows() {
            match row {
                Row::Alloc { slot, size, .. } => {
                    observe(self.slots[slot as usize].insert(self.allocator.alloc(size)?))
                }
                Row::Free { slot } => {
                    self.allocator
                        .free(self.slots[slot as usize].take().expect("a trace frees only live blocks"))?;
                }
                Row::Record { .. } | Row::Step | Row::Oom { .. } => {}
            }
        }
        Ok(())
    }

    /// Frees what the trace left live.
    pub fn rewind(&mut self) -> Result<()> {
        self.slots.iter_mut().filter_map(Option::take).try_for_each(|block| self.allocator.free(block))
    }
}

pub fn ns_per_op(allocator: &impl Allocator, trace: &Trace) -> Result<f64> {
    let mut replay = Replay::new(allocator, trace);
    timing::warm_median_ns(trace.ops(), || {
        let time = timing::cpu_time(|| replay.play(|_| ()))?;
        replay.rewind()?;
        Ok(time)
    })
}
