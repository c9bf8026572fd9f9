//! Reuse while work is still queued.

use std::sync::atomic::Ordering::SeqCst;

use devheap::Heap;
use devheap::backend::{DeviceBackend, Priority};
use devheap::vulkan::ash::vk;
use devheap::vulkan::{VulkanBufferExt, VulkanJobExt};

use crate::rig::{MIB, Rig, assert_filled};

/// The canary: without it, a layer that checks nothing would pass every other test.
#[test]
fn validation_reports_two_submissions_that_nothing_orders() {
    let rig = Rig::segments();
    let stream = rig.heap().stream().unwrap();
    let buffer = stream.alloc(4096).unwrap();
    let (device, to) = (&rig.gpu.device, buffer.vulkan_slice().unwrap());
    unsafe {
        let pool = device.create_command_pool(&vk::CommandPoolCreateInfo::default(), None).unwrap();
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(2);
        let queue = rig.gpu.queue.lock();
        for commands in device.allocate_command_buffers(&info).unwrap() {
            device.begin_command_buffer(commands, &vk::CommandBufferBeginInfo::default()).unwrap();
            device.cmd_fill_buffer(commands, to.buffer, to.offset, to.size, 1);
            device.end_command_buffer(commands).unwrap();
            let batch = vk::SubmitInfo::default().command_buffers(std::slice::from_ref(&commands));
            device.queue_submit(*queue, &[batch], vk::Fence::null()).unwrap();
        }
        device.queue_wait_idle(*queue).unwrap();
        device.destroy_command_pool(pool, None);
    }
    let messages = rig.gpu.take_messages();
    assert!(
        matches!(&messages[..], [only] if only.starts_with("SYNC-HAZARD-WRITE-AFTER-WRITE")),
        "{messages:?}"
    );
}

#[test]
fn a_block_is_reused_on_its_stream_behind_the_work_that_used_it() {
    for rig in Rig::of_each_kind() {
        let stream = rig.heap().stream().unwrap();
        let gate = rig.hold(&stream);
        let (mut first, mut kept) = (stream.alloc(4096).unwrap(), stream.alloc(4096).unwrap());
        stream.fill(&mut first, 1).unwrap();
        stream.copy(&mut kept, &first).unwrap();
        let place = first.vulkan_slice().unwrap();
        drop(first);

        let mut second = stream.alloc(4096).unwrap();
        assert_eq!(second.vulkan_slice().unwrap(), place);
        let overwrite = stream.submit(&[], &mut [&mut second], |job| unsafe {
            job.vulkan_record(|device, commands| {
                device.cmd_fill_buffer(commands, place.buffer, place.offset, place.size, 0x0202_0202)
            })
        });
        overwrite.unwrap().unwrap();
        drop(gate);
        assert_filled(&stream, &kept, 1);
        assert_filled(&stream, &second, 2);
    }
}

#[test]
fn a_block_passes_to_another_stream_of_the_same_queue_behind_a_wait() {
    let rig = Rig::segments();
    let heap = Heap::builder(rig.backend.clone()).budget(4 * MIB).build().unwrap();
    let (one, other) = (heap.stream().unwrap(), heap.stream().unwrap());
    let gate = rig.hold(&one);
    let mut first = one.alloc(4 * MIB).unwrap();
    one.fill(&mut first, 1).unwrap();
    let ticket = one.download(&first, heap.pinned(4 * MIB).unwrap()).unwrap();
    one.fill(&mut first, 9).unwrap();
    drop(first);

    let mut second = other.alloc(4 * MIB).unwrap();
    other.fill(&mut second, 2).unwrap();
    assert!(!ticket.is_done().unwrap());
    drop(gate);
    assert!(ticket.wait().unwrap().iter().all(|&byte| byte == 1));
    assert_filled(&other, &second, 2);
}

#[test]
fn a_marker_passes_only_when_its_stream_is_let_go() {
    let rig = Rig::segments();
    let stream = rig.heap().stream().unwrap();
    let gate = rig.hold(&stream);
    unsafe {
        let marker = rig.record_marker(stream.handle()).unwrap();
        let waiter = rig.create_stream(Priority::Normal).unwrap();
        rig.wait_on_stream(waiter, marker).unwrap();
        assert_eq!(rig.has_passed(marker), Ok(false));
        assert_eq!(rig.wait_on_host(marker, Some(std::time::Duration::from_millis(1))), Ok(false));
        assert_eq!(rig.is_idle(waiter), Ok(false));
        drop(gate);
        assert_eq!((rig.has_passed(marker), rig.is_idle(waiter)), (Ok(true), Ok(true)));
    }
}

#[test]
fn command_buffers_and_streams_are_recycled() {
    let rig = Rig::segments();
    let heap = rig.heap();
    for byte in 0..50 {
        let stream = heap.stream().unwrap();
        stream.fill(&mut stream.alloc(64).unwrap(), byte).unwrap();
        stream.synchronize().unwrap();
    }
    assert_eq!(rig.gpu.spy.command_pools.load(SeqCst), 1);
}

#[test]
fn random_work_on_three_streams_keeps_every_byte() {
    for rig in Rig::of_each_kind() {
        let heap = Heap::builder(rig.backend.clone()).budget(24 * MIB).build().unwrap();
        let streams = [(); 3].map(|()| heap.stream().unwrap());
        let (mut random, mut live) = (fastrand::Rng::with_seed(7), Vec::new());
        for byte in 0..200 {
            let [writer, copier, reader] = [(); 3].map(|()| &streams[random.usize(..3)]);
            let len = random.u64(1..=2 * MIB) >> random.u32(..8) | 1;
            let (mut scratch, mut copy) = (writer.alloc(len).unwrap(), copier.alloc(len).unwrap());
            writer.fill(&mut scratch, byte).unwrap();
            copier.copy(&mut copy, &scratch).unwrap();
            live.push((copy, byte));
            if live.len() > 4 {
                let (buffer, byte) = live.swap_remove(random.usize(..live.len()));
                assert_filled(reader, &buffer, byte);
            }
            if byte % 16 == 0 {
                heap.trim().unwrap();
            }
        }
        heap.check().unwrap();
    }
}
