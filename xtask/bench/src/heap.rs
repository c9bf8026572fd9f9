//! devheap itself, through its public API.

use anyhow::Result;
use devheap::sim::SimDevice;
use devheap::{Buffer, Heap, Stream};

use crate::replay::Allocator;

/// The size of the device that PyTorch's peer gets.
const CAPACITY: u64 = 1 << 40;

/// A heap with default settings, on the simulator.
pub fn simulated() -> Result<Heap> {
    Ok(Heap::builder(SimDevice::builder().capacity(CAPACITY).build()).build()?)
}

impl Allocator for Stream {
    type Block = Buffer;

    fn alloc(&self, size: u64) -> Result<Buffer> {
        Ok(Stream::alloc(self, size)?)
    }

    fn free(&self, buffer: Buffer) -> Result<()> {
        drop(buffer);
        Ok(())
    }
}
