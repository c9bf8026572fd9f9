//! The gpu-allocator crate, with its default block size. Its algorithm can only be reached through Vulkan,
//! so it gets a stand-in device: four entry points that describe endless memory and do nothing.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use ash::vk::{self, Handle};
use gpu_allocator::MemoryLocation;
use gpu_allocator::vulkan::{self, Allocation, AllocationCreateDesc, AllocationScheme, AllocatorCreateDesc};

use super::{ALIGNMENT, Peer};
use crate::replay::Allocator;

pub struct GpuAllocator(Mutex<vulkan::Allocator>);

impl GpuAllocator {
    fn lock(&self) -> MutexGuard<'_, vulkan::Allocator> {
        self.0.lock().expect("no thread panics under the lock")
    }
}

impl Allocator for GpuAllocator {
    type Block = Allocation;

    fn alloc(&self, size: u64) -> Result<Allocation> {
        let requirements =
            vk::MemoryRequirements { size: size.max(1), alignment: ALIGNMENT, memory_type_bits: 1 };
        Ok(self.lock().allocate(&AllocationCreateDesc {
            name: "",
            requirements,
            location: MemoryLocation::GpuOnly,
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        })?)
    }

    fn free(&self, block: Allocation) -> Result<()> {
        Ok(self.lock().free(block)?)
    }
}

impl Peer for GpuAllocator {
    fn with_room_for(_blocks: usize) -> Result<Self> {
        // SAFETY: each entry point has the signature of its name and ignores the handles that it is given.
        // In place of a missing one, ash puts a function that panics.
        let (instance, device) = unsafe {
            (
                ash::Instance::load_with(entry_point, vk::Instance::null()),
                ash::Device::load_with(entry_point, vk::Device::null()),
            )
        };
        Ok(Self(Mutex::new(vulkan::Allocator::new(&AllocatorCreateDesc {
            instance,
            device,
            physical_device: vk::PhysicalDevice::from_raw(1),
            debug_settings: Default::default(),
            buffer_device_address: false,
            allocation_sizes: Default::default(),
        })?)))
    }

    fn footprint(&self, _newest: &Allocation) -> u64 {
        self.lock().capacity()
    }
}

fn entry_point(name: &CStr) -> *const c_void {
    match name.to_bytes() {
        b"vkGetPhysicalDeviceProperties" => device_properties as _,
        b"vkGetPhysicalDeviceMemoryProperties" => memory_properties as _,
        b"vkAllocateMemory" => allocate_memory as _,
        b"vkFreeMemory" => free_memory as _,
        _ => ptr::null(),
    }
}

unsafe extern "system" fn device_properties(_: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceProperties) {
    let limits = vk::PhysicalDeviceLimits::default().buffer_image_granularity(1);
    // SAFETY: Vulkan requires a pointer that may be written.
    unsafe { out.write(vk::PhysicalDeviceProperties::default().limits(limits)) }
}

unsafe extern "system" fn memory_properties(
    _: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties,
) {
    let properties = vk::PhysicalDeviceMemoryProperties::default()
        .memory_types(&[vk::MemoryType {
            property_flags: vk::MemoryPropertyFlags::DEVICE_LOCAL,
            heap_index: 0,
        }])
        .memory_heaps(&[vk::MemoryHeap { size: u64::MAX, flags: vk::MemoryHeapFlags::DEVICE_LOCAL }]);
    // SAFETY: Vulkan requires a pointer that may be written.
    unsafe { out.write(properties) }
}

unsafe extern "system" fn allocate_memory(
    _: vk::Device,
    _: *const vk::MemoryAllocateInfo<'_>,
    _: *const vk::AllocationCallbacks<'_>,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    // SAFETY: Vulkan requires a pointer that may be written.
    unsafe { out.write(vk::DeviceMemory::from_raw(1)) };
    vk::Result::SUCCESS
}

extern "system" fn free_memory(_: vk::Device, _: vk::DeviceMemory, _: *const vk::AllocationCallbacks<'_>) {}
