//! A buffer that can tell whether it kept its contents, without all of it being written or read.

use std::ops::Range;

use devheap::{Buffer, Result, Stream};

const STAMPS: u64 = 8;
const STAMP_BYTES: u64 = 4096;

pub struct Stamped {
    buffer: Buffer,
    byte: u8,
}

impl Stamped {
    /// Allocates `len` bytes. Buffers whose numbers are close get different stamps.
    pub fn new(stream: &Stream, len: u64, number: usize) -> Result<Self> {
        let (mut buffer, byte) = (stream.alloc(len)?, (number % 200) as u8 + 1);
        places(len).try_for_each(|place| stream.fill(&mut buffer.view_mut(place)?, byte))?;
        Ok(Self { buffer, byte })
    }

    pub fn len(&self) -> u64 {
        self.buffer.len()
    }

    pub fn is_intact(&self, stream: &Stream) -> anyhow::Result<bool> {
        for place in places(self.len()) {
            let mut pinned = stream.heap().pinned(place.end - place.start)?;
            // Pinned memory is reused, and may still hold the stamp that is looked for.
            pinned.fill(0);
            let found = stream.download(&self.buffer.view(place)?, pinned)?.wait()?;
            if found.iter().any(|&byte| byte != self.byte) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Spread evenly, from the first byte to the last.
fn places(len: u64) -> impl Iterator<Item = Range<u64>> {
    let bytes = STAMP_BYTES.min(len);
    (0..STAMPS).map(move |index| (len - bytes) * index / (STAMPS - 1)).map(move |start| start..start + bytes)
}

/// How many of the buffers have lost a stamp.
pub fn count_damaged(buffers: &[Stamped], stream: &Stream) -> anyhow::Result<usize> {
    buffers.iter().map(|buffer| Ok(usize::from(!buffer.is_intact(stream)?))).sum()
}
