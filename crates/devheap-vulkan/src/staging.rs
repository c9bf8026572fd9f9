//! A stream's staging buffer. The host fills or empties one half while the device works on the other.

use std::ops::Range;
use std::sync::Arc;

use devheap_backend::Result;

use crate::limits::ALIGNMENT;
use crate::memory::{HostBuffer, Memory, Purpose};

const SIZE: u64 = 8 << 20;

pub(crate) struct Staging {
    pub buffer: Arc<HostBuffer>,
    /// The half that slots are taken from.
    half: usize,
    /// How many of its bytes are taken.
    taken: u64,
    /// For each half, the stream's value after which it is free.
    busy_until: [u64; 2],
}

impl Staging {
    pub fn new(memory: &Memory) -> Result<Self> {
        let size = SIZE.min(memory.largest_buffer());
        let buffer = Arc::new(memory.host_buffer(Purpose::Staging, size - size % (2 * ALIGNMENT))?);
        Ok(Self { buffer, half: 0, taken: 0, busy_until: [0; 2] })
    }

    /// Room for up to `len` bytes, which shares no atom with any other. If this half is full, it first calls
    /// `wait` with the value that frees the other.
    pub fn slot(&mut self, len: u64, wait: impl FnOnce(u64) -> Result<()>) -> Result<Range<u64>> {
        let half_size = self.buffer.len / 2;
        if self.taken == half_size {
            wait(self.busy_until[1 - self.half])?;
            (self.half, self.taken) = (1 - self.half, 0);
        }
        let start = self.half as u64 * half_size + self.taken;
        let len = len.min(half_size - self.taken);
        self.taken += len.next_multiple_of(ALIGNMENT);
        Ok(start..start + len)
    }

    /// Says that the last slot is in use until the stream has reached the value.
    pub fn hold_until(&mut self, value: u64) {
        self.busy_until[self.half] = value;
    }
}
