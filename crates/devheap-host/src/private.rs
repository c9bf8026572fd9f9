//! Memory for the host's own code, such as arrays and CPU tensors.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use devheap_backend::{
    BackendError, DeviceBackend, DeviceInfo, DeviceUsage, HostSpan, MarkerHandle, PageHandle, PinnedRegion,
    Priority, Region, RegionHandle, Result, Span, StreamHandle, VirtualMemory,
};

use crate::address_limit;
use crate::os::{self, Mapping};

const PAGE_SIZE: u64 = 2 << 20;
const CACHE_LINE: u64 = 64;
const NO_PINNED_MEMORY: BackendError = BackendError::Unsupported("pinned memory on a private host device");

/// RAM that behaves as `malloc`'s does: a forked child gets its own copy, and its heap keeps working there.
///
/// It has no thread and no lock. Work on a stream runs at once, on the caller's thread. There is no pinned memory,
/// and a page loses its contents when it is unmapped. Ranges are aligned for huge pages, but asking for those is left to
/// the caller, who knows which buffers gain by them.
///
/// All its pages have one size. A page costs no system call and a run of any length is mapped by one, so larger pages
/// would only strand memory.
#[derive(Debug)]
pub struct PrivateDevice {
    info: DeviceInfo,
    max_range_size: u64,
    reserved_bytes: AtomicU64,
    peak_reserved_bytes: AtomicU64,
    driver_calls: AtomicU64,
    handles: AtomicU64,
}

impl PrivateDevice {
    /// Opens a device as large as the machine's RAM.
    pub fn new() -> Arc<Self> {
        Self::with_capacity(os::physical_memory())
    }

    /// Opens a device of any size. Only memory that is touched is committed.
    pub fn with_capacity(bytes: u64) -> Arc<Self> {
        let mut info = DeviceInfo::new("host", "private host memory", bytes);
        info.is_emulated = true;
        info.survives_fork = true;
        info.asynchronous_copies = false;
        info.alignment = CACHE_LINE;
        info.segment_granularity = os::page_size();
        let (reserved_bytes, peak_reserved_bytes, driver_calls, handles) = Default::default();
        let max_range_size = address_limit::max_range_size(PAGE_SIZE);
        Arc::new(Self { info, max_range_size, reserved_bytes, peak_reserved_bytes, driver_calls, handles })
    }

    fn new_handle(&self) -> u64 {
        self.handles.fetch_add(1, Relaxed)
    }

    fn count_calls(&self, calls: usize) {
        self.driver_calls.fetch_add(calls as u64, Relaxed);
    }

    fn claim(&self, size: u64) -> Result<()> {
        let grown = |bytes: u64| bytes.checked_add(size).filter(|&sum| sum <= self.info.capacity);
        let before = self.reserved_bytes.fetch_update(Relaxed, Relaxed, grown);
        self.peak_reserved_bytes.fetch_max(before.map_err(|_| BackendError::OutOfMemory)? + size, Relaxed);
        self.count_calls(1);
        Ok(())
    }

    fn give_up(&self, size: u64) {
        self.reserved_bytes.fetch_sub(size, Relaxed);
        self.count_calls(1);
    }
}

/// The system aligns only to its own page, so spare addresses let a range start on a huge one.
fn with_spare(size: u64) -> u64 {
    size.saturating_add(PAGE_SIZE.saturating_sub(os::page_size()))
}

