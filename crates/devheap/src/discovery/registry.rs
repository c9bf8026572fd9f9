//! The backends of this build. No other part of discovery knows of features.

use std::sync::Arc;

use devheap_backend::{BackendError, DeviceBackend, Result};

use super::{BackendKind, DeviceName};

struct Entry {
    backend: BackendKind,
    count: fn() -> Result<usize>,
    /// Takes the ordinal, and the budget if one is known.
    open: fn(usize, Option<u64>) -> Result<Arc<dyn DeviceBackend>>,
}

const BUILT: &[Entry] = &[
    #[cfg(feature = "cuda")]
    Entry {
        backend: BackendKind::Cuda,
        count: devheap_cuda::CudaDevice::count,
        open: |ordinal, _| Ok(devheap_cuda::CudaDevice::open(ordinal)?),
    },
    #[cfg(feature = "xpu")]
    Entry {
        backend: BackendKind::Xpu,
        count: devheap_xpu::XpuDevice::count,
        open: |ordinal, _| Ok(devheap_xpu::XpuDevice::open(ordinal)?),
    },
    #[cfg(feature = "vulkan")]
    Entry {
        backend: BackendKind::Vulkan,
        count: devheap_vulkan::VulkanDevice::count,
        open: |ordinal, budget| {
            Ok(devheap_vulkan::VulkanDevice::builder().capacity(budget.unwrap_or(u64::MAX)).open(ordinal)?)
        },
    },
    #[cfg(feature = "host")]
    Entry { backend: BackendKind::Host, count: || Ok(1), open: |_, _| Ok(devheap_host::HostDevice::new()?) },
    #[cfg(feature = "sim")]
    Entry {
        backend: BackendKind::Sim,
        count: || Ok(1),
        open: |_, _| Ok(devheap_sim::SimDevice::builder().build()),
    },
];

impl BackendKind {
    /// Whether this backend's feature is on.
    pub fn is_in_this_build(self) -> bool {
        self.entry().is_ok()
    }

    /// How many devices the backend has. It loads the driver.
    pub fn count(self) -> Result<usize> {
        (self.entry()?.count)()
    }

    fn entry(self) -> Result<&'static Entry> {
        BUILT.iter().find(|entry| entry.backend == self).ok_or_else(|| {
            BackendError::Unavailable(format!("not in this build: turn on the feature `{self}`"))
        })
    }
}

impl DeviceName {
    /// Opens the device with its backend's default settings, ready for [`Heap::builder`](crate::Heap::builder).
    pub fn open(self) -> Result<Arc<dyn DeviceBackend>> {
        self.open_with(None)
    }

    /// Opens the device for a heap that will have this budget. A Vulkan device sizes its pages by the memory
    /// that they must fill, so a smaller budget can get smaller ones.
    #[doc(hidden)]
    pub fn open_for_budget(self, bytes: u64) -> Result<Arc<dyn DeviceBackend>> {
        self.open_with(Some(bytes))
    }

    fn open_with(self, budget: Option<u64>) -> Result<Arc<dyn DeviceBackend>> {
        let entry = self.backend.entry()?;
        let existing = match (entry.count)()? {
            count if self.ordinal < count => return (entry.open)(self.ordinal, budget),
            0 => "no device".into(),
            1 => "only device 0".into(),
            count => format!("devices 0 to {}", count - 1),
        };
        Err(BackendError::Unavailable(format!("there is no {self}: the backend has {existing}")))
    }
}
