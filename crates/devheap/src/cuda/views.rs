//! A job's reads and writes, with the traits that cudarc takes device memory by.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;

use devheap_backend::Span;

use super::cross_stream;
use super::cudarc::driver::sys::CUdeviceptr;
use super::cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

/// Why a job has no such view.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ViewError {
    /// The job is another backend's.
    #[error("the job does not run on a CUDA device")]
    NotCuda,
    /// The job declared fewer reads, or writes.
    #[error("there is no buffer {index} among the {declared} that were declared")]
    #[non_exhaustive]
    Undeclared {
        /// The one asked for.
        index: usize,
        /// How many there are.
        declared: usize,
    },
    /// The bytes end in the middle of an element, or the elements have no size.
    #[error("{len} bytes do not divide into elements of {element_size} bytes")]
    #[non_exhaustive]
    Length {
        /// How many bytes there are.
        len: u64,
        /// The size of the type.
        element_size: u64,
    },
    /// The bytes start where no element can.
    #[error("the address {address:#x} is not aligned to the {alignment} bytes that its elements need")]
    #[non_exhaustive]
    Alignment {
        /// Where they start.
        address: u64,
        /// The alignment of the type.
        alignment: u64,
    },
}

/// Elements that a job reads, for cudarc's launches, copies and libraries.
///
/// It is meant for the job's stream. A use on another one of its context is still ordered and protected, but
/// blocks the host and logs a warning. [`cuda_read`](super::CudaJobExt::cuda_read) lists what is forbidden.
#[derive(Debug)]
pub struct CudaRead<'job, T> {
    stream: &'job Arc<CudaStream>,
    address: CUdeviceptr,
    len: usize,
    was_launched_elsewhere: Cell<bool>,
    elements: PhantomData<&'job [T]>,
}

/// Elements that a job writes, and may read. It follows the rules of [`CudaRead`].
#[derive(Debug)]
pub struct CudaWrite<'job, T>(pub(super) CudaRead<'job, T>);

impl<'job, T> CudaRead<'job, T> {
    pub(super) fn new(
        stream: &'job Arc<CudaStream>,
        spans: &[Span],
        index: usize,
    ) -> Result<Self, ViewError> {
        let &Span { address, len, .. } =
            spans.get(index).ok_or(ViewError::Undeclared { index, declared: spans.len() })?;
        let (element_size, alignment) = (size_of::<T>() as u64, align_of::<T>() as u64);
        if len.checked_rem(element_size) != Some(0) {
            return Err(ViewError::Length { len, element_size });
        }
        if !address.is_multiple_of(alignment) {
            return Err(ViewError::Alignment { address, alignment });
        }
        let len = (len / element_size) as usize;
        Ok(Self { stream, address, len, was_launched_elsewhere: Cell::new(false), elements: PhantomData })
    }

    fn push<'a>(&'a self, launch: &mut LaunchArgs<'a>) {
        if !cross_stream::launches_on(launch, self.stream) {
            self.was_launched_elsewhere.set(true);
            cross_stream::before_launch(self.stream);
        }
        launch.arg(&self.address);
    }
}

impl<T> Drop for CudaRead<'_, T> {
    fn drop(&mut self) {
        if self.was_launched_elsewhere.get() {
            cross_stream::after_launch(self.stream);
        }
    }
}

impl<T> DeviceSlice<T> for CudaRead<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T> DeviceSlice<T> for CudaWrite<'_, T> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.stream
    }
}

impl<T> DevicePtr<T> for CudaRead<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, cross_stream::protect(self.stream, stream))
    }
}

impl<T> DevicePtr<T> for CudaWrite<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for CudaWrite<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

// SAFETY: the argument is a device address, which the view holds for as long as the launch borrows it.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b CudaRead<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b CudaRead<'_, T>) -> &mut Self {
        view.push(self);
        self
    }
}

// SAFETY: as for a read.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b CudaWrite<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b CudaWrite<'_, T>) -> &mut Self {
        self.arg(&view.0)
    }
}

// SAFETY: as for a read.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudaWrite<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b mut CudaWrite<'_, T>) -> &mut Self {
        self.arg(&view.0)
    }
}
