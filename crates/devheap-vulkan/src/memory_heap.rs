//! One of the device's memory heaps, and how much of it this process may still take.
//!
//! A successful `vkAllocateMemory` does not mean that there was room. RADV, for one, accepts more than the heap
//! holds, and the kernel then moves memory to the host, where it is many times slower. So we ask
//! `VK_EXT_memory_budget` before each allocation, and refuse in the driver's place.

use std::sync::{Mutex, MutexGuard};

use ash::vk;
use devheap_backend::internal::lock;
use devheap_backend::{BackendError, Result};

use crate::limits::MemoryType;
use crate::quota::{Quota, Share};

/// A way to ask `VK_EXT_memory_budget`. That is a question to the physical device, so the extension need not
/// be enabled.
#[derive(Clone)]
pub(crate) struct BudgetQuery {
    instance: ash::Instance,
    physical_device: vk::PhysicalDevice,
}

impl BudgetQuery {
    /// # Safety
    ///
    /// The device is this instance's and offers the extension. The instance outlives every query.
    pub unsafe fn new(instance: &ash::Instance, physical_device: vk::PhysicalDevice) -> Self {
        Self { instance: instance.clone(), physical_device }
    }

    fn ask(&self) -> vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'static> {
        let mut answer = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut chain = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut answer);
        // SAFETY: the promise made to `new`.
        unsafe { self.instance.get_physical_device_memory_properties2(self.physical_device, &mut chain) };
        answer
    }
}

pub(crate) struct MemoryHeap {
    index: usize,
    size: u64,
    bytes: Quota,
    budget: Option<BudgetQuery>,
    /// Held from asking for the budget to allocating, so that two threads do not count on the same room.
    allocating: Mutex<()>,
}

impl MemoryHeap {
    pub fn of(kind: MemoryType, budget: Option<BudgetQuery>) -> Self {
        let (index, size) = (kind.heap, kind.heap_size);
        Self { index, size, bytes: Quota::new(size), budget, allocating: Mutex::default() }
    }

    /// Counts an allocation against the heap's size.
    pub fn take(&self, size: u64) -> Result<Share> {
        self.bytes.take(size)
    }

    /// What the driver would have this process take at most, beyond what it holds. It changes with what other
    /// processes do.
    pub fn unused_budget(&self) -> Option<u64> {
        let answer = self.budget.as_ref()?.ask();
        // Some drivers offer the extension and leave the budgets or the usage at 0. One heap's budget of 0 is
        // an answer, which RADV gives when others have filled it.
        let is_answered = answer.heap_budget.iter().any(|&budget| budget != 0);
        let usage = answer.heap_usage[self.index].max(self.size - self.bytes.left());
        is_answered.then(|| answer.heap_budget[self.index].saturating_sub(usage))
    }

    /// Fails if `size` more bytes would exceed the budget. The caller allocates them while it holds the guard.
    pub fn admit(&self, size: u64) -> Result<MutexGuard<'_, ()>> {
        let guard = lock(&self.allocating);
        match self.unused_budget() {
            Some(unused) if size > unused => Err(BackendError::OutOfMemory),
            _ => Ok(guard),
        }
    }
}
