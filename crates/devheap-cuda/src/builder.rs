use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUcontext;
use devheap_backend::Result;

use crate::CudaDevice;
use crate::context::Context;
use crate::library::Driver;

/// Sets up a [`CudaDevice`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaDeviceBuilder {
    pub(crate) virtual_memory: bool,
}

impl CudaDeviceBuilder {
    pub(crate) fn new() -> Self {
        Self { virtual_memory: true }
    }

    /// Whether to offer virtual memory where the device has it, which is the default. Without it all memory
    /// comes from `cuMemAlloc`, as CUDA's legacy IPC needs.
    pub fn virtual_memory(self, virtual_memory: bool) -> Self {
        Self { virtual_memory }
    }

    /// As [`CudaDevice::open`].
    pub fn open(self, ordinal: usize) -> Result<Arc<CudaDevice>> {
        CudaDevice::new(Context::primary(Driver::load()?, ordinal)?, self)
    }

    /// As [`CudaDevice::adopt`].
    pub fn adopt(self, context: &Arc<CudaContext>) -> Result<Arc<CudaDevice>> {
        CudaDevice::new(Context::share(Driver::load()?, context)?, self)
    }

    /// As [`CudaDevice::adopt_raw`].
    ///
    /// # Safety
    ///
    /// As there.
    pub unsafe fn adopt_raw(self, context: CUcontext) -> Result<Arc<CudaDevice>> {
        // SAFETY: the caller's promise.
        CudaDevice::new(unsafe { Context::borrow(Driver::load()?, context) }?, self)
    }
}
