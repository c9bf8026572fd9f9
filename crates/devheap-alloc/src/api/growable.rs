use std::ops::{Deref, RangeBounds};

use super::view::sealed::Sealed;
use crate::heap::Wanted;
use crate::{Buffer, InvalidRequest, Readable, Result, Stream, View, ViewMut, Writable};

/// A buffer that grows in place, as a KV cache does. Its addresses are reserved at once, and memory is mapped
/// behind them page by page.
#[derive(Debug)]
pub struct Growable {
    buffer: Buffer,
    max_len: u64,
    /// Keeps a handle to the heap that can be allocated from.
    stream: Stream,
}

impl Stream {
    /// Allocates `len` bytes that can grow to `max_len`. It needs virtual memory.
    ///
    /// A buffer with no bytes has no address yet: it gets one when it first grows.
    pub fn alloc_growable(&self, len: u64, max_len: u64) -> Result<Growable> {
        self.shared().settings().ensure_pages()?;
        let mut growable = Growable { buffer: self.alloc(0)?, max_len, stream: self.clone() };
        growable.grow(len)?;
        Ok(growable)
    }
}

impl Growable {
    /// The most that it can grow to.
    pub fn max_len(&self) -> u64 {
        self.max_len
    }

    /// Makes the buffer at least `len` bytes long, without waiting for the work that uses it. The address and the
    /// contents stay, and the new bytes hold anything. On an error it is as it was.
    pub fn grow(&mut self, len: u64) -> Result<()> {
        if len > self.max_len {
            return Err(InvalidRequest::OutOfBounds { start: 0, end: len, len: self.max_len }.into());
        }
        if len <= self.buffer.len() {
            return Ok(());
        }
        if !self.buffer.is_empty() {
            return self.stream.shared().extend(&mut self.buffer.0, len);
        }
        self.buffer =
            self.stream.alloc_one(len, Wanted { max_len: Some(self.max_len), ..Wanted::default() })?;
        Ok(())
    }

    /// See [`Buffer::view_mut`].
    pub fn view_mut(&mut self, bytes: impl RangeBounds<u64>) -> Result<ViewMut<'_>> {
        self.buffer.view_mut(bytes)
    }
}

impl Deref for Growable {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl Sealed for Growable {
    fn bytes(&self) -> View<'_> {
        self.buffer.bytes()
    }
}

impl Readable for Growable {}
impl Writable for Growable {}