// SAFETY: the kernel keeps live mappings apart, and all work has ended when the call that queued it returns.
unsafe impl DeviceBackend for PrivateDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn usage(&self) -> DeviceUsage {
        let mut usage = DeviceUsage::default();
        usage.reserved_bytes = self.reserved_bytes.load(Relaxed);
        usage.peak_reserved_bytes = self.peak_reserved_bytes.load(Relaxed);
        usage.driver_calls = self.driver_calls.load(Relaxed);
        usage
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self)
    }

    unsafe fn allocate_segment(&self, size: u64) -> Result<Region> {
        let mapping = Mapping::overcommitted(size)?;
        self.claim(size)?;
        let address = mapping.into_raw();
        Ok(Region { handle: RegionHandle(address), address, size })
    }

    unsafe fn release_segment(&self, segment: Region) -> Result<()> {
        // SAFETY: this is the mapping that `allocate_segment` made, and it is idle.
        drop(unsafe { Mapping::from_raw(segment.address, segment.size) });
        self.give_up(segment.size);
        Ok(())
    }

    unsafe fn allocate_pinned(&self, _: u64) -> Result<PinnedRegion> {
        Err(NO_PINNED_MEMORY)
    }

    unsafe fn release_pinned(&self, _: PinnedRegion) -> Result<()> {
        Err(NO_PINNED_MEMORY)
    }

    fn create_stream(&self, _: Priority) -> Result<StreamHandle> {
        Ok(StreamHandle(self.new_handle()))
    }

    unsafe fn release_stream(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn is_idle(&self, _: StreamHandle) -> Result<bool> {
        Ok(true)
    }

    unsafe fn synchronize(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn record_marker(&self, _: StreamHandle) -> Result<MarkerHandle> {
        Ok(MarkerHandle(self.new_handle()))
    }

    unsafe fn has_passed(&self, _: MarkerHandle) -> Result<bool> {
        Ok(true)
    }

    unsafe fn wait_on_host(&self, _: MarkerHandle, _: Option<Duration>) -> Result<bool> {
        Ok(true)
    }

    unsafe fn wait_on_stream(&self, _: StreamHandle, _: MarkerHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn release_marker(&self, _: MarkerHandle) -> Result<()> {
        Ok(())
    }

    unsafe fn upload(&self, _: StreamHandle, to: Span, from: HostSpan) -> Result<()> {
        // SAFETY: the caller vouches for both sides.
        unsafe { os::pointer(to.address).copy_from_nonoverlapping(from.start, to.len as usize) };
        Ok(())
    }

    unsafe fn download(&self, _: StreamHandle, to: HostSpan, from: Span) -> Result<()> {
        // SAFETY: the caller vouches for both sides.
        unsafe { os::pointer(from.address).copy_to_nonoverlapping(to.start, from.len as usize) };
        Ok(())
    }

    unsafe fn copy(&self, _: StreamHandle, to: Span, from: Span) -> Result<()> {
        // SAFETY: the caller vouches for both sides.
        unsafe {
            os::pointer(to.address).copy_from_nonoverlapping(os::pointer(from.address), to.len as usize)
        };
        Ok(())
    }

    unsafe fn fill(&self, _: StreamHandle, to: Span, byte: u8) -> Result<()> {
        // SAFETY: the span is mapped, and no unordered work touches it.
        unsafe { os::pointer(to.address).write_bytes(byte, to.len as usize) };
        Ok(())
    }
}

// SAFETY: each call changes only the addresses that it names, for every thread, before it returns.
unsafe impl VirtualMemory for PrivateDevice {
    fn page_size(&self) -> u64 {
        PAGE_SIZE
    }

    fn max_range_size(&self) -> u64 {
        self.max_range_size
    }

    unsafe fn reserve_range(&self, size: u64) -> Result<Region> {
        // A program has lowered its own limit since, and its heap would reserve ahead as if it had not.
        if address_limit::max_range_size(PAGE_SIZE) < self.max_range_size {
            return Err(BackendError::OutOfMemory);
        }
        let start = Mapping::reserved(with_spare(size))?.into_raw();
        Ok(Region { handle: RegionHandle(start), address: start.next_multiple_of(PAGE_SIZE), size })
    }

    unsafe fn release_range(&self, range: Region) -> Result<()> {
        // SAFETY: this is the mapping that `reserve_range` made, and nothing is mapped in it.
        drop(unsafe { Mapping::from_raw(range.handle.0, with_spare(range.size)) });
        Ok(())
    }

    fn allocate_page(&self) -> Result<PageHandle> {
        self.claim(PAGE_SIZE).map(|()| PageHandle(self.new_handle()))
    }

    unsafe fn release_page(&self, _: PageHandle) -> Result<()> {
        self.give_up(PAGE_SIZE);
        Ok(())
    }

    unsafe fn map(&self, at: Span, pages: &[PageHandle]) -> Result<()> {
        // SAFETY: `at` is an unmapped part of one of our ranges.
        unsafe { os::map_private(at.address, at.len) }.inspect(|()| self.count_calls(pages.len()))
    }

    unsafe fn unmap(&self, at: Span, pages: &[PageHandle]) -> Result<()> {
        // SAFETY: `at` is part of one of our ranges, and nothing touches it.
        unsafe { os::map_nothing(at.address, at.len) }.inspect(|()| self.count_calls(pages.len()))
    }
}
