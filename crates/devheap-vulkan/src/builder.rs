use std::sync::Arc;

use devheap_backend::Result;

use crate::loader::Instance;
use crate::{Adoption, VulkanDevice};

/// Sets up a [`VulkanDevice`]. A limit given here can only lower the device's own.
#[derive(Clone, Debug)]
#[must_use]
pub struct VulkanDeviceBuilder {
    pub(crate) capacity: u64,
    pub(crate) max_allocations: u32,
    pub(crate) max_allocation_size: u64,
    pub(crate) virtual_memory: bool,
    pub(crate) stage_all_transfers: bool,
}

impl VulkanDeviceBuilder {
    pub(crate) fn new() -> Self {
        Self {
            capacity: u64::MAX,
            max_allocations: u32::MAX,
            max_allocation_size: u64::MAX,
            virtual_memory: true,
            stage_all_transfers: false,
        }
    }

    /// The most device memory to hold.
    pub fn capacity(self, bytes: u64) -> Self {
        Self { capacity: bytes, ..self }
    }

    /// The most `VkDeviceMemory` objects to hold, which leaves the rest of `maxMemoryAllocationCount` to the
    /// device's other users. A quarter of them are for pinned memory and staging.
    pub fn max_allocations(self, count: u32) -> Self {
        Self { max_allocations: count, ..self }
    }

    /// The largest `VkDeviceMemory` to ask for.
    pub fn max_allocation_size(self, bytes: u64) -> Self {
        Self { max_allocation_size: bytes, ..self }
    }

    /// Whether to offer virtual memory where the device can, which is the default. That takes sparse buffers.
    pub fn virtual_memory(self, allowed: bool) -> Self {
        Self { virtual_memory: allowed, ..self }
    }

    /// Sends pinned memory through staging like any other host memory. It is slower, and meant for diagnosis.
    #[doc(hidden)]
    pub fn stage_all_transfers(self, stage_all_transfers: bool) -> Self {
        Self { stage_all_transfers, ..self }
    }

    /// Creates a device of devheap's own. GPUs are numbered first, and software last.
    pub fn open(self, ordinal: usize) -> Result<Arc<VulkanDevice>> {
        Instance::shared()?.open(ordinal, self)
    }

    /// Works on the caller's device and queues, which stay the caller's.
    ///
    /// A missing feature, or a queue that is not the device's, is an error.
    ///
    /// # Safety
    ///
    /// - The handles are valid and belong together. The device was created from the create info, and the
    ///   instance for at least the stated version.
    /// - The device, its instance and the loader outlive the result, and so every heap, stream, buffer and
    ///   pinned buffer on it. [`Adoption::keep_alive`] sees to that.
    /// - Until then, every other use of the queues holds [their locks](crate::Queue::lock).
    ///   `vkDeviceWaitIdle` uses them all. The handle behind [a lock of the caller's](crate::Queue::with_lock)
    ///   is not replaced.
    pub unsafe fn adopt(self, adoption: Adoption<'_>) -> Result<Arc<VulkanDevice>> {
        // SAFETY: the caller's promise.
        unsafe { VulkanDevice::new(adoption, self) }.map(Arc::new)
    }
}
