//! Segments that other devices and processes can import, by `VK_KHR_external_memory_fd`.

use std::os::fd::{FromRawFd, OwnedFd};

use ash::khr::external_memory_fd;
use ash::vk;
use devheap_backend::{BackendError, Export, Region, Result, Span};

use crate::memory::{Allocation, BufferFactory, DeviceRegion, Purpose};
use crate::{Adoption, VulkanDevice};

pub(crate) const HANDLE_TYPE: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD;
pub(crate) const UNSUPPORTED: BackendError = BackendError::Unsupported("exporting memory");

/// What an importer must repeat in its `VkMemoryAllocateInfo`, since an opaque descriptor does not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImportInfo {
    /// The `allocationSize`.
    pub allocation_size: u64,
    /// The `memoryTypeIndex`.
    pub memory_type_index: u32,
}

pub(crate) struct Exporter(external_memory_fd::Device);

impl Exporter {
    /// `None` if the driver exports no buffers, or only from dedicated allocations.
    ///
    /// # Safety
    ///
    /// The handles belong together, and the device has the extension enabled.
    pub unsafe fn new(adoption: &Adoption<'_>, buffers: &BufferFactory) -> Option<Self> {
        use vk::ExternalMemoryFeatureFlags as Features;
        let usage = buffers.usage(Purpose::Exportable);
        let info = vk::PhysicalDeviceExternalBufferInfo::default().usage(usage).handle_type(HANDLE_TYPE);
        let (instance, mut answer) = (adoption.instance, vk::ExternalBufferProperties::default());
        // SAFETY: the caller's promise.
        unsafe {
            instance.get_physical_device_external_buffer_properties(
                adoption.physical_device,
                &info,
                &mut answer,
            );
        }
        let features = answer.external_memory_properties.external_memory_features;
        (features.contains(Features::EXPORTABLE) && !features.contains(Features::DEDICATED_ONLY))
            .then(|| Self(external_memory_fd::Device::new(instance, adoption.device)))
    }
}

impl VulkanDevice {
    /// How to import the memory behind an exportable buffer's span.
    #[doc(hidden)]
    pub fn import_info(&self, span: Span) -> Result<ImportInfo> {
        self.context.ensure_alive()?;
        let region = self.memory.regions.get(span.region.0)?;
        let allocation_size = exportable(&region)?.size;
        Ok(ImportInfo { allocation_size, memory_type_index: self.memory.device.kind.index })
    }

    pub(crate) fn export_segment(&self, segment: Region) -> Result<Export> {
        self.context.ensure_alive()?;
        let Exporter(extension) = self.exporter.as_ref().ok_or(UNSUPPORTED)?;
        let region = self.memory.regions.get(segment.handle.0)?;
        let info =
            vk::MemoryGetFdInfoKHR::default().memory(exportable(&region)?.raw).handle_type(HANDLE_TYPE);
        // SAFETY: the memory was allocated for this type of handle, and each call gives a new descriptor.
        self.context.call("vkGetMemoryFdKHR", |_| unsafe {
            Ok(Export::Fd(OwnedFd::from_raw_fd(extension.get_memory_fd(&info)?)))
        })
    }
}

fn exportable(region: &DeviceRegion) -> Result<&Allocation> {
    region.memory.as_ref().filter(|memory| memory.is_exportable).ok_or_else(|| BackendError::Failed {
        call: "exporting memory",
        reason: "it was not allocated as exportable".into(),
    })
}
