//! Borrowed parts of buffers.

use std::ops::{Bound, RangeBounds};

use crate::{Buffer, InvalidRequest, Result, Stream};

/// Part of a [`Buffer`], to read.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(crate) buffer: &'a Buffer,
    pub(crate) offset: u64,
    len: u64,
}

impl<'a> View<'a> {
    pub(crate) fn whole(buffer: &'a Buffer) -> Self {
        Self { buffer, offset: 0, len: buffer.len() }
    }

    /// The number of bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.buffer.address() + self.offset
    }

    /// Part of this view.
    pub fn view(&self, bytes: impl RangeBounds<u64>) -> Result<View<'a>> {
        let start = match bytes.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match bytes.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            return Err(InvalidRequest::OutOfBounds { start, end, len: self.len }.into());
        }
        Ok(Self { buffer: self.buffer, offset: self.offset + start, len: end - start })
    }

    /// [`Buffer::record_use`] for the buffer that this is a view of.
    pub fn record_use(&self, stream: &Stream) -> Result<()> {
        self.buffer.record_use(stream)
    }
}

/// Part of a [`Buffer`], to write. It borrows the whole buffer exclusively.
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl ViewMut<'_> {
    /// The same bytes, to read or to ask about.
    pub fn as_view(&self) -> View<'_> {
        self.0
    }

    /// Part of this view.
    pub fn view_mut(&mut self, bytes: impl RangeBounds<u64>) -> Result<ViewMut<'_>> {
        self.0.view(bytes).map(ViewMut)
    }
}

pub(crate) mod sealed {
    pub trait Sealed {
        fn bytes(&self) -> super::View<'_>;
    }
}

/// Device bytes that work can read: a [`Buffer`], a [`View`] or a [`ViewMut`].
pub trait Readable: sealed::Sealed {}

/// Device bytes that work can write: a [`Buffer`] or a [`ViewMut`].
pub trait Writable: Readable {}

impl sealed::Sealed for Buffer {
    fn bytes(&self) -> View<'_> {
        View::whole(self)
    }
}

impl sealed::Sealed for View<'_> {
    fn bytes(&self) -> View<'_> {
        *self
    }
}

impl sealed::Sealed for ViewMut<'_> {
    fn bytes(&self) -> View<'_> {
        self.0
    }
}

impl Readable for Buffer {}
impl Readable for View<'_> {}
impl Readable for ViewMut<'_> {}
impl Writable for Buffer {}
impl Writable for ViewMut<'_> {}
