use std::sync::Arc;

use devheap_backend::{BackendError, DeviceInfo, Result};

use crate::memory::Memory;
use crate::{HostDevice, os};

const MAX_PAGE_SIZE: u64 = 1 << 30;

/// The settings of a [`HostDevice`].
#[derive(Clone, Debug)]
#[must_use]
pub struct HostDeviceBuilder {
    capacity: Option<u64>,
    page_size: u64,
    virtual_memory: bool,
}

impl Default for HostDeviceBuilder {
    fn default() -> Self {
        Self { capacity: None, page_size: 2 << 20, virtual_memory: true }
    }
}

impl HostDeviceBuilder {
    /// The most bytes that segments and pages may hold together. The default is the machine's RAM.
    /// More is allowed, since only touched memory is committed. Pinned memory does not count.
    pub fn capacity(mut self, bytes: u64) -> Self {
        self.capacity = Some(bytes);
        self
    }

    /// The size of a page: a power of two from the system's page size to 1 GiB. The default is 2 MiB.
    /// Every range starts at a multiple of it.
    pub fn page_size(mut self, bytes: u64) -> Self {
        self.page_size = bytes;
        self
    }

    /// Whether the device maps pages. It does by default; without that it has only segments.
    pub fn virtual_memory(mut self, enabled: bool) -> Self {
        self.virtual_memory = enabled;
        self
    }

    /// Opens the device.
    pub fn build(self) -> Result<Arc<HostDevice>> {
        let (page_size, system_page) = (self.page_size, os::page_size());
        if !page_size.is_power_of_two() || !(system_page..=MAX_PAGE_SIZE).contains(&page_size) {
            let reason = format!(
                "the page size {page_size} is not a power of two from {system_page} to {MAX_PAGE_SIZE}"
            );
            return Err(BackendError::Failed { call: "opening the host device", reason });
        }
        let mut info =
            DeviceInfo::new("host", "host memory", self.capacity.unwrap_or_else(os::physical_memory));
        info.is_emulated = true;
        info.chained_copies = true;
        info.segment_granularity = system_page;
        let memory = Memory::new(info.capacity, page_size)?;
        Ok(Arc::new(HostDevice::assemble(info, memory, self.virtual_memory)))
    }
}
