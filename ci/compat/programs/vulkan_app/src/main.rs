//! An application that already has an ash instance, device and queue, and takes its memory from devheap.

use anyhow::{Context, Result, bail, ensure};
use ash::vk;
use devheap::vulkan::{Adoption, Queue, VulkanDevice, VulkanJobExt};
use devheap::{Buffer, Cause, Error, Heap, Stream};

const BUDGET: u64 = 16 << 20;
const BYTES: u64 = 1 << 16;

fn main() -> Result<()> {
    // SAFETY: the system's loader is a Vulkan loader.
    let entry = unsafe { ash::Entry::load() }?;
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
    let instance_info = vk::InstanceCreateInfo::default().application_info(&application);
    // SAFETY: the create info is valid.
    let instance = unsafe { entry.create_instance(&instance_info, None) }?;
    let (physical_device, family) = find_compute_queue(&instance)?;

    let queue_infos =
        [vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0])];
    let mut features = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
    let device_info =
        vk::DeviceCreateInfo::default().queue_create_infos(&queue_infos).push_next(&mut features);
    // SAFETY: the physical device is the instance's, and has this queue family.
    let device = unsafe { instance.create_device(physical_device, &device_info, None) }?;
    // SAFETY: the device was created with this queue.
    let raw_queue = unsafe { device.get_device_queue(family, 0) };

    let queue = Queue::new(raw_queue, family);
    let adoption = Adoption::new(&instance, physical_device, &device, &device_info).queue(queue.clone());
    // SAFETY: the device outlives the heap, and the queue is used only under its lock.
    let heap = Heap::builder(unsafe { VulkanDevice::adopt(adoption) }?).budget(BUDGET).build()?;
    let (compute, copy) = (heap.stream()?, heap.stream()?);

    step(&heap, &compute, &copy)?;
    {
        let _guard = queue.lock();
        // SAFETY: the queue is locked.
        unsafe { device.queue_wait_idle(raw_queue) }?;
    }
    run_out_of_memory(&compute)?;
    step(&heap, &compute, &copy)?;

    drop((compute, copy));
    ensure!(heap.stats().live_bytes == 0, "a buffer outlived its step");
    drop(heap);

    // SAFETY: the heap has gone, and with it all that devheap made on the device.
    unsafe {
        device.device_wait_idle()?;
        device.destroy_device(None);
        instance.destroy_instance(None);
    }
    Ok(())
}

fn find_compute_queue(instance: &ash::Instance) -> Result<(vk::PhysicalDevice, u32)> {
    // SAFETY: the instance is alive.
    let physical_device = *unsafe { instance.enumerate_physical_devices() }?.first().context("no device")?;
    // SAFETY: the physical device is the instance's.
    let families = unsafe { instance.get_physical_device_queue_family_properties(physical_device) };
    let family = families.iter().position(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE));
    Ok((physical_device, family.context("no compute queue")?.try_into()?))
}

/// Uploads on one stream, records commands on the other, and downloads on the first.
fn step(heap: &Heap, compute: &Stream, copy: &Stream) -> Result<()> {
    let mut bytes: Vec<u8> = (0..=250).cycle().take(BYTES as usize).collect();
    let mut staging = heap.pinned(BYTES)?;
    staging.copy_from_slice(&bytes);
    let mut input = copy.alloc(BYTES)?;
    copy.upload(&mut input, staging)?;

    let mut output = compute.alloc(BYTES)?;
    swap_halves(compute, &input, &mut output)?;
    drop(input);

    let swapped = copy.download(&output, heap.pinned(BYTES)?)?.wait()?;
    bytes.rotate_left(BYTES as usize / 2);
    ensure!(swapped[..] == bytes[..], "the halves were not swapped");
    Ok(())
}

fn swap_halves(stream: &Stream, input: &Buffer, output: &mut Buffer) -> Result<()> {
    stream.submit(&[input], &mut [output], |job| {
        let (input, output) = (job.vulkan_read(0)?, job.vulkan_write(0)?);
        let half = input.size / 2;
        let regions = [(0, half), (half, 0)].map(|(from, to)| {
            vk::BufferCopy::default()
                .src_offset(input.offset + from)
                .dst_offset(output.offset + to)
                .size(half)
        });
        // SAFETY: the copy stays inside the job's two buffers.
        unsafe {
            job.vulkan_record(|device, commands| {
                device.cmd_copy_buffer(commands, input.buffer, output.buffer, &regions)
            })
        }
    })??;
    Ok(())
}

fn run_out_of_memory(stream: &Stream) -> Result<()> {
    let cache = stream.alloc(BUDGET / 4 * 3)?;
    match stream.alloc(BUDGET / 2) {
        Err(Error::OutOfMemory(report)) => ensure!(report.cause == Cause::Full, "{report}"),
        other => bail!("expected to run out of memory, not {other:?}"),
    }
    drop(cache);
    stream.alloc(BUDGET / 2)?;
    Ok(())
}
