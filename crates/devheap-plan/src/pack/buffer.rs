//! What a caller says about one buffer.

use std::ops::Range;

/// Bytes that need a place for some time. Times are half open: a buffer may start when another ends.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Buffer {
    pub(super) lifetime: Range<i64>,
    pub(super) size: u64,
    pub(super) alignment: u64,
    pub(super) fixed: Option<u64>,
    pub(super) hint: Option<u64>,
    gaps: Vec<Holding>,
}

/// The bytes of itself that a buffer holds for a while.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Holding {
    pub time: Range<i64>,
    pub bytes: Range<u64>,
}

impl Buffer {
    /// A buffer that may go anywhere.
    pub fn new(lifetime: Range<i64>, size: u64) -> Self {
        Self { lifetime, size, alignment: 1, fixed: None, hint: None, gaps: Vec::new() }
    }

    /// Its offset must be a multiple of this, which need not be a power of two.
    pub fn alignment(self, alignment: u64) -> Self {
        Self { alignment, ..self }
    }

    /// It must have this offset.
    pub fn at(self, offset: u64) -> Self {
        Self { fixed: Some(offset), ..self }
    }

    /// The first answer puts it here, if that is free. Lower answers may move it.
    pub fn hint(self, offset: u64) -> Self {
        Self { hint: Some(offset), ..self }
    }

    /// It holds no space during this part of its life, and has the same offset before and after.
    pub fn gap(self, time: Range<i64>) -> Self {
        self.partial_gap(time, 0..0)
    }

    /// It holds only these bytes of itself during this part of its life.
    pub fn partial_gap(mut self, time: Range<i64>, bytes: Range<u64>) -> Self {
        self.gaps.push(Holding { time, bytes });
        self
    }

    /// What it holds, in order of time, with nothing empty.
    pub(super) fn holdings(&self) -> Result<Vec<Holding>, Fault> {
        if self.lifetime.end < self.lifetime.start {
            return Err(Fault::EndsBeforeItStarts);
        }
        if self.alignment == 0 {
            return Err(Fault::ZeroAlignment);
        }
        if self.fixed.is_some_and(|offset| offset % self.alignment != 0) {
            return Err(Fault::Misaligned);
        }
        let mut gaps = self.gaps.clone();
        gaps.sort_by_key(|gap| (gap.time.start, gap.time.end));
        let (mut holdings, mut since) = (Vec::new(), self.lifetime.start);
        for gap in gaps {
            if gap.time.start < since || gap.time.end < gap.time.start || self.lifetime.end < gap.time.end {
                return Err(Fault::GapOutsideLife);
            }
            if gap.bytes.end < gap.bytes.start || self.size < gap.bytes.end {
                return Err(Fault::GapOutsideBytes);
            }
            holdings.push(Holding { time: since..gap.time.start, bytes: 0..self.size });
            since = gap.time.end;
            holdings.push(gap);
        }
        holdings.push(Holding { time: since..self.lifetime.end, bytes: 0..self.size });
        holdings.retain(|holding| !holding.time.is_empty() && !holding.bytes.is_empty());
        Ok(holdings)
    }
}

/// A buffer that cannot be packed as it is described.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("buffer {buffer}: {fault}")]
#[non_exhaustive]
pub struct InvalidProblem {
    /// Its place in the list.
    pub buffer: usize,
    /// What is wrong with it.
    pub fault: Fault,
}

/// What is wrong with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// Its lifetime runs backwards.
    #[error("it ends before it starts")]
    EndsBeforeItStarts,
    /// An alignment is at least 1.
    #[error("its alignment is 0")]
    ZeroAlignment,
    /// It cannot have both its fixed offset and its alignment.
    #[error("its fixed offset is not a multiple of its alignment")]
    Misaligned,
    /// A gap's times are wrong.
    #[error("a gap runs backwards, overlaps another or reaches outside its life")]
    GapOutsideLife,
    /// A partial gap's bytes are wrong.
    #[error("a gap holds bytes that run backwards or reach past its size")]
    GapOutsideBytes,
    /// With it, the buffers stacked on each other would not end below 2^63.
    #[error("the sizes, alignments and offsets up to here add up to 2^63 or more")]
    Overflow,
    /// It shares bytes with the buffer at this place in the list, and both are fixed.
    #[error("its fixed offset collides with that of buffer {0}")]
    Collides(usize),
}
