//! The offset-allocator crate. Its offsets have 32 bits, so it counts in units of the alignment: 2 TiB in all.

use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};
use offset_allocator::Allocation;

use super::{ALIGNMENT, Peer};
use crate::replay::Allocator;

pub struct OffsetAllocator(Mutex<offset_allocator::Allocator>);

impl OffsetAllocator {
    fn lock(&self) -> MutexGuard<'_, offset_allocator::Allocator> {
        self.0.lock().expect("no thread panics under the lock")
    }
}

impl Allocator for OffsetAllocator {
    type Block = Allocation;

    fn alloc(&self, size: u64) -> Result<Allocation> {
        let units = u32::try_from(size.div_ceil(ALIGNMENT).max(1)).ok();
        let block = units.and_then(|units| self.lock().allocate(units));
        block.with_context(|| format!("offset-allocator has no room for {size} bytes"))
    }

    fn free(&self, block: Allocation) -> Result<()> {
        self.lock().free(block);
        Ok(())
    }
}

impl Peer for OffsetAllocator {
    fn with_room_for(blocks: usize) -> Result<Self> {
        // Each block may have a hole before it, and a split needs spare nodes.
        let nodes = u32::try_from(2 * blocks + 16)?;
        Ok(Self(Mutex::new(offset_allocator::Allocator::with_max_allocs(u32::MAX, nodes))))
    }

    fn footprint(&self, newest: &Allocation) -> u64 {
        u64::from(newest.offset + self.lock().allocation_size(*newest)) * ALIGNMENT
    }
}
