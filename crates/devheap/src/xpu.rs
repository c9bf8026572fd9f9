//! Kunlunxin XPUs: the device, and the raw handles that kernels need.
//!
//! ```no_run
//! use devheap::Heap;
//! use devheap::xpu::{RawStream, XpuDevice, XpuJob};
//! # unsafe fn launch_my_kernel(_: RawStream, _: *const f32, _: *mut f32) {}
//!
//! let heap = Heap::builder(XpuDevice::open(0)?).build()?;
//! let stream = heap.stream()?;
//! let (input, mut output) = (stream.alloc(4096)?, stream.alloc(4096)?);
//! stream.submit(&[&input], &mut [&mut output], |job| {
//!     let (from, to) = (job.read(0).address as *const f32, job.write(0).address as *mut f32);
//!     job.launch_on_xpu(|raw| unsafe { launch_my_kernel(raw, from, to) })
//! })??;
//! # Ok::<(), devheap::Error>(())
//! ```

use devheap_alloc::{Buffer, Heap, Job, Result, Stream, StreamOptions};
use devheap_backend::BackendError;
pub use devheap_xpu::*;

/// What a heap on an XPU can also do. On another device, these fail.
pub trait XpuHeap {
    /// The heap's device.
    fn xpu_device(&self) -> Result<&XpuDevice>;

    /// Lets the heap use a stream that stays the caller's. Null is the device's default stream.
    ///
    /// # Safety
    ///
    /// `raw` is null or was created on the heap's device. Its owner destroys it only after the last clone of
    /// the result has been dropped and the stream's work has ended.
    unsafe fn adopt_xpu_stream(&self, raw: RawStream, options: StreamOptions) -> Result<Stream>;
}

impl XpuHeap for Heap {
    fn xpu_device(&self) -> Result<&XpuDevice> {
        xpu(self.backend_as())
    }

    unsafe fn adopt_xpu_stream(&self, raw: RawStream, options: StreamOptions) -> Result<Stream> {
        // SAFETY: the caller's promise covers the stream, and only the heap learns of the new handle.
        unsafe { self.adopt_stream(self.xpu_device()?.adopt_stream(raw)?, options) }
    }
}

/// The raw handle of a stream on an XPU.
pub trait XpuStream {
    /// The `XPUStream`, valid as long as this stream. The heap protects work that is queued on it directly
    /// only for buffers that were allocated on this stream, or declared with [`Buffer::record_use`].
    fn xpu_stream(&self) -> Result<RawStream>;
}

impl XpuStream for Stream {
    fn xpu_stream(&self) -> Result<RawStream> {
        Ok(xpu(self.backend_as())?.raw_stream(self.handle())?)
    }
}

/// The raw pointer of a buffer on an XPU.
pub trait XpuBuffer {
    /// The device pointer to its first byte. The host cannot follow it.
    fn xpu_pointer(&self) -> Result<*mut std::ffi::c_void>;
}

impl XpuBuffer for Buffer {
    fn xpu_pointer(&self) -> Result<*mut std::ffi::c_void> {
        xpu(self.backend_as()).map(|_| self.address() as *mut _)
    }
}

/// Launching kernels inside [`Stream::submit`]. The address of each read and write is its device pointer.
pub trait XpuJob {
    /// Calls `launch` with the job's `XPUStream`, while the heap's device is the thread's current one.
    fn launch_on_xpu<R>(&self, launch: impl FnOnce(RawStream) -> R) -> Result<R>;
}

impl XpuJob for Job<'_> {
    fn launch_on_xpu<R>(&self, launch: impl FnOnce(RawStream) -> R) -> Result<R> {
        let device = xpu(self.backend_as())?;
        let raw = device.raw_stream(self.stream())?;
        Ok(device.with_current(|| launch(raw))?)
    }
}

fn xpu(device: Option<&XpuDevice>) -> Result<&XpuDevice> {
    Ok(device.ok_or(BackendError::Unsupported("XPU handles"))?)
}
