//! Working on the caller's device, queues and command buffers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread;

use devheap::backend::BackendError;
use devheap::host::HostDevice;
use devheap::vulkan::ash::vk;
use devheap::vulkan::{
    BufferSlice, Queue, VulkanBufferExt, VulkanDeviceBuilder, VulkanHeapExt, VulkanJobExt, VulkanStreamExt,
};
use devheap::{Error, Heap};

use crate::rig::{Gpu, MIB, Rig, Setup, assert_filled, read, segments, sparse, sparse_or_not};

fn refusal(setup: Setup, builder: VulkanDeviceBuilder, queues: impl FnOnce(&Queue) -> Vec<Queue>) -> String {
    let gpu = Gpu::new(setup);
    let error = gpu.adopt(builder, &queues(&gpu.queue)).unwrap_err();
    assert!(matches!(error, BackendError::Unavailable(_)) && Arc::strong_count(&gpu) == 1, "{error}");
    error.to_string()
}

/// Records a fill in a pool of the caller's, and passes it to `submit`, which must wait for it.
fn with_own_fill(rig: &Rig, to: BufferSlice, byte: u8, submit: impl FnOnce(vk::CommandBuffer)) {
    let device = &rig.gpu.device;
    unsafe {
        let pool = device.create_command_pool(&vk::CommandPoolCreateInfo::default(), None).unwrap();
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
        let commands = device.allocate_command_buffers(&info).unwrap()[0];
        device.begin_command_buffer(commands, &vk::CommandBufferBeginInfo::default()).unwrap();
        device.cmd_fill_buffer(commands, to.buffer, to.offset, to.size, u32::from_ne_bytes([byte; 4]));
        device.end_command_buffer(commands).unwrap();
        submit(commands);
        device.destroy_command_pool(pool, None);
    }
}

#[test]
fn an_unsuitable_device_is_refused_with_the_reason() {
    let (usual, own) = (Setup::default(), |queue: &Queue| vec![queue.clone()]);
    let relocked = |queue: &Queue, family| Queue::new(*queue.lock(), family);
    for (text, reason) in [
        (refusal(Setup { timelines: false, ..usual }, sparse(), own), "timelineSemaphore"),
        (refusal(usual, sparse(), |_| Vec::new()), "without a compute queue"),
        (refusal(usual, sparse(), |queue| vec![relocked(queue, 9)]), "not one of its queues of family 9"),
        (refusal(usual, sparse(), |queue| vec![queue.clone(), relocked(queue, 0)]), "two locks"),
        (refusal(usual, sparse().max_allocations(0), own), "0 allocations"),
        (refusal(usual, sparse().max_allocation_size(0), own), "above 0 bytes"),
    ] {
        assert!(text.contains(reason), "{text}");
    }
}

#[test]
fn a_device_without_addresses_still_serves_buffers() {
    for is_sparse in sparse_or_not() {
        let rig = Rig::new(Setup { addresses: false, sparse: is_sparse, ..Setup::default() }, sparse());
        let stream = rig.heap().stream().unwrap();
        let mut buffers = [100, 100, 3 * MIB, 3 * MIB].map(|len| stream.alloc(len).unwrap());
        (1..).zip(&mut buffers).for_each(|(byte, buffer)| stream.fill(buffer, byte).unwrap());
        (1..).zip(&buffers).for_each(|(byte, buffer)| assert_filled(&stream, buffer, byte));
        assert_eq!(buffers[1].vulkan_slice().unwrap().address, None);
    }
}

#[test]
fn a_views_slice_is_its_part_of_the_buffer() {
    let rig = Rig::new(Setup::default(), sparse());
    let stream = rig.heap().stream().unwrap();
    let [_before, buffer, empty] = [100, 1000, 0].map(|len| stream.alloc(len).unwrap());
    let whole = buffer.vulkan_slice().unwrap();
    let base = unsafe {
        rig.gpu.device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(whole.buffer))
    };
    assert_eq!((whole.size, whole.address), (1000, Some(base + whole.offset)));
    assert_eq!(empty.vulkan_slice(), Ok(BufferSlice::default()));

    let check = stream.submit(&[&buffer.view(16..48).unwrap(), &empty], &mut [], |job| {
        let part = job.vulkan_read(0).unwrap();
        assert_eq!((part.buffer, part.offset, part.size), (whole.buffer, whole.offset + 16, 32));
        assert_eq!(part.address, Some(base + part.offset));
        assert_eq!(job.vulkan_read(1), Ok(BufferSlice::default()));
        assert!(job.vulkan_write(0).unwrap_err().to_string().contains("no write 0"));
    });
    check.unwrap();
}

