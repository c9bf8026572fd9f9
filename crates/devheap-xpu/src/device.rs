use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use devheap_backend::{
    BackendError, DeviceBackend, DeviceInfo, DeviceUsage, HostSpan, MarkerHandle, Meter, PinnedRegion,
    Priority, Region, Result, Span, StreamHandle,
};

use crate::api::{Api, CopyKind, Pointer};
use crate::latch::Deadline;
use crate::runtime::Runtime;
use crate::stream::Stream;
use crate::streams::Streams;
use crate::transfer::{self, Seeds, Transfer};
use crate::{RawStream, info, memory};

/// How long a refused allocation waits for the device. A stream may be blocked until the caller goes on, as a
/// collective is until every rank has joined it, so the wait must end by itself.
const LONGEST_WAIT_FOR_MEMORY: Duration = Duration::from_secs(1);

/// One open XPU.
///
/// Dropping it waits for its queued work and ends its threads. Once the device is lost, the runtime has shut
/// down or the process has forked, it makes no further call, and leaks.
pub struct XpuDevice {
    runtime: Arc<Runtime>,
    info: DeviceInfo,
    meter: Meter,
    streams: Streams,
    seeds: Seeds,
    /// Whether a refused allocation has waited for the device since a segment last came or went.
    has_waited_for_memory: AtomicBool,
}

impl XpuDevice {
    /// How many devices the runtime offers. Without a runtime, the error names the libraries that were tried.
    pub fn count() -> Result<usize> {
        Api::load()?.device_count()
    }

    /// Opens a device by the runtime's number for it, from 0.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let api = Api::load()?;
        let count = api.device_count()?;
        if ordinal >= count {
            let text = format!("there is no XPU {ordinal}: the runtime (libxpurt) has {count}");
            return Err(BackendError::Unavailable(text));
        }
        let runtime = Arc::new(Runtime::new(api, ordinal as c_int));
        let (info, streams) = (info::describe(&runtime)?, Streams::new(runtime.clone()));
        let (meter, seeds, has_waited_for_memory) = Default::default();
        Ok(Arc::new(Self { runtime, info, meter, streams, seeds, has_waited_for_memory }))
    }

    /// The runtime's number for this device.
    pub fn ordinal(&self) -> usize {
        self.runtime.device() as usize
    }

    /// Runs `body` with this as the thread's current device, as launching a kernel requires. The thread gets
    /// its own device back afterwards, even if `body` panics, provided that `body` selects no other.
    pub fn with_current<R>(&self, body: impl FnOnce() -> R) -> Result<R> {
        let _selected = self.runtime.select()?;
        Ok(body())
    }

    /// The `XPUStream` behind a handle, valid until the handle is released.
    #[doc(hidden)]
    pub fn raw_stream(&self, stream: StreamHandle) -> Result<RawStream> {
        Ok(self.streams.get(stream)?.raw().0)
    }

    /// Gives a handle to a stream that stays the caller's: releasing the handle does not destroy it.
    ///
    /// # Safety
    ///
    /// `raw` is null or was created on this device. Its owner destroys it only after the handle has been
    /// released and the stream's work has ended.
    #[doc(hidden)]
    pub unsafe fn adopt_stream(&self, raw: RawStream) -> Result<StreamHandle> {
        // SAFETY: the caller's promise.
        self.streams.add(|| Ok(unsafe { Stream::adopt(&self.runtime, Pointer(raw)) }))
    }

    /// Lets queued work end, since the runtime may get memory back only then, and says whether it waited.
    ///
    /// A heap that is refused asks many times as it recovers. Only the first of those waits.
    fn wait_for_memory(&self) -> Result<bool> {
        if self.has_waited_for_memory.swap(true, Relaxed) {
            return Ok(false);
        }
        self.streams.wait_for_all(Deadline::after(Some(LONGEST_WAIT_FOR_MEMORY))).map(|()| true)
    }

    /// # Safety
    ///
    /// As [`transfer::run`].
    unsafe fn transfer(
        &self,
        stream: StreamHandle,
        is_pinned: bool,
        transfers: impl IntoIterator<Item = Transfer>,
    ) -> Result<()> {
        let stream = self.streams.get(stream)?;
        // SAFETY: the caller's promise.
        unsafe { transfer::run(&self.runtime, &stream, is_pinned, transfers) }
    }
}

