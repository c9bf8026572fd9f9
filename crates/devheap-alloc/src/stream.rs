use std::fmt;
use std::sync::Arc;

use devheap_backend::{DeviceBackend, Priority, StreamHandle};

use crate::driver::DeviceStream;
use crate::heap::Shared;
use crate::recovery::recover;
use crate::state::{Request, Slot};
use crate::tether::{Locked, Tether};
use crate::{Buffer, Heap, InvalidRequest, Result};

const MAX_ALIGNMENT: u64 = 2 << 20;

/// Names a stream. A heap numbers its streams from 0, and never uses a number again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct StreamId(pub(crate) u64);

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {}", self.0)
    }
}

/// What the heap should know about a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct StreamOptions {
    pub(crate) priority: Priority,
    pub(crate) may_block: bool,
    pub(crate) marker_at_every_free: bool,
}

impl StreamOptions {
    /// An ordinary stream.
    pub fn new() -> Self {
        Self::default()
    }

    /// How urgently the device should run the stream's work.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Says that the stream's work may wait for other streams in ways that the heap cannot see, as a
    /// collective does. The heap then never makes another stream wait for it just to reuse memory, which
    /// could deadlock.
    pub fn may_block(self, may_block: bool) -> Self {
        Self { may_block, ..self }
    }

    /// Records a marker at every free, instead of when one is needed. Frees are slower, and their memory
    /// does not wait for work that is queued after them.
    pub fn marker_at_every_free(self, marker_at_every_free: bool) -> Self {
        Self { marker_at_every_free, ..self }
    }
}

/// A queue of device work that runs in order, and the way to allocate for it.
///
/// Clones are the same stream. Dropping the last does not wait: queued work still runs, and its memory
/// stays protected. (It waits only if the driver fails to record the stream's last marker.)
#[derive(Clone)]
pub struct Stream {
    inner: Arc<Inner>,
}

struct Inner {
    shared: Arc<Shared>,
    slot: Slot,
    id: StreamId,
    handle: StreamHandle,
}

impl Stream {
    pub(crate) fn new(heap: &Heap, stream: DeviceStream, options: StreamOptions) -> Result<Self> {
        let handle = stream.handle();
        let timelines = &mut heap.shared.lock()?.timelines;
        let slot = timelines.add(stream, options)?;
        Ok(Self {
            inner: Arc::new(Inner { shared: heap.shared.clone(), slot, id: timelines[slot].id, handle }),
        })
    }

    /// The stream's name in errors and statistics.
    pub fn id(&self) -> StreamId {
        self.inner.id
    }

    /// The backend's handle, valid as long as this stream.
    pub fn handle(&self) -> StreamHandle {
        self.inner.handle
    }

    /// The heap that the stream belongs to.
    pub fn heap(&self) -> Heap {
        Heap { shared: self.shared().clone() }
    }

    /// The device, if it is of this type.
    pub fn backend_as<B: DeviceBackend>(&self) -> Option<&B> {
        self.shared().driver.backend_as()
    }

    /// Allocates `len` bytes with any contents, at a multiple of the device's alignment.
    ///
    /// Work on this stream may use them at once. A length of 0 gives a buffer that owns no bytes.
    #[inline(always)]
    pub fn alloc(&self, len: u64) -> Result<Buffer> {
        match Tether::take(self.shared(), self.slot(), len) {
            Some(tether) => Ok(Buffer(tether)),
            None => self.alloc_slowly(len, 1),
        }
    }

    /// As [`Self::alloc`], for `count` elements of `element_size` bytes.
    pub fn alloc_array(&self, count: u64, element_size: u64) -> Result<Buffer> {
        self.alloc(count.checked_mul(element_size).ok_or(InvalidRequest::SizeOverflow)?)
    }

    /// As [`Self::alloc`], at an address that is a multiple of `alignment`: a power of two up to 2 MiB.
    pub fn alloc_aligned(&self, len: u64, alignment: u64) -> Result<Buffer> {
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            return Err(InvalidRequest::Alignment(alignment).into());
        }
        if alignment <= self.shared().settings.alignment {
            self.alloc(len)
        } else {
            self.alloc_slowly(len, alignment)
        }
    }

    #[cold]
    fn alloc_slowly(&self, len: u64, alignment: u64) -> Result<Buffer> {
        let shared = self.shared();
        shared.driver.ensure_alive()?;
        let size = len.checked_next_multiple_of(shared.settings.alignment).unwrap_or(u64::MAX);
        if len == 0 {
            return Ok(Buffer(Locked::new(shared)?.tie(None, 0)));
        }
        let alignment = alignment.max(shared.settings.alignment);
        recover(shared, Request { slot: self.slot(), size, alignment }, len).map(Buffer)
    }

    /// Holds this stream's later work behind all that is queued on `other` now, without blocking the host.
    ///
    /// The heap remembers it, so memory that `other` has finished with by then is free for this stream.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        self.ensure_owns(other.shared())?;
        let timelines = &mut self.shared().lock()?.timelines;
        let fence = timelines.now(other.slot());
        Ok(timelines.order_after(self.slot(), fence)?)
    }

    /// Blocks until all the work queued so far has ended.
    pub fn synchronize(&self) -> Result<()> {
        let fence = self.shared().lock()?.timelines.now(self.slot());
        self.shared().wait_for(fence)
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.inner.shared
    }

    #[inline]
    pub(crate) fn slot(&self) -> Slot {
        self.inner.slot
    }

    pub(crate) fn ensure_owns(&self, heap: &Shared) -> Result<()> {
        if std::ptr::eq(&**self.shared(), heap) { Ok(()) } else { Err(InvalidRequest::ForeignHeap.into()) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let unmarked = self.shared.lock().ok().and_then(|mut state| state.timelines[self.slot].retire());
        if let Some((last, stream)) = unmarked
            && stream.synchronize().or_else(|_| stream.synchronize()).is_ok()
            && let Ok(mut state) = self.shared.lock()
        {
            state.timelines[self.slot].note_passed(last);
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("id", &self.id().0).finish_non_exhaustive()
    }
}
