//! NVIDIA GPUs, and the heap's memory as arguments for [cudarc].
//!
//! ```no_run
//! use devheap::cuda::cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg};
//! use devheap::cuda::{CudaDevice, CudaHeapExt, CudaJobExt};
//! use devheap::{Heap, StreamOptions};
//!
//! # fn run(add_one: &CudaFunction) -> Result<(), Box<dyn std::error::Error>> {
//! let context = CudaContext::new(0)?;
//! let heap = Heap::builder(CudaDevice::adopt(&context)?).build()?;
//! let stream = heap.adopt_cuda_stream(&context.new_stream()?, StreamOptions::new())?;
//!
//! let (input, mut output) = (stream.alloc(4096)?, stream.alloc(4096)?);
//! stream.submit(&[&input], &mut [&mut output], |job| -> Result<_, Box<dyn std::error::Error>> {
//!     // SAFETY: the views are used only on the job's stream, which is not being captured.
//!     let (input, mut output) = unsafe { (job.cuda_read::<f32>(0)?, job.cuda_write::<f32>(0)?) };
//!     let mut launch = job.cuda_stream()?.launch_builder(add_one);
//!     launch.arg(&mut output).arg(&input).arg(&1024u32);
//!     Ok(unsafe { launch.launch(LaunchConfig::for_num_elems(1024)) }?)
//! })??;
//! # Ok(())
//! # }
//! ```
//!
//! A launch needs no view: `job.reads()[0].address` is an argument too. Views are for cudarc's copies and libraries,
//! and check the element type.
//!
//! A bare [`Buffer`](crate::Buffer) is no argument, since the heap would not learn of its use:
//!
//! ```compile_fail,E0277
//! # use devheap::cuda::cudarc::driver::{LaunchArgs, PushKernelArg};
//! fn push<'a>(launch: &mut LaunchArgs<'a>, buffer: &'a devheap::Buffer) {
//!     launch.arg(buffer);
//! }
//! ```
//!
//! ```compile_fail,E0277
//! # use devheap::cuda::cudarc::driver::CudaStream;
//! fn read(stream: &std::sync::Arc<CudaStream>, buffer: &devheap::Buffer) {
//!     stream.clone_dtoh::<u8, _>(buffer);
//! }
//! ```
//!
//! ```compile_fail,E0277
//! # use devheap::cuda::cudarc::driver::CudaStream;
//! fn write(stream: &std::sync::Arc<CudaStream>, buffer: &mut devheap::Buffer) {
//!     stream.memset_zeros::<u8, _>(buffer);
//! }
//! ```
//!
//! Nor can a view leave its job:
//!
//! ```compile_fail
//! # use devheap::cuda::CudaJobExt;
//! fn escape(stream: &devheap::Stream, buffer: &devheap::Buffer) {
//!     let view = stream.submit(&[buffer], &mut [], |job| unsafe { job.cuda_read::<u8>(0) }.unwrap());
//! }
//! ```
//!
//! Nor can safe code make one, since cudarc has safe calls that would use it out of the heap's sight:
//!
//! ```compile_fail,E0133
//! # use devheap::cuda::CudaJobExt;
//! fn view(job: &devheap::Job<'_>) {
//!     job.cuda_read::<u8>(0);
//! }
//! ```

mod cross_stream;
mod views;

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};
use devheap_backend::{DeviceBackend, StreamHandle};
use devheap_cuda::PER_THREAD;
pub use devheap_cuda::{CudaDevice, CudaDeviceBuilder, cudarc};

pub use self::views::{CudaRead, CudaWrite, ViewError};
use crate::extension::{Sealed, required};
use crate::{Heap, Job, Result, Stream, StreamOptions};

/// What a [`Heap`] on a [`CudaDevice`] can do besides. On any other heap these fail.
pub trait CudaHeapExt: Sealed {
    /// The heap's device.
    fn cuda_device(&self) -> Result<&CudaDevice>;

    /// The heap's context, to load modules into.
    fn cuda_context(&self) -> Result<&Arc<CudaContext>>;

    /// Works on the caller's stream, and keeps it alive. A stream of another context is refused, unless that is a green
    /// context of the heap's.
    ///
    /// The per-thread default stream is reached through the legacy stream, which is ordered with every
    /// thread's, and gets a marker at every free.
    fn adopt_cuda_stream(&self, stream: &Arc<CudaStream>, options: StreamOptions) -> Result<Stream>;

    /// As [`Self::adopt_cuda_stream`], for a stream that stays the caller's to destroy. Null is the legacy
    /// stream. Dropping the last clone of the result hands it back.
    ///
    /// # Safety
    ///
    /// The stream lives until it is handed back, and every cudarc handle that was taken from the result is
    /// dropped.
    unsafe fn adopt_raw_cuda_stream(&self, stream: CUstream, options: StreamOptions) -> Result<Stream>;
}

