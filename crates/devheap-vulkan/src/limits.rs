//! What the physical device offers, and the choices that follow from it.

use std::cmp::Reverse;

use ash::vk;
use devheap_backend::{DeviceInfo, Result};
use vk::MemoryPropertyFlags as Flags;

use crate::adoption::unsuitable;
use crate::context::translate;
use crate::memory_heap::BudgetQuery;
use crate::{Adoption, VulkanDeviceBuilder};

/// No device may ask more of a descriptor's offset, or have larger non-coherent atoms.
pub(crate) const ALIGNMENT: u64 = 256;

const SMALLEST_PAGE: u64 = 2 << 20;

/// The device's limits, lowered by the builder's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub device_allocations: u64,
    /// Pinned memory and staging have a share of their own, so that neither side can starve the other.
    pub host_allocations: u64,
    pub max_allocation_size: u64,
    pub max_buffer_size: u64,
    /// The most that all sparse buffers may add up to. It can be far below the memory: RADV has 4 GiB.
    pub sparse_addresses: u64,
    pub atom: u64,
}

impl Limits {
    /// A page is one allocation, so the smallest is as large as it takes to fill the device within the count.
    /// Where the sparse addresses cover only part of the device, that leaves the rest of the count to segments.
    pub fn page_size(&self, capacity: u64, sparse_block: u64) -> Option<u64> {
        let least = capacity.div_ceil(self.device_allocations).max(sparse_block).max(SMALLEST_PAGE);
        let size = least.next_power_of_two();
        (size <= self.largest_page(capacity)).then_some(size)
    }

    /// A page is one allocation, and is bound whole to one buffer.
    pub fn largest_page(&self, capacity: u64) -> u64 {
        self.max_allocation_size.min(self.largest_sparse_buffer()).min(capacity)
    }

    pub fn largest_sparse_buffer(&self) -> u64 {
        self.max_buffer_size.min(self.sparse_addresses)
    }
}

/// A memory type that was chosen for a purpose.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryType {
    pub index: u32,
    pub flags: Flags,
    pub heap: usize,
    pub heap_size: u64,
}

impl MemoryType {
    /// The largest of the device's own heaps, and not the host's small window into it.
    pub fn for_device(memory: &vk::PhysicalDeviceMemoryProperties, allowed: u32) -> Result<Self> {
        Self::ordinary(memory, allowed)
            .min_by_key(|kind| {
                (!kind.has(Flags::DEVICE_LOCAL), Reverse(kind.heap_size), kind.has(Flags::HOST_VISIBLE))
            })
            .ok_or_else(|| unsuitable("it has no memory for buffers"))
    }

    /// Cached matters most: the host reads downloads, and uncached reads are far slower than any flush.
    pub fn for_host(memory: &vk::PhysicalDeviceMemoryProperties, allowed: u32) -> Result<Self> {
        Self::ordinary(memory, allowed)
            .filter(|kind| kind.has(Flags::HOST_VISIBLE))
            .min_by_key(|kind| {
                (
                    !kind.has(Flags::HOST_CACHED),
                    kind.has(Flags::DEVICE_LOCAL),
                    !kind.has(Flags::HOST_COHERENT),
                )
            })
            .ok_or_else(|| unsuitable("it has no memory that the host can map"))
    }

    pub fn has(&self, flags: Flags) -> bool {
        self.flags.contains(flags)
    }

    /// Leaves out the types that need a feature or serve another purpose, such as protected memory.
    fn ordinary(memory: &vk::PhysicalDeviceMemoryProperties, allowed: u32) -> impl Iterator<Item = Self> {
        let known = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
        let kinds = (0..).zip(memory.memory_types_as_slice()).map(|(index, kind)| {
            let heap = kind.heap_index as usize;
            Self { index, flags: kind.property_flags, heap, heap_size: memory.memory_heaps[heap].size }
        });
        kinds.filter(move |kind| allowed & (1 << kind.index) != 0 && known.contains(kind.flags))
    }
}

/// The physical device's description of itself.
pub(crate) struct Survey {
    /// With no figures yet.
    pub info: DeviceInfo,
    pub limits: Limits,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    pub budget: Option<BudgetQuery>,
}

