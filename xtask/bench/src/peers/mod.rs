//! Other Rust allocators, each behind a mutex so that it is as thread-safe as the heap.

#[cfg(feature = "gpu-allocator")]
mod gpu;
mod offset;

use anyhow::Result;
use devheap_trace::Trace;

#[cfg(feature = "gpu-allocator")]
pub use self::gpu::GpuAllocator;
pub use self::offset::OffsetAllocator;
use crate::replay::{Allocator, Replay};

/// Every block starts at a multiple of this, as in PyTorch.
const ALIGNMENT: u64 = 512;

pub trait Peer: Allocator + Sized {
    /// An allocator that can hold this many live blocks.
    fn with_room_for(blocks: usize) -> Result<Self>;

    /// How large a device must be at least, now that `newest` has been allocated.
    fn footprint(&self, newest: &Self::Block) -> u64;
}

pub fn peak_footprint(peer: &impl Peer, trace: &Trace) -> Result<u64> {
    let mut peak = 0;
    let mut replay = Replay::new(peer, trace);
    replay.play(|block| peak = peer.footprint(block).max(peak))?;
    replay.rewind()?;
    Ok(peak)
}

#[cfg(test)]
mod tests {
    use devheap_trace::Event::{Alloc, Free};

    use super::*;

    #[test]
    fn a_footprint_counts_a_hole_that_is_too_small_to_reuse() -> Result<()> {
        let alloc = |id, size| Alloc { id, size, stream: 0 };
        let trace = Trace::from_events([alloc(0, 1024), alloc(1, 1), Free { id: 0 }, alloc(2, 2048)])?;
        assert_eq!(
            peak_footprint(&OffsetAllocator::with_room_for(trace.slots())?, &trace)?,
            1024 + 512 + 2048
        );
        Ok(())
    }
}
