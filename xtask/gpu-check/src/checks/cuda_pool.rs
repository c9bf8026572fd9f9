//! CUDA's own stream-ordered allocator, at its best: it never gives memory back while it is timed.

use std::sync::Arc;

use anyhow::Result;
use devheap::cuda::cudarc::driver::sys::{CUdeviceptr, CUmemPool_attribute};
use devheap::cuda::cudarc::driver::{CudaContext, CudaStream, result};

use super::speed::Allocator;

pub struct CudaPool(Arc<CudaStream>);

impl CudaPool {
    /// None if the device has no memory pools. The pool is used on this thread only.
    pub fn open(ordinal: usize) -> Result<Option<Self>> {
        let context = CudaContext::new(ordinal)?;
        if !context.has_async_alloc() {
            return Ok(None);
        }
        let mut threshold = u64::MAX;
        // SAFETY: the device is the context's, and this attribute's value is one `u64`.
        unsafe {
            let pool = result::device::get_default_mem_pool(context.cu_device())?;
            let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast())?;
        }
        Ok(Some(Self(context.new_stream()?)))
    }
}

/// Not `Copy`, so it is freed once. None stands for an empty block, which the driver is not asked for.
pub struct Allocation(Option<CUdeviceptr>);

// These are the driver's bare calls: cudarc's slices would add events, and a look at the current context.
impl Allocator for CudaPool {
    type Block = Allocation;

    fn alloc(&self, size: u64) -> Result<Allocation> {
        // SAFETY: the stream is live, and its context is current on this thread.
        let address = (size > 0).then(|| unsafe { result::malloc_async(self.0.cu_stream(), size as usize) });
        Ok(Allocation(address.transpose()?))
    }

    fn free(&self, block: Allocation) -> Result<()> {
        // SAFETY: the address came from `alloc` on this stream, and no work uses it.
        Ok(block.0.map_or(Ok(()), |address| unsafe { result::free_async(address, self.0.cu_stream()) })?)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.0.synchronize()?)
    }
}