// SAFETY: the runtime's allocations are disjoint, and its streams run in order. A blocking copy starts after the
// stream's earlier work and ends before its call returns. A marker passes only on the runtime's word that its
// event has, and no stream is ever reported idle.
unsafe impl DeviceBackend for XpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn usage(&self) -> DeviceUsage {
        // The meter has a lock.
        if self.runtime.has_forked() { DeviceUsage::default() } else { self.meter.usage() }
    }

    unsafe fn allocate_segment(&self, size: u64) -> Result<Region> {
        let segment = memory::allocate_segment(&self.runtime, size, || self.wait_for_memory())?;
        self.meter.allocated(size);
        self.has_waited_for_memory.store(false, Relaxed);
        Ok(segment)
    }

    unsafe fn release_segment(&self, segment: Region) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { memory::release_segment(&self.runtime, segment) }?;
        self.meter.released_segment(segment.size);
        self.has_waited_for_memory.store(false, Relaxed);
        Ok(())
    }

    unsafe fn allocate_pinned(&self, size: u64) -> Result<PinnedRegion> {
        memory::allocate_pinned(&self.runtime, size).inspect(|_| self.meter.pinned(size))
    }

    unsafe fn release_pinned(&self, pinned: PinnedRegion) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { memory::release_pinned(&self.runtime, pinned) }?;
        self.meter.released_pinned(pinned.size);
        Ok(())
    }

    fn create_stream(&self, _: Priority) -> Result<StreamHandle> {
        self.streams.add(|| Stream::create(&self.runtime))
    }

    /// As [`Self::adopt_stream`], whose rules hold too: the stream must outlive its work.
    unsafe fn adopt_raw_stream(&self, raw: usize) -> Result<StreamHandle> {
        // SAFETY: the caller's promise.
        unsafe { self.adopt_stream(std::ptr::with_exposed_provenance_mut(raw)) }
    }

    unsafe fn release_stream(&self, stream: StreamHandle) -> Result<()> {
        self.streams.release(stream)
    }

    unsafe fn is_idle(&self, _: StreamHandle) -> Result<bool> {
        // Even if every marker has passed, kernels may have been queued since.
        self.runtime.ensure_alive().map(|()| false)
    }

    unsafe fn synchronize(&self, stream: StreamHandle) -> Result<()> {
        self.streams.get(stream)?.synchronize()
    }

    unsafe fn record_marker(&self, stream: StreamHandle) -> Result<MarkerHandle> {
        self.streams.record_marker(stream)
    }

    unsafe fn has_passed(&self, marker: MarkerHandle) -> Result<bool> {
        self.streams.marker(marker)?.has_passed()
    }

    unsafe fn wait_on_host(&self, marker: MarkerHandle, timeout: Option<Duration>) -> Result<bool> {
        self.streams.marker(marker)?.wait(Deadline::after(timeout))
    }

    unsafe fn wait_on_stream(&self, stream: StreamHandle, marker: MarkerHandle) -> Result<()> {
        self.streams.get(stream)?.wait_for(&*self.streams.marker(marker)?)
    }

    unsafe fn release_marker(&self, marker: MarkerHandle) -> Result<()> {
        self.streams.release_marker(marker)
    }

    unsafe fn upload(&self, stream: StreamHandle, to: Span, from: HostSpan) -> Result<()> {
        let (device, host) = (Pointer::at(to.address), Pointer(from.start.cast()));
        let upload = Transfer { kind: CopyKind::Upload, to: device, from: host, len: to.len };
        // SAFETY: the caller's promise.
        unsafe { self.transfer(stream, from.pinned.is_some(), [upload]) }
    }

    unsafe fn download(&self, stream: StreamHandle, to: HostSpan, from: Span) -> Result<()> {
        let (device, host) = (Pointer::at(from.address), Pointer(to.start.cast()));
        let download = Transfer { kind: CopyKind::Download, to: host, from: device, len: from.len };
        // SAFETY: the caller's promise.
        unsafe { self.transfer(stream, to.pinned.is_some(), [download]) }
    }

    unsafe fn copy(&self, stream: StreamHandle, to: Span, from: Span) -> Result<()> {
        let (len, to, from) = (to.len, Pointer::at(to.address), Pointer::at(from.address));
        // SAFETY: the caller's promise.
        unsafe { self.transfer(stream, true, [Transfer { kind: CopyKind::OnDevice, to, from, len }]) }
    }

    unsafe fn fill(&self, stream: StreamHandle, to: Span, byte: u8) -> Result<()> {
        let seed = self.seeds.get(&self.runtime, byte)?;
        // SAFETY: the seed outlives all queued work, and the rest stays inside `to`, as the caller promises.
        unsafe { self.transfer(stream, true, transfer::fill(to, seed)) }
    }
}

impl Drop for XpuDevice {
    fn drop(&mut self) {
        match self.streams.close_all() {
            // SAFETY: all work has ended.
            Ok(()) => unsafe { self.seeds.release(&self.runtime) },
            Err(error) if error.is_fatal() => {}
            Err(error) => log::warn!("leaked an XPU stream that could not be waited for: {error}"),
        }
    }
}

impl fmt::Debug for XpuDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("XpuDevice");
        fields.field("ordinal", &self.ordinal()).field("name", &self.info.name).finish_non_exhaustive()
    }
}
