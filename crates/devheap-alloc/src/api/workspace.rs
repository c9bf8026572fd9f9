//! Memory in which the caller chooses the offsets.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use devheap_backend::Span;

use crate::heap::Shared;
use crate::pools::{PartKey, WorkspaceKey};
use crate::{Result, Stream, View, ViewMut};

/// Contiguous device memory that a plan lays out: the caller [places](Self::place) parts at offsets of its own
/// choice, and the heap still orders every reuse. A wrong plan is an error or a wait, never a corrupted byte.
///
/// Dropping it gives back all the bytes that no part has. The parts stay valid, and each gives back its own.
pub struct Workspace {
    shared: Arc<Shared>,
    key: WorkspaceKey,
    span: Span,
}

/// Bytes of a [`Workspace`], with any contents at first.
///
/// Work reaches them only through [`Stream::submit`] and the copies, which track each part apart from its
/// neighbours. Its first use waits, on the device, for the work on the parts that had these bytes before,
/// even on a stream that [may block](crate::StreamOptions::may_block): the caller's plan asked for that order.
pub struct Part {
    pub(crate) shared: Arc<Shared>,
    /// `None` if it is empty.
    pub(crate) key: Option<PartKey>,
    pub(crate) span: Span,
}

impl Stream {
    /// Allocates a workspace of at least `len` bytes. Out-of-memory errors and dumps call it `label`.
    pub fn alloc_workspace(&self, len: u64, label: impl Into<Arc<str>>) -> Result<Workspace> {
        let (shared, label) = (self.shared(), label.into());
        shared.device().ensure_alive()?;
        let (key, span) = shared.change(|heap| heap.open_workspace(self.index(), len, label))?;
        Ok(Workspace { shared: shared.clone(), key, span })
    }
}

impl Workspace {
    /// Where the bytes are.
    pub fn span(&self) -> Span {
        self.span
    }

    /// Lends `len` bytes at `offset`, a multiple of the device's alignment. No live part may have any of them.
    pub fn place(&self, offset: u64, len: u64) -> Result<Part> {
        let key = self.shared.lock()?.place_part(self.key, offset, len)?;
        Ok(Part { shared: self.shared.clone(), key, span: self.span.part(offset, len) })
    }
}

impl Part {
    /// Where the bytes are.
    pub fn span(&self) -> Span {
        self.span
    }

    /// Some of the bytes, to read. A use of a view counts as a use of the whole part.
    pub fn view(&self, bytes: impl RangeBounds<u64>) -> Result<View<'_>> {
        View::of_part(self).view(bytes)
    }

    /// Some of the bytes, to write. A use of a view counts as a use of the whole part.
    pub fn view_mut(&mut self, bytes: impl RangeBounds<u64>) -> Result<ViewMut<'_>> {
        self.view(bytes).map(ViewMut)
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        _ = self.shared.change(|heap| {
            heap.close_workspace(self.key);
            Ok(())
        });
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some(key) = self.key
            && let Ok(mut heap) = self.shared.lock()
        {
            heap.free_part(key, self.span.len);
            heap.follow_up();
        }
    }
}

impl fmt::Debug for Workspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Workspace({} bytes at {:#x})", self.span.len, self.span.address)
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Part({} bytes at {:#x})", self.span.len, self.span.address)
    }
}
