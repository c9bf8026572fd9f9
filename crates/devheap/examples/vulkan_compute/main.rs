//! Runs a compute shader over devheap's buffers, on a device that the application created.
//!
//! `cargo run -p devheap --features vulkan --example vulkan_compute`

mod saxpy;

use std::error::Error;
use std::sync::Arc;

use devheap::vulkan::ash::{self, vk};
use devheap::vulkan::{Adoption, Queue, VulkanDevice, VulkanJobExt};
use devheap::{Buffer, Heap, Stream};

use self::saxpy::Saxpy;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const COUNT: u32 = 1_000_000;

/// Computes `3 * i + 1` for a million `i`, and checks every result.
pub fn main() -> Result<()> {
    let (gpu, backend) = create_device()?;
    let heap = Heap::builder(backend).build()?;
    let (compute, copy) = (heap.stream()?, heap.stream()?);
    let saxpy = Saxpy::new(&gpu.device)?;

    let x = upload(&copy, |i| i as f32)?;
    let mut y = upload(&copy, |_| 1.0)?;
    // This waits for the uploads, on the device.
    compute.submit(&[&x], &mut [&mut y], |job| {
        let (x, y) = (job.vulkan_read(0)?, job.vulkan_write(0)?);
        // SAFETY: the shader reads x and updates y, as declared. It runs once, and outlives the download below.
        unsafe { job.vulkan_record(|_, commands| saxpy.record(commands, 3.0, x, y)) }
    })??;
    // This returns at once, and the bytes are reused only after the shader.
    drop(x);

    let bytes = copy.download(&y, heap.pinned(y.len())?)?.wait()?;
    let results = bytes.as_chunks().0.iter().map(|&word| f32::from_ne_bytes(word));
    if let Some((i, found)) = (0..).zip(results).find(|&(i, found)| found != (3 * i + 1) as f32) {
        return Err(format!("result {i} is {found}").into());
    }
    println!("{COUNT} results are right on {}", heap.backend().info().name);
    Ok(())
}

fn upload(stream: &Stream, value: impl Fn(u32) -> f32) -> Result<Buffer> {
    let mut buffer = stream.alloc_array(COUNT.into(), 4)?;
    let mut pinned = stream.heap().pinned(buffer.len())?;
    (0..).zip(pinned.as_chunks_mut().0).for_each(|(i, word)| *word = value(i).to_ne_bytes());
    stream.upload(&mut buffer, pinned)?;
    Ok(buffer)
}

/// The application's Vulkan objects.
struct Gpu {
    device: ash::Device,
    instance: ash::Instance,
    _entry: ash::Entry,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: devheap holds a reference until its work has ended and its objects are gone.
        unsafe {
            self.device.destroy_device(None);
            self.instance.destroy_instance(None);
        }
    }
}

/// Creates a device as any ash program does, and lends it to devheap.
fn create_device() -> Result<(Arc<Gpu>, Arc<VulkanDevice>)> {
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
    // SAFETY: the infos are valid. The adoption keeps the device alive, and nothing else uses its queue.
    unsafe {
        let entry = ash::Entry::load()?;
        let instance =
            entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
        let physical = *instance.enumerate_physical_devices()?.first().ok_or("there is no Vulkan device")?;
        let (family, _) = (0..)
            .zip(instance.get_physical_device_queue_family_properties(physical))
            .find(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE))
            .ok_or("the device has no compute queue")?;

        let queues =
            [vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0])];
        let mut features = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .buffer_device_address(true);
        let info = vk::DeviceCreateInfo::default().queue_create_infos(&queues).push_next(&mut features);
        let gpu =
            Arc::new(Gpu { device: instance.create_device(physical, &info, None)?, instance, _entry: entry });

        let adoption = Adoption::new(&gpu.instance, physical, &gpu.device, &info)
            .queue(Queue::new(gpu.device.get_device_queue(family, 0), family))
            .keep_alive(gpu.clone());
        let backend = VulkanDevice::builder().adopt(adoption)?;
        Ok((gpu, backend))
    }
}
