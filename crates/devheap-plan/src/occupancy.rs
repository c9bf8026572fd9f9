//! Which bytes are taken, and when.

use std::ops::Range;

/// A set of bytes, as sorted runs that do not touch.
#[derive(Clone, Debug, Default)]
pub(crate) struct ByteSet(Vec<Range<u64>>);

impl ByteSet {
    pub fn insert(&mut self, bytes: Range<u64>) {
        let runs = &mut self.0;
        let first = runs.partition_point(|run| run.end < bytes.start);
        let touched = runs[first..].iter().take_while(|run| run.start <= bytes.end).count();
        if touched == 0 {
            runs.insert(first, bytes);
        } else {
            runs[first] = bytes.start.min(runs[first].start)..bytes.end.max(runs[first + touched - 1].end);
            runs.drain(first + 1..first + touched);
        }
    }

    pub fn runs(&self) -> &[Range<u64>] {
        &self.0
    }
}

/// Offsets up to `end`, with a wall at every multiple of `max_range`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Space {
    pub end: u64,
    pub max_range: u64,
}

impl Space {
    /// The lowest offset from `offset` on where `size` bytes, at most a range, straddle no wall.
    pub fn next_offset(self, offset: u64, size: u64) -> Option<u64> {
        let to_wall = self.max_range - offset % self.max_range;
        let offset = if size <= to_wall { offset } else { offset.checked_add(to_wall)? };
        (offset.checked_add(size)? <= self.end).then_some(offset)
    }

    /// The lowest offset where `size` bytes avoid every list of sorted runs in `taken`.
    pub fn first_fit(self, size: u64, mut taken: Vec<&[Range<u64>]>) -> Option<u64> {
        let mut offset = self.next_offset(0, size)?;
        loop {
            let tried = offset;
            for runs in &mut taken {
                while let Some(run) = runs.first().filter(|run| run.start < offset + size) {
                    if run.end > offset {
                        offset = self.next_offset(run.end, size)?;
                    }
                    *runs = &runs[runs.partition_point(|run| run.end <= offset)..];
                }
            }
            if offset == tried {
                return Some(offset);
            }
            taken.retain(|runs| !runs.is_empty());
        }
    }
}