impl CudaHeapExt for Heap {
    fn cuda_device(&self) -> Result<&CudaDevice> {
        cuda(self.backend_as())
    }

    fn cuda_context(&self) -> Result<&Arc<CudaContext>> {
        Ok(self.cuda_device()?.try_context()?)
    }

    fn adopt_cuda_stream(&self, stream: &Arc<CudaStream>, options: StreamOptions) -> Result<Stream> {
        let handle = self.cuda_device()?.adopt_stream(stream)?;
        // SAFETY: the handle is new, and keeps its stream alive.
        unsafe { adopt(self, handle, stream.cu_stream(), options) }
    }

    unsafe fn adopt_raw_cuda_stream(&self, stream: CUstream, options: StreamOptions) -> Result<Stream> {
        // SAFETY: the handle is new, and the caller keeps its stream alive.
        unsafe {
            adopt(self, self.cuda_device()?.adopt_raw_stream(stream.expose_provenance())?, stream, options)
        }
    }
}

/// # Safety
///
/// As [`Heap::adopt_stream`].
unsafe fn adopt(heap: &Heap, handle: StreamHandle, raw: CUstream, options: StreamOptions) -> Result<Stream> {
    // The next owner of a freed block may be another thread, which only the marker orders behind this one.
    let options = if raw == PER_THREAD { options.marker_at_every_free(true) } else { options };
    // SAFETY: the caller's promise.
    unsafe { heap.adopt_stream(handle, options) }
}

/// What a [`Stream`] on a [`CudaDevice`] can do besides.
pub trait CudaStreamExt: Sealed {
    /// The stream in cudarc's terms, whose `cu_stream` is the raw handle. It fails on another backend.
    fn cuda_stream(&self) -> Result<&Arc<CudaStream>>;
}

impl CudaStreamExt for Stream {
    fn cuda_stream(&self) -> Result<&Arc<CudaStream>> {
        // SAFETY: the handle is this device's, and lives as long as the stream.
        Ok(unsafe { cuda(self.backend_as())?.cudarc_stream(self.handle()) }?)
    }
}

/// What a [`Job`] on a [`CudaDevice`] can do besides. On any other backend these fail.
///
/// Elements are [`Pod`], because a new buffer has any contents and cudarc copies them to the host as they are.
pub trait CudaJobExt: Sealed {
    /// The stream to queue the work on.
    fn cuda_stream(&self) -> Result<&Arc<CudaStream>>;

    /// One declared read, as elements of `T`.
    ///
    /// # Safety
    ///
    /// Work that uses the view must be work that the heap can wait for. It is so on the job's stream, and in
    /// a capture that the heap was told of. These uses are forbidden, although cudarc offers some of them as safe calls:
    ///
    /// - on a stream of another context, as by `memcpy_dtod` or `clone_dtod` into one (copy between heaps
    ///   instead);
    /// - in a capture that was not declared to the heap, since the graph may run after the buffer is gone;
    /// - on another stream than the job's, during a capture, or if the view or the guard from `device_ptr` is
    ///   then leaked.
    unsafe fn cuda_read<T: Pod>(&self, index: usize) -> Result<CudaRead<'_, T>, ViewError>;

    /// One declared write, as elements of `T`.
    ///
    /// # Safety
    ///
    /// As [`Self::cuda_read`].
    unsafe fn cuda_write<T: Pod>(&self, index: usize) -> Result<CudaWrite<'_, T>, ViewError>;
}

impl CudaJobExt for Job<'_> {
    fn cuda_stream(&self) -> Result<&Arc<CudaStream>> {
        // SAFETY: the handle is this device's, and the job borrows its stream.
        Ok(unsafe { cuda(self.backend_as())?.cudarc_stream(self.stream()) }?)
    }

    unsafe fn cuda_read<T: Pod>(&self, index: usize) -> Result<CudaRead<'_, T>, ViewError> {
        CudaRead::new(self.cuda_stream().map_err(|_| ViewError::NotCuda)?, self.reads(), index)
    }

    unsafe fn cuda_write<T: Pod>(&self, index: usize) -> Result<CudaWrite<'_, T>, ViewError> {
        CudaRead::new(self.cuda_stream().map_err(|_| ViewError::NotCuda)?, self.writes(), index)
            .map(CudaWrite)
    }
}

fn cuda(device: Option<&CudaDevice>) -> Result<&CudaDevice> {
    required(device, "CUDA handles")
}
