use std::fmt;
use std::sync::Arc;

use devheap_backend::{DeviceBackend, Priority, StreamHandle};

use crate::allocate::allocate;
use crate::driver::DeviceStream;
use crate::heap::Shared;
use crate::state::{Slot, Wanted};
use crate::tether::Tether;
use crate::{AllocOptions, Buffer, Heap, InvalidRequest, Result, Usage};

const MAX_ALIGNMENT: u64 = 2 << 20;

/// Names a stream. A heap numbers its streams from 0, and never uses a number again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct StreamId(pub(crate) u64);

impl StreamId {
    /// The number, as errors and recordings give it.
    pub fn number(self) -> u64 {
        self.0
    }
}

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
    /// `None` leaves it to where the stream came from.
    pub(crate) may_block: Option<bool>,
    pub(crate) marker_at_every_free: bool,
    pub(crate) keeps_its_memory: bool,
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
    ///
    /// By default an adopted stream may block, since the heap cannot see what else is queued on it, and a stream
    /// that the heap creates does not.
    pub fn may_block(self, may_block: bool) -> Self {
        Self { may_block: Some(may_block), ..self }
    }

    pub(crate) fn for_adopted_stream(self) -> Self {
        self.may_block(self.may_block.unwrap_or(true))
    }

    pub(crate) fn blocks(self) -> bool {
        self.may_block == Some(true)
    }

    /// Keeps what this stream frees for this stream, as PyTorch's allocator does. That protects programs which
    /// use a buffer on another stream without saying so, and order only its own stream behind that use.
    ///
    /// Others get the memory only at the budget or through `trim`, and the heap then first blocks, with no
    /// deadline, until all the device's work has ended. So no free gives it back to the driver, whatever the heap's
    /// [`Strategy`](crate::Strategy) and [`Release`](crate::Release).
    pub fn keeps_its_memory(self, keeps_its_memory: bool) -> Self {
        Self { keeps_its_memory, ..self }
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
        let state = &mut *heap.shared.lock()?;
        let slot = state.timelines.add(stream, options)?;
        state.refresh_timelines();
        Ok(Self {
            inner: Arc::new(Inner {
                shared: heap.shared.clone(),
                slot,
                id: state.timelines[slot].id,
                handle,
            }),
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
            None => self.alloc_slowly(len),
        }
    }

    #[cold]
    fn alloc_slowly(&self, len: u64) -> Result<Buffer> {
        self.alloc_one(len, Wanted::default())
    }

    /// As [`Self::alloc`], for `count` elements of `element_size` bytes.
    pub fn alloc_array(&self, count: u64, element_size: u64) -> Result<Buffer> {
        self.alloc(count.checked_mul(element_size).ok_or(InvalidRequest::SizeOverflow)?)
    }

    /// As [`Self::alloc`], at an address that is a multiple of `alignment`: a power of two up to 2 MiB.
    pub fn alloc_aligned(&self, len: u64, alignment: u64) -> Result<Buffer> {
        if alignment.is_power_of_two() && alignment <= self.shared().settings.alignment {
            return self.alloc(len);
        }
        self.alloc_with(len, &AllocOptions::new().alignment(alignment))
    }

    /// As [`Self::alloc`], with options.
    pub fn alloc_with(&self, len: u64, options: &AllocOptions) -> Result<Buffer> {
        let alignment = options.alignment.unwrap_or(1);
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            return Err(InvalidRequest::Alignment(alignment).into());
        }
        let pool = options
            .pool
            .as_ref()
            .map(|pool| self.ensure_owns(&pool.0.shared).map(|()| pool.0.key))
            .transpose()?;
        let (label, exportable, padding) = (options.label.clone(), options.exportable, options.padding);
        self.alloc_one(len, Wanted { alignment, padding, pool, label, exportable, ..Wanted::default() })
    }

    /// Allocates buffers that lie one after the other, each at a multiple of the device's alignment. They are
    /// dropped one by one, like any others.
    pub fn alloc_group(&self, lens: &[u64]) -> Result<Vec<Buffer>> {
        let mut buffers = Vec::with_capacity(lens.len());
        let wanted = Wanted { is_group: true, ..Wanted::default() };
        allocate(self.shared(), self.slot(), lens, &wanted, |tether| buffers.push(Buffer(tether)))?;
        Ok(buffers)
    }

    #[cold]
    pub(crate) fn alloc_one(&self, len: u64, wanted: Wanted) -> Result<Buffer> {
        let mut buffer = None;
        allocate(self.shared(), self.slot(), &[len], &wanted, |tether| buffer = Some(Buffer(tether)))?;
        Ok(buffer.expect("there is a buffer for each length"))
    }

    /// The live buffers that were allocated on this stream.
    pub fn usage(&self) -> Usage {
        self.shared().lock().map(|state| state.timelines[self.slot()].usage).unwrap_or_default()
    }

    /// Holds this stream's later work behind all that is queued on `other` now, without blocking the host.
    ///
    /// The heap remembers it, so memory that `other` has finished with by then is free for this stream.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        self.ensure_owns(other.shared())?;
        self.shared().lock()?.wait_for_stream(self.slot(), other.slot())
    }

    /// Blocks until all the work queued so far has ended.
    pub fn synchronize(&self) -> Result<()> {
        let fence = {
            let mut state = self.shared().lock()?;
            state.ensure_not_captured(self.slot(), "synchronising it")?;
            state.timelines.now(self.slot())
        };
        self.shared().wait_for(fence)?;
        self.shared().tidy()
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
