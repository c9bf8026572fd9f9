//! Kunlunxin XPUs: the device, and the raw handles that kernels need.
//!
//! ```no_run
//! use devheap::Heap;
//! use devheap::xpu::{RawStream, XpuDevice, XpuJobExt};
//! # unsafe fn launch_my_kernel(_: RawStream, _: *const f32, _: *mut f32) {}
//!
//! let heap = Heap::builder(XpuDevice::open(0)?).build()?;
//! let stream = heap.stream()?;
//! let (input, mut output) = (stream.alloc(4096)?, stream.alloc(4096)?);
//! stream.submit(&[&input], &mut [&mut output], |job| {
//!     let (from, to) = (job.reads()[0].address as *const f32, job.writes()[0].address as *mut f32);
//!     job.xpu_launch(|raw| unsafe { launch_my_kernel(raw, from, to) })
//! })??;
//! # Ok::<(), devheap::Error>(())
//! ```

pub use devheap_xpu::{RawStream, XpuDevice};

use crate::extension::{Sealed, required};
use crate::{Buffer, Heap, Job, Result, Stream, StreamOptions};

/// What a heap on an XPU can also do. On another device, these fail.
pub trait XpuHeapExt: Sealed {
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

impl XpuHeapExt for Heap {
    fn xpu_device(&self) -> Result<&XpuDevice> {
        xpu(self.backend_as())
    }

    unsafe fn adopt_xpu_stream(&self, raw: RawStream, options: StreamOptions) -> Result<Stream> {
        // SAFETY: the caller's promise covers the stream, and only the heap learns of the new handle.
        unsafe { self.adopt_stream(self.xpu_device()?.adopt_stream(raw)?, options) }
    }
}

/// The raw handle of a stream on an XPU.
pub trait XpuStreamExt: Sealed {
    /// The `XPUStream`, valid as long as this stream. The heap protects work that is queued on it directly
    /// only for buffers that were allocated on this stream, or declared with [`Buffer::record_use`].
    fn xpu_stream(&self) -> Result<RawStream>;
}

impl XpuStreamExt for Stream {
    fn xpu_stream(&self) -> Result<RawStream> {
        Ok(xpu(self.backend_as())?.raw_stream(self.handle())?)
    }
}

/// The raw pointer of a buffer on an XPU.
pub trait XpuBufferExt: Sealed {
    /// The device pointer to its first byte. The host cannot follow it.
    fn xpu_pointer(&self) -> Result<*mut std::ffi::c_void>;
}

impl XpuBufferExt for Buffer {
    fn xpu_pointer(&self) -> Result<*mut std::ffi::c_void> {
        xpu(self.backend_as()).map(|_| self.address() as *mut _)
    }
}

/// Launching kernels inside [`Stream::submit`]. The address of each read and write is its device pointer.
pub trait XpuJobExt: Sealed {
    /// Calls `launch` with the job's `XPUStream`, while the heap's device is the thread's current one.
    fn xpu_launch<R>(&self, launch: impl FnOnce(RawStream) -> R) -> Result<R>;
}

impl XpuJobExt for Job<'_> {
    fn xpu_launch<R>(&self, launch: impl FnOnce(RawStream) -> R) -> Result<R> {
        let device = xpu(self.backend_as())?;
        let raw = device.raw_stream(self.stream())?;
        Ok(device.with_current(|| launch(raw))?)
    }
}

fn xpu(device: Option<&XpuDevice>) -> Result<&XpuDevice> {
    required(device, "XPU handles")
}
