//! Function pointers between the backend and the driver, which show it another device and note what it asks for.
//!
//! A software driver's memory is all coherent. The disguise makes it as incoherent as Vulkan allows: the host maps a
//! separate copy, and bytes cross only in a flush or an invalidation.
//!
//! Like RADV, it refuses neither memory that the heap has no room for, nor sparse buffers beyond the device's
//! addresses. It notes both, for the tests to judge.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, slice, thread};

use devheap::vulkan::TimelinePoint;
use devheap::vulkan::ash::{self, vk};

static SPIES: Mutex<Vec<Arc<Spy>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Default)]
pub struct Disguise {
    pub heap_size: Option<u64>,
    /// Answers `VK_EXT_memory_budget` for a heap of `heap_size`.
    pub budget: Option<BudgetReport>,
    pub max_allocations: Option<u32>,
    pub sparse_addresses: Option<u64>,
    /// Makes the memory non-coherent.
    pub atom: Option<u64>,
    pub timestamp_bits: Option<u32>,
    pub timestamp_period: Option<f32>,
}

#[derive(Clone, Copy)]
pub enum BudgetReport {
    /// As RADV: the usage is this process's, and the budget is that plus what nobody uses.
    Whole,
    /// Some drivers leave the usage at 0.
    WithoutUsage,
    /// Others leave everything at 0.
    Empty,
}

