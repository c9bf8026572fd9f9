//! PyTorch's graph pools, and the captures into them.
//!
//! PyTorch says when a capture begins and ends, but not which streams join it, so the driver is asked. Nor does it
//! say when or where a graph is replayed, so a pool outlives its graphs until the whole device is seen idle.

use std::collections::HashMap;
use std::thread::{self, ThreadId};

use devheap::cuda::CudaDevice;
use devheap::{Capture, GraphPool, Result, Stream};

use super::libtorch::PoolId;

#[derive(Default)]
pub struct Graphs {
    pools: HashMap<PoolId, Pool>,
    captures: Vec<Underway>,
    /// Pools whose graphs are destroyed, though a replay may still be running.
    pub released: Vec<GraphPool>,
}

struct Pool {
    memory: GraphPool,
    graphs: usize,
}

struct Underway {
    capture: Capture,
    pool: PoolId,
    origin: Stream,
    thread: ThreadId,
    /// Whether the driver's capture, which follows PyTorch's announcement, was seen to have begun.
    has_begun: bool,
}

impl Graphs {
    #[inline]
    pub fn is_capturing(&self) -> bool {
        !self.captures.is_empty()
    }

    pub fn begin(&mut self, id: PoolId, origin: &Stream) -> Result<()> {
        self.end_failed()?;
        let memory = match self.pools.get(&id) {
            Some(pool) => pool.memory.clone(),
            None => origin.heap().graph_pool()?,
        };
        // SAFETY: the driver's capture begins next. PyTorch asks its users to keep a graph's inputs alive and not to
        // replay a pool's graphs at once. Replays are not submitted, which `released` makes up for; and a pool has
        // only memory whose work had ended, so a first replay has nothing to wait for.
        let capture = unsafe { origin.begin_capture(&memory) }?;
        self.pools.entry(id).or_insert(Pool { memory, graphs: 0 }).graphs += 1;
        let (origin, thread) = (origin.clone(), thread::current().id());
        self.captures.push(Underway { capture, pool: id, origin, thread, has_begun: false });
        Ok(())
    }

    pub fn end(&mut self, id: PoolId) {
        self.captures.retain(|underway| underway.pool != id);
    }

    pub fn release(&mut self, id: PoolId) {
        let Some(pool) = self.pools.get_mut(&id) else { return };
        pool.graphs -= 1;
        if pool.graphs == 0 {
            self.released.extend(self.pools.remove(&id).map(|pool| pool.memory));
        }
    }

    /// Tells the heap if the stream has joined a capture.
    pub fn follow(&mut self, stream: &Stream) -> Result<()> {
        self.end_failed()?;
        let Some(id) = capture_id(stream)? else { return Ok(()) };
        for underway in &mut self.captures {
            if capture_id(&underway.origin)? == Some(id) {
                // SAFETY: as in `begin`, and during a capture every allocation comes here first.
                return unsafe { underway.capture.note_joined(stream) };
            }
        }
        Ok(())
    }

    /// Ends the captures that the driver has ended. PyTorch 2.11 does not report the end of one that failed.
    pub fn end_failed(&mut self) -> Result<()> {
        for at in (0..self.captures.len()).rev() {
            let underway = &mut self.captures[at];
            if capture_id(&underway.origin)?.is_some() {
                underway.has_begun = true;
            } else if underway.has_begun || underway.thread == thread::current().id() {
                self.captures.remove(at);
            }
        }
        Ok(())
    }
}

fn capture_id(stream: &Stream) -> Result<Option<u64>> {
    let device = stream.backend_as::<CudaDevice>().expect("PyTorch's streams are CUDA's");
    // SAFETY: the handle is this device's, and lives as long as the stream.
    Ok(unsafe { device.capture_id(stream.handle()) }?)
}
