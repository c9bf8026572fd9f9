//! Any device, as a heap sees the CUDA device under PyTorch.

use std::sync::Arc;
use std::time::Duration;

use devheap::backend::{
    DeviceBackend, DeviceInfo, DeviceUsage, Export, HostSpan, MarkerHandle, PinnedRegion, Priority, Region,
    Result, Span, StreamHandle, TimestampHandle, VirtualMemory,
};
use devheap::internal::pytorch::ALIGNMENT;

/// It aligns blocks as tensors are aligned, and lets the heap believe in captures. A replay never begins the driver's
/// capture, so the device need not know of one, nor be able to make one.
#[derive(Debug)]
pub(crate) struct TensorBackend {
    device: Arc<dyn DeviceBackend>,
    info: DeviceInfo,
}

impl TensorBackend {
    pub(crate) fn new(device: Arc<dyn DeviceBackend>) -> Arc<Self> {
        let mut info = device.info().clone();
        info.alignment = info.alignment.max(ALIGNMENT);
        Arc::new(Self { device, info })
    }
}

macro_rules! forward {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($arg: $type),*) -> $output {
            self.device.$name($($arg),*)
        }
    )*};
    ($(unsafe fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty;)*) => {$(
        unsafe fn $name(&self, $($arg: $type),*) -> $output {
            // SAFETY: the caller's promises are passed on with the call.
            unsafe { self.device.$name($($arg),*) }
        }
    )*};
}

// A method that is left to its default would not reach the device.
#[warn(clippy::missing_trait_methods)]
// SAFETY: the device keeps the contract. The only one with a smaller alignment is the host, whose regions start on a
// page of the system's.
unsafe impl DeviceBackend for TensorBackend {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    unsafe fn declare_capture(&self, _: StreamHandle, _: bool) -> Result<()> {
        Ok(())
    }

    forward! {
        fn usage() -> DeviceUsage;
        fn available_bytes() -> Result<Option<u64>>;
        fn virtual_memory() -> Option<&dyn VirtualMemory>;
        fn create_stream(priority: Priority) -> Result<StreamHandle>;
        fn synchronize_unknown_streams() -> Result<()>;
    }

    forward! {
        unsafe fn allocate_segment(size: u64) -> Result<Region>;
        unsafe fn allocate_exportable(size: u64) -> Result<Region>;
        unsafe fn export(segment: Region) -> Result<Export>;
        unsafe fn release_segment(segment: Region) -> Result<()>;
        unsafe fn allocate_pinned(size: u64) -> Result<PinnedRegion>;
        unsafe fn release_pinned(pinned: PinnedRegion) -> Result<()>;
        unsafe fn adopt_raw_stream(raw: usize) -> Result<StreamHandle>;
        unsafe fn release_stream(stream: StreamHandle) -> Result<()>;
        unsafe fn is_idle(stream: StreamHandle) -> Result<bool>;
        unsafe fn synchronize(stream: StreamHandle) -> Result<()>;
        unsafe fn record_marker(stream: StreamHandle) -> Result<MarkerHandle>;
        unsafe fn has_passed(marker: MarkerHandle) -> Result<bool>;
        unsafe fn wait_on_host(marker: MarkerHandle, timeout: Option<Duration>) -> Result<bool>;
        unsafe fn wait_on_stream(stream: StreamHandle, marker: MarkerHandle) -> Result<()>;
        unsafe fn release_marker(marker: MarkerHandle) -> Result<()>;
        unsafe fn record_timestamp(stream: StreamHandle) -> Result<TimestampHandle>;
        unsafe fn elapsed(from: TimestampHandle, to: TimestampHandle) -> Result<Duration>;
        unsafe fn release_timestamp(timestamp: TimestampHandle) -> Result<()>;
        unsafe fn upload(stream: StreamHandle, to: Span, from: HostSpan) -> Result<()>;
        unsafe fn download(stream: StreamHandle, to: HostSpan, from: Span) -> Result<()>;
        unsafe fn copy(stream: StreamHandle, to: Span, from: Span) -> Result<()>;
        unsafe fn fill(stream: StreamHandle, to: Span, byte: u8) -> Result<()>;
    }
}