#[derive(Clone, Copy)]
#[repr(align(256))]
struct Line(#[allow(dead_code)] [u8; 256]);

struct Allocation {
    size: u64,
    /// The address of the real mapping, and the host's copy.
    mapping: Option<(usize, Vec<Line>)>,
}

#[derive(Default)]
pub struct Notes {
    live: HashMap<vk::DeviceMemory, Allocation>,
    pub peak_count: usize,
    pub peak_bytes: u64,
    pub largest: u64,
    /// The most by which an allocation left the heap overfull.
    pub overcommitted: u64,
    sparse_sizes: HashMap<vk::Buffer, u64>,
    pub peak_sparse_bytes: u64,
    pub flushed: Vec<Range<u64>>,
    pub last_bind: Option<TimelinePoint>,
    /// What the last submission waited for.
    pub last_waits: Vec<TimelinePoint>,
}

impl Notes {
    pub fn live_bytes(&self) -> u64 {
        self.live.values().map(|allocation| allocation.size).sum()
    }
}

pub struct Spy {
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    device: ash::Device,
    queue: vk::Queue,
    disguise: Disguise,
    notes: Mutex<Notes>,
    /// The most that all sparse buffers may add up to.
    pub sparse_addresses: u64,
    /// Calls of the functions that are intercepted.
    pub calls: AtomicU64,
    pub command_pools: AtomicU64,
    pub query_pools: AtomicU64,
    /// Bytes of the heap that this process holds outside the backend.
    pub held_by_application: AtomicU64,
    /// Bytes of the heap that other processes hold.
    pub held_by_others: AtomicU64,
    /// Makes the next allocation report a lost device.
    pub is_lost: AtomicBool,
    /// Makes every semaphore read as the largest value, with no error.
    pub is_silently_lost: AtomicBool,
}

impl Spy {
    pub fn new(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        device: &ash::Device,
        disguise: Disguise,
    ) -> Arc<Self> {
        let limits = unsafe { instance.get_physical_device_properties(physical) }.limits;
        let spy = Arc::new(Self {
            instance: instance.clone(),
            physical,
            device: device.clone(),
            queue: unsafe { device.get_device_queue(0, 0) },
            disguise,
            notes: Mutex::default(),
            sparse_addresses: disguise.sparse_addresses.unwrap_or(limits.sparse_address_space_size),
            calls: 0.into(),
            command_pools: 0.into(),
            query_pools: 0.into(),
            held_by_application: 0.into(),
            held_by_others: 0.into(),
            is_lost: false.into(),
            is_silently_lost: false.into(),
        });
        SPIES.lock().unwrap().push(spy.clone());
        spy
    }

    /// A failed assertion must not make the driver's callbacks panic too, which would abort.
    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn dismiss(&self) {
        SPIES.lock().unwrap().retain(|spy| spy.physical != self.physical);
    }

    pub fn intercept(&self, entry: &ash::Entry) -> (ash::Instance, ash::Device) {
        let (instance, device) = (self.instance.handle(), self.device.handle());
        let load = |name: &CStr, real: vk::PFN_vkVoidFunction| match name.to_bytes() {
            b"vkGetPhysicalDeviceProperties" => properties as *const c_void,
            b"vkGetPhysicalDeviceMemoryProperties" => memory_properties as _,
            b"vkGetPhysicalDeviceMemoryProperties2" => memory_budget as _,
            b"vkGetPhysicalDeviceQueueFamilyProperties" => families as _,
            b"vkCreateQueryPool" => create_query_pool as _,
            b"vkCreateBuffer" => create_buffer as _,
            b"vkDestroyBuffer" => destroy_buffer as _,
            b"vkAllocateMemory" => allocate as _,
            b"vkFreeMemory" => free as _,
            b"vkMapMemory" => map as _,
            b"vkFlushMappedMemoryRanges" => flush as _,
            b"vkInvalidateMappedMemoryRanges" => invalidate as _,
            b"vkQueueSubmit" => submit as _,
            b"vkQueueBindSparse" => bind as _,
            b"vkCreateCommandPool" => create_command_pool as _,
            b"vkGetSemaphoreCounterValue" => counter_value as _,
            _ => unsafe { mem::transmute::<vk::PFN_vkVoidFunction, *const c_void>(real) },
        };
        unsafe {
            (
                ash::Instance::load_with(
                    |name| load(name, entry.get_instance_proc_addr(instance, name.as_ptr())),
                    instance,
                ),
                ash::Device::load_with(
                    |name| load(name, self.instance.get_device_proc_addr(device, name.as_ptr())),
                    device,
                ),
            )
        }
    }

    fn find(is_it: impl Fn(&Self) -> bool) -> Arc<Self> {
        let spy = SPIES.lock().unwrap().iter().find(|spy| is_it(spy)).unwrap().clone();
        spy.calls.fetch_add(1, SeqCst);
        spy
    }

    fn of(device: vk::Device) -> Arc<Self> {
        Self::find(|spy| spy.device.handle() == device)
    }

    /// Moves the bytes of each range between the host's copy and the real memory.
    unsafe fn cross(&self, count: u32, ranges: *const vk::MappedMemoryRange<'_>, is_flush: bool) {
        let notes = &mut *self.notes();
        let atom = self.disguise.atom.expect("coherent memory needs no flush or invalidation");
        for range in unsafe { slice::from_raw_parts(ranges, count as usize) } {
            let allocation = notes.live.get_mut(&range.memory).unwrap();
            let bytes = range.offset..range.offset + range.size;
            assert!(
                (bytes.start | bytes.end).is_multiple_of(atom) && bytes.end <= allocation.size,
                "{bytes:?}"
            );
            let (real, copy) = allocation.mapping.as_mut().unwrap();
            let (real, copy) = (*real as *mut u8, copy.as_mut_ptr().cast::<u8>());
            let (from, to) = if is_flush { (copy, real) } else { (real, copy) };
            let offset = range.offset as usize;
            unsafe { to.add(offset).copy_from(from.add(offset), range.size as usize) };
            notes.flushed.extend(is_flush.then_some(bytes));
        }
    }
}

unsafe extern "system" fn properties(physical: vk::PhysicalDevice, out: *mut vk::PhysicalDeviceProperties) {
    let spy = Spy::find(|spy| spy.physical == physical);
    let mut properties = unsafe { spy.instance.get_physical_device_properties(physical) };
    let limits = &mut properties.limits;
    limits.max_memory_allocation_count =
        spy.disguise.max_allocations.unwrap_or(limits.max_memory_allocation_count);
    limits.sparse_address_space_size = spy.sparse_addresses;
    limits.non_coherent_atom_size = spy.disguise.atom.unwrap_or(limits.non_coherent_atom_size);
    limits.timestamp_period = spy.disguise.timestamp_period.unwrap_or(limits.timestamp_period);
    unsafe { out.write(properties) };
}

unsafe extern "system" fn families(
    physical: vk::PhysicalDevice,
    count: *mut u32,
    out: *mut vk::QueueFamilyProperties,
) {
    let spy = Spy::find(|spy| spy.physical == physical);
    unsafe { (spy.instance.fp_v1_0().get_physical_device_queue_family_properties)(physical, count, out) };
    if let Some(first) = unsafe { out.as_mut() } {
        first.timestamp_valid_bits = spy.disguise.timestamp_bits.unwrap_or(first.timestamp_valid_bits);
    }
}

unsafe extern "system" fn memory_properties(
    physical: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties,
) {
    let spy = Spy::find(|spy| spy.physical == physical);
    let mut memory = unsafe { spy.instance.get_physical_device_memory_properties(physical) };
    memory.memory_heaps[0].size = spy.disguise.heap_size.unwrap_or(memory.memory_heaps[0].size);
    if spy.disguise.atom.is_some() {
        memory.memory_types[0].property_flags &= !vk::MemoryPropertyFlags::HOST_COHERENT;
    }
    unsafe { out.write(memory) };
}

unsafe extern "system" fn memory_budget(
    physical: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties2<'_>,
) {
    let spy = Spy::find(|spy| spy.physical == physical);
    unsafe { spy.instance.get_physical_device_memory_properties2(physical, &mut *out) };
    let (Some(report), Some(heap_size)) = (spy.disguise.budget, spy.disguise.heap_size) else { return };
    let answer = unsafe { &mut *(*out).p_next.cast::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT>() };
    assert_eq!(answer.s_type, vk::StructureType::PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
    let own = spy.notes().live_bytes() + spy.held_by_application.load(SeqCst);
    let free = heap_size.saturating_sub(own + spy.held_by_others.load(SeqCst));
    (answer.heap_budget[0], answer.heap_usage[0]) = match report {
        BudgetReport::Whole => (own + free, own),
        BudgetReport::WithoutUsage => (own + free, 0),
        BudgetReport::Empty => (0, 0),
    };
    // Gives another thread the chance to get the same answer.
    thread::sleep(Duration::from_millis(1));
}

unsafe extern "system" fn create_buffer(
    device: vk::Device,
    info: *const vk::BufferCreateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    out: *mut vk::Buffer,
) -> vk::Result {
    let (spy, info) = (Spy::of(device), unsafe { &*info });
    let code = unsafe { (spy.device.fp_v1_0().create_buffer)(device, info, callbacks, out) };
    if code == vk::Result::SUCCESS && info.flags.contains(vk::BufferCreateFlags::SPARSE_BINDING) {
        let notes = &mut *spy.notes();
        notes.sparse_sizes.insert(unsafe { *out }, info.size);
        notes.peak_sparse_bytes = notes.peak_sparse_bytes.max(notes.sparse_sizes.values().sum());
    }
    code
}

unsafe extern "system" fn destroy_buffer(
    device: vk::Device,
    buffer: vk::Buffer,
    _: *const vk::AllocationCallbacks<'_>,
) {
    let spy = Spy::of(device);
    spy.notes().sparse_sizes.remove(&buffer);
    unsafe { spy.device.destroy_buffer(buffer, None) };
}

unsafe extern "system" fn allocate(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    let spy = Spy::of(device);
    if spy.is_lost.swap(false, SeqCst) {
        return vk::Result::ERROR_DEVICE_LOST;
    }
    let (code, size) = unsafe {
        ((spy.device.fp_v1_0().allocate_memory)(device, info, callbacks, out), (*info).allocation_size)
    };
    assert_eq!(code, vk::Result::SUCCESS);
    let notes = &mut *spy.notes();
    notes.live.insert(unsafe { *out }, Allocation { size, mapping: None });
    notes.peak_count = notes.peak_count.max(notes.live.len());
    notes.peak_bytes = notes.peak_bytes.max(notes.live_bytes());
    notes.largest = notes.largest.max(size);
    let used = notes.live_bytes() + spy.held_by_application.load(SeqCst) + spy.held_by_others.load(SeqCst);
    let excess = spy.disguise.heap_size.map_or(0, |heap_size| used.saturating_sub(heap_size));
    notes.overcommitted = notes.overcommitted.max(excess);
    code
}

unsafe extern "system" fn free(
    device: vk::Device,
    memory: vk::DeviceMemory,
    _: *const vk::AllocationCallbacks<'_>,
) {
    let spy = Spy::of(device);
    spy.notes().live.remove(&memory);
    unsafe { spy.device.free_memory(memory, None) };
}

unsafe extern "system" fn map(
    device: vk::Device,
    memory: vk::DeviceMemory,
    offset: u64,
    size: u64,
    flags: vk::MemoryMapFlags,
    out: *mut *mut c_void,
) -> vk::Result {
    let spy = Spy::of(device);
    let mut start = unsafe { spy.device.map_memory(memory, offset, size, flags) }.unwrap();
    if spy.disguise.atom.is_some() {
        let mut notes = spy.notes();
        let allocation = notes.live.get_mut(&memory).unwrap();
        let copy = vec![Line([0xcd; 256]); allocation.size.div_ceil(256) as usize];
        start = allocation.mapping.insert((start as usize, copy)).1.as_mut_ptr().cast();
    }
    unsafe { out.write(start) };
    vk::Result::SUCCESS
}

unsafe extern "system" fn flush(
    device: vk::Device,
    count: u32,
    ranges: *const vk::MappedMemoryRange<'_>,
) -> vk::Result {
    let spy = Spy::of(device);
    unsafe {
        spy.cross(count, ranges, true);
        (spy.device.fp_v1_0().flush_mapped_memory_ranges)(device, count, ranges)
    }
}

unsafe extern "system" fn invalidate(
    device: vk::Device,
    count: u32,
    ranges: *const vk::MappedMemoryRange<'_>,
) -> vk::Result {
    let spy = Spy::of(device);
    unsafe {
        spy.cross(count, ranges, false);
        (spy.device.fp_v1_0().invalidate_mapped_memory_ranges)(device, count, ranges)
    }
}

unsafe extern "system" fn create_command_pool(
    device: vk::Device,
    info: *const vk::CommandPoolCreateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    out: *mut vk::CommandPool,
) -> vk::Result {
    let spy = Spy::of(device);
    spy.command_pools.fetch_add(1, SeqCst);
    unsafe { (spy.device.fp_v1_0().create_command_pool)(device, info, callbacks, out) }
}

unsafe extern "system" fn create_query_pool(
    device: vk::Device,
    info: *const vk::QueryPoolCreateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    out: *mut vk::QueryPool,
) -> vk::Result {
    let spy = Spy::of(device);
    spy.query_pools.fetch_add(1, SeqCst);
    unsafe { (spy.device.fp_v1_0().create_query_pool)(device, info, callbacks, out) }
}

unsafe extern "system" fn counter_value(
    device: vk::Device,
    semaphore: vk::Semaphore,
    out: *mut u64,
) -> vk::Result {
    let spy = Spy::of(device);
    if spy.is_silently_lost.load(SeqCst) {
        unsafe { out.write(u64::MAX) };
        return vk::Result::SUCCESS;
    }
    unsafe { (spy.device.fp_v1_2().get_semaphore_counter_value)(device, semaphore, out) }
}

unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    batch: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    let spy = Spy::find(|spy| spy.queue == queue);
    unsafe {
        let (semaphores, values) =
            ((*batch).p_wait_semaphores, timeline_values((*batch).p_next).p_wait_semaphore_values);
        let point = |index| TimelinePoint::new(*semaphores.add(index), *values.add(index));
        spy.notes().last_waits = (0..(*batch).wait_semaphore_count as usize).map(point).collect();
        (spy.device.fp_v1_0().queue_submit)(queue, count, batch, fence)
    }
}

unsafe extern "system" fn bind(
    queue: vk::Queue,
    count: u32,
    batch: *const vk::BindSparseInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    let spy = Spy::find(|spy| spy.queue == queue);
    unsafe {
        let value = *timeline_values((*batch).p_next).p_signal_semaphore_values;
        spy.notes().last_bind = Some(TimelinePoint::new(*(*batch).p_signal_semaphores, value));
        (spy.device.fp_v1_0().queue_bind_sparse)(queue, count, batch, fence)
    }
}

unsafe fn timeline_values<'a>(next: *const c_void) -> &'a vk::TimelineSemaphoreSubmitInfo<'a> {
    let values = unsafe { &*next.cast::<vk::TimelineSemaphoreSubmitInfo>() };
    assert_eq!(values.s_type, vk::StructureType::TIMELINE_SEMAPHORE_SUBMIT_INFO);
    values
}
