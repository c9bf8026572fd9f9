//! A backend whose calls do nothing, so that all the time spent above it is devheap's own.

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use devheap::backend::{
    BackendError, DeviceBackend, DeviceInfo, DeviceUsage, HostSpan, MarkerHandle, PinnedHandle, PinnedRegion,
    Priority, Region, RegionHandle, Result, Span, StreamHandle,
};
use rustix::mm::{self, MapFlags, ProtFlags};

const CAPACITY: u64 = 1 << 40;

#[derive(Debug)]
pub struct Inert {
    info: DeviceInfo,
    /// The next address, which also serves as the next handle.
    next: AtomicU64,
}

impl Inert {
    pub fn new() -> Self {
        let mut info = DeviceInfo::new("inert", "a device that does nothing", CAPACITY);
        (info.is_emulated, info.chained_copies) = (true, true);
        Self { info, next: AtomicU64::new(CAPACITY) }
    }

    fn take(&self, size: u64) -> u64 {
        self.next.fetch_add(size.next_multiple_of(self.info.alignment), Relaxed)
    }
}

// SAFETY: no work touches any memory, so all of it has ended as soon as it is queued. Pinned memory is real.
unsafe impl DeviceBackend for Inert {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn usage(&self) -> DeviceUsage {
        DeviceUsage::default()
    }

    unsafe fn allocate_segment(&self, size: u64) -> Result<Region> {
        let address = self.take(size);
        Ok(Region { handle: RegionHandle(address), address, size })
    }

    unsafe fn release_segment(&self, _: Region) -> Result<()> {
        Ok(())
    }

    unsafe fn allocate_pinned(&self, size: u64) -> Result<PinnedRegion> {
        // Pages that nothing touches cost no memory.
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size as usize, access, flags) };
        let start =
            start.ok().and_then(|start| NonNull::new(start.cast())).ok_or(BackendError::OutOfMemory)?;
        Ok(PinnedRegion { handle: PinnedHandle(self.take(1)), start, size })
    }

    unsafe fn release_pinned(&self, pinned: PinnedRegion) -> Result<()> {
        // SAFETY: this is one whole mapping, which the caller has done with. If the call fails, it leaks.
        let _ = unsafe { mm::munmap(pinned.start.as_ptr().cast(), pinned.size as usize) };
        Ok(())
    }

    fn create_stream(&self, _: Priority) -> Result<StreamHandle> {
        Ok(StreamHandle(self.take(1)))
    }

    unsafe fn record_marker(&self, _: StreamHandle) -> Result<MarkerHandle> {
        Ok(MarkerHandle(self.take(1)))
    }

    /// A busy device would say the same, and an idle one would spare the caller its markers.
    unsafe fn is_idle(&self, _: StreamHandle) -> Result<bool> {
        Ok(false)
    }

    unsafe fn has_passed(&self, _: MarkerHandle) -> Result<bool> {
        Ok(true)
    }

    unsafe fn wait_on_host(&self, _: MarkerHandle, _: Option<Duration>) -> Result<bool> {
        Ok(true)
    }

    unsafe fn release_stream(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn synchronize(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn wait_on_stream(&self, _: StreamHandle, _: MarkerHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn release_marker(&self, _: MarkerHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn upload(&self, _: StreamHandle, _: Span, _: HostSpan) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, _: StreamHandle, _: HostSpan, _: Span) -> Result<()> {
        Ok(())
    }

    unsafe fn copy(&self, _: StreamHandle, _: Span, _: Span) -> Result<()> {
        Ok(())
    }

    unsafe fn fill(&self, _: StreamHandle, _: Span, _: u8) -> Result<()> {
        Ok(())
    }
}