impl Survey {
    /// # Safety
    ///
    /// The adoption's handles are valid and outlive the result, and its version is true.
    pub unsafe fn new(adoption: &Adoption<'_>, settings: &VulkanDeviceBuilder) -> Result<Self> {
        let (instance, physical) = (adoption.instance, adoption.physical_device);
        // SAFETY: the caller's promise.
        let (core, memory, extensions) = unsafe {
            (
                instance.get_physical_device_properties(physical),
                instance.get_physical_device_memory_properties(physical),
                instance.enumerate_device_extension_properties(physical),
            )
        };
        let extensions =
            extensions.map_err(|code| translate("vkEnumerateDeviceExtensionProperties", code))?;
        let version = core.api_version.min(adoption.api_version);
        if version < vk::API_VERSION_1_2 {
            let (major, minor) = (vk::api_version_major(version), vk::api_version_minor(version));
            return Err(unsuitable(format_args!("it has Vulkan {major}.{minor}, and 1.2 is needed")));
        }

        let mut driver = vk::PhysicalDeviceDriverProperties::default();
        let mut allocations = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut buffers = vk::PhysicalDeviceMaintenance4Properties::default();
        let mut chain =
            vk::PhysicalDeviceProperties2::default().push_next(&mut driver).push_next(&mut allocations);
        if version >= vk::API_VERSION_1_3 {
            chain = chain.push_next(&mut buffers);
        }
        // SAFETY: the version has every structure in the chain.
        unsafe { instance.get_physical_device_properties2(physical, &mut chain) };

        let count = u64::from(core.limits.max_memory_allocation_count.min(settings.max_allocations));
        if count < 16 {
            return Err(unsuitable(format_args!("it may make {count} allocations, and 16 are needed")));
        }
        let max_buffer_size = match buffers.max_buffer_size {
            0 => allocations.max_memory_allocation_size,
            stated => stated,
        };
        let limits = Limits {
            device_allocations: count - count / 4,
            host_allocations: count / 4,
            max_allocation_size: allocations.max_memory_allocation_size.min(settings.max_allocation_size),
            max_buffer_size,
            sparse_addresses: core.limits.sparse_address_space_size,
            atom: core.limits.non_coherent_atom_size,
        };

        let [name, driver_name, driver_info] =
            [core.device_name_as_c_str(), driver.driver_name_as_c_str(), driver.driver_info_as_c_str()]
                .map(|text| text.unwrap_or_default().to_string_lossy());
        let mut info = DeviceInfo::new("vulkan", name, 0);
        info.driver_version = format!("{driver_name} {driver_info}");
        info.is_emulated = core.device_type == vk::PhysicalDeviceType::CPU;
        let has_budget = extensions
            .iter()
            .any(|extension| extension.extension_name_as_c_str() == Ok(ash::ext::memory_budget::NAME));
        // SAFETY: the caller's promise, and the device offers the extension.
        let budget = has_budget.then(|| unsafe { BudgetQuery::new(instance, physical) });
        Ok(Self { info, limits, memory, budget })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_discrete_card_keeps_buffers_on_board_and_pins_cached_host_memory() {
        let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let types = [
            (Flags::empty(), 1),
            (Flags::DEVICE_LOCAL | Flags::PROTECTED, 0),
            (Flags::DEVICE_LOCAL | mapped, 2),
            (Flags::DEVICE_LOCAL | mapped, 0),
            (Flags::DEVICE_LOCAL, 0),
            (mapped, 1),
            (Flags::HOST_VISIBLE | Flags::HOST_CACHED, 1),
            (mapped | Flags::HOST_CACHED, 1),
        ]
        .map(|(property_flags, heap_index)| vk::MemoryType { property_flags, heap_index });
        let heaps = [24 * GIB, 64 * GIB, GIB / 4].map(|size| vk::MemoryHeap::default().size(size));
        let memory = vk::PhysicalDeviceMemoryProperties::default().memory_types(&types).memory_heaps(&heaps);

        let device = |allowed| MemoryType::for_device(&memory, allowed).ok().map(|kind| kind.index);
        assert_eq!([0xff, 0x0f, 0x07, 0x02].map(device), [Some(4), Some(3), Some(2), None]);
        let host = |allowed| MemoryType::for_host(&memory, allowed).ok().map(|kind| kind.index);
        assert_eq!([0xff, 0x7f, 0x3f, 0x03].map(host), [Some(7), Some(6), Some(5), None]);
    }

    #[test]
    fn pages_fill_a_large_card_within_the_allocation_count() {
        let limits = Limits {
            device_allocations: 3072,
            host_allocations: 1024,
            max_allocation_size: 4 * GIB,
            max_buffer_size: 4 * GIB,
            sparse_addresses: 1024 * GIB,
            atom: 64,
        };
        let page_mib = |capacity| limits.page_size(capacity * GIB, 64 << 10).map(|size| size >> 20);
        assert_eq!([4, 24, 25, 80, 512].map(page_mib), [2, 8, 16, 32, 256].map(Some));
    }

    #[test]
    fn a_card_has_pages_if_its_sparse_addresses_hold_one() {
        let radv = Limits {
            device_allocations: 3 << 30,
            host_allocations: 1 << 30,
            max_allocation_size: 4 * GIB - 4,
            max_buffer_size: 4 * GIB - 4,
            sparse_addresses: 4 * GIB - 4,
            atom: 64,
        };
        assert_eq!(radv.page_size(24 * GIB, 64 << 10), Some(2 << 20));
        assert_eq!(Limits { sparse_addresses: 0, ..radv }.page_size(24 * GIB, 64 << 10), None);
    }
}