#[test]
fn the_callers_command_buffer_runs_in_the_streams_order() {
    let rig = Rig::segments();
    let stream = rig.heap().stream().unwrap();
    let mut buffer = stream.alloc(4096).unwrap();
    with_own_fill(&rig, buffer.vulkan_slice().unwrap(), 2, |commands| {
        let gate = rig.hold(&stream);
        stream.fill(&mut buffer, 1).unwrap();
        stream
            .submit(&[], &mut [&mut buffer], |job| unsafe { job.vulkan_submit(&[commands], &[]) })
            .unwrap()
            .unwrap();
        stream.fill(&mut buffer.view_mut(..96).unwrap(), 3).unwrap();
        drop(gate);
    });
    assert_eq!(read(&stream, &buffer, 4096), [&[3; 96][..], &[2; 4000]].concat());
}

#[test]
fn the_callers_own_submission_joins_a_stream_through_semaphores() {
    let rig = Rig::segments();
    let stream = rig.heap().stream().unwrap();
    let mut buffer = stream.alloc(4096).unwrap();
    with_own_fill(&rig, buffer.vulkan_slice().unwrap(), 2, |commands| {
        let (done, _gate) = (rig.gate(), rig.hold(&stream));
        stream.fill(&mut buffer, 1).unwrap();
        let submit = stream.submit(&[], &mut [&mut buffer], |_| unsafe {
            let (after, done) = (stream.vulkan_point().unwrap(), done.point);
            let (waits, signals, commands) = ([after.semaphore], [done.semaphore], [commands]);
            let (from, to) = ([after.value], [done.value]);
            let mut values = vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(&from)
                .signal_semaphore_values(&to);
            let batch = vk::SubmitInfo::default()
                .wait_semaphores(&waits)
                .wait_dst_stage_mask(&[vk::PipelineStageFlags::TRANSFER])
                .command_buffers(&commands)
                .signal_semaphores(&signals)
                .push_next(&mut values);
            rig.gpu
                .device
                .queue_submit(*stream.vulkan_queue().unwrap().lock(), &[batch], vk::Fence::null())
                .unwrap();
            stream.vulkan_wait_for(done).unwrap();
        });
        submit.unwrap();
        stream.fill(&mut buffer.view_mut(..96).unwrap(), 3).unwrap();
    });
    assert_eq!(read(&stream, &buffer, 4096), [&[3; 96][..], &[2; 4000]].concat());
}

#[test]
fn a_panic_while_recording_submits_nothing() {
    let rig = Rig::segments();
    let stream = rig.heap().stream().unwrap();
    let mut buffer = stream.alloc(64).unwrap();
    stream.fill(&mut buffer, 1).unwrap();
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        stream.submit(&[], &mut [&mut buffer], |job| unsafe {
            let to = job.vulkan_write(0).unwrap();
            job.vulkan_record::<()>(|device, commands| {
                device.cmd_fill_buffer(commands, to.buffer, to.offset, to.size, 0);
                std::panic::resume_unwind(Box::new(()))
            })
        })
    }));
    assert!(unwound.is_err());
    assert_filled(&stream, &buffer, 1);
}

/// The layer reports two threads that use a queue at once.
#[test]
fn the_caller_goes_on_using_the_queue_under_the_shared_lock() {
    let gpu = Gpu::new(Setup::default());
    let lock = Arc::new(Mutex::new(*gpu.queue.lock()));
    let backend = gpu.adopt(segments(), &[Queue::with_lock(lock.clone(), 0)]).unwrap();
    let stream = Heap::builder(backend).build().unwrap().stream().unwrap();
    let mut buffer = stream.alloc(64).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..300).for_each(|_| unsafe { gpu.device.queue_wait_idle(*lock.lock().unwrap()) }.unwrap())
        });
        (0..=255).for_each(|byte| stream.fill(&mut buffer, byte).unwrap());
    });
    assert_filled(&stream, &buffer, 255);
    drop((stream, buffer));
    assert_eq!(Arc::strong_count(&gpu), 1);
}

#[test]
fn a_heap_of_another_backend_has_no_vulkan_handles() {
    let heap = Heap::builder(HostDevice::new().unwrap()).build().unwrap();
    let stream = heap.stream().unwrap();
    let buffer = stream.alloc(64).unwrap();
    let in_job = stream.submit(&[&buffer], &mut [], |job| job.vulkan_read(0).err()).unwrap();
    for error in
        [heap.vulkan_device().err(), stream.vulkan_point().err(), buffer.vulkan_slice().err(), in_job]
    {
        assert!(matches!(error, Some(Error::Device(BackendError::Unsupported(_)))), "{error:?}");
    }
}
