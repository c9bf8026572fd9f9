//! Virtual memory by sparse binding.

use devheap::backend::{BackendError, DeviceBackend};
use devheap::vulkan::{VulkanDevice, VulkanHeapExt};
use devheap::{Error, Heap, StreamOptions};

use crate::rig::{Gpu, MIB, Rig, Setup, assert_filled, segments, sparse};
use crate::spy::Disguise;

#[test]
fn pages_are_mapped_and_released_while_the_only_queue_is_blocked() {
    let rig = Rig::sparse();
    let heap = rig.heap();
    let (blocked, other) = (heap.stream().unwrap(), heap.stream().unwrap());
    let held = || rig.gpu.spy.notes().live_bytes();
    let at_first = held();
    drop(other.alloc(8 * MIB).unwrap());
    other.synchronize().unwrap();

    let gate = rig.hold(&blocked);
    assert_eq!(heap.trim().unwrap(), 8 * MIB);
    assert_eq!(held(), at_first + 8 * MIB, "the pages stay until their unbinding has run");
    let mut buffer = other.alloc(2 * MIB).unwrap();
    other.fill(&mut buffer, 3).unwrap();
    drop(gate);
    assert_filled(&other, &buffer, 3);
    assert_eq!(held(), at_first + 2 * MIB + rig.usage().pinned_bytes);
}

#[test]
fn pages_are_released_while_the_queue_kept_for_binds_is_blocked() {
    let gpu = Gpu::new(Setup::default());
    let backend = gpu.adopt(sparse(), &[gpu.queue.clone(), gpu.queue.clone()]).unwrap();
    let heap = Heap::builder(backend).build().unwrap();
    let (blocked, other) = (heap.stream().unwrap(), heap.stream().unwrap());
    let at_first = gpu.spy.notes().live_bytes();
    drop(other.alloc(8 * MIB).unwrap());
    other.synchronize().unwrap();

    let gate = gpu.hold(&blocked);
    assert_eq!(heap.trim().unwrap(), 8 * MIB);
    assert_eq!(gpu.spy.notes().live_bytes(), at_first + 8 * MIB);
    drop(gate);
    blocked.synchronize().unwrap();
    assert_eq!(gpu.spy.notes().live_bytes(), at_first);
}

/// Lavapipe runs its queue in order, and the layer does not follow sparse buffers, so neither would notice.
#[test]
fn work_waits_for_a_bind_that_has_not_been_made_yet() {
    let rig = Rig::sparse();
    let stream = rig.heap().stream().unwrap();
    let _gate = rig.hold(&stream);
    stream.fill(&mut stream.alloc(MIB).unwrap(), 1).unwrap();
    let notes = rig.gpu.spy.notes();
    assert!(notes.last_waits.contains(&notes.last_bind.unwrap()));
}

/// Lavapipe has one queue, so it is lent three times.
#[test]
fn a_stream_can_be_put_on_any_queue_but_the_one_kept_for_binds() {
    let gpu = Gpu::new(Setup::default());
    let heap =
        Heap::builder(gpu.adopt(sparse(), &[(); 3].map(|()| gpu.queue.clone())).unwrap()).build().unwrap();
    let streams = [0, 1].map(|queue| heap.vulkan_stream_on(queue, StreamOptions::new()).unwrap());
    for queue in [2, 3] {
        assert!(
            heap.vulkan_stream_on(queue, StreamOptions::new()).unwrap_err().to_string().contains("[0, 1]")
        );
    }
    let mut buffer = streams[0].alloc(3 * MIB).unwrap();
    streams[0].fill(&mut buffer, 4).unwrap();
    assert_filled(&streams[1], &buffer, 4);
    drop(buffer);
    heap.synchronize().unwrap();
    assert_eq!(heap.trim(), Ok(4 * MIB));
    assert!(gpu.spy.notes().live_bytes() < MIB);
}

#[test]
fn only_pages_can_hold_a_buffer_above_the_largest_allocation() {
    for (builder, fits) in [(segments(), false), (sparse(), true)] {
        let rig = Rig::new(Setup::default(), builder.max_allocation_size(4 * MIB));
        let heap = rig.heap();
        assert_eq!(heap.stream().unwrap().alloc(5 * MIB).is_ok(), fits);
        assert_eq!(heap.pinned(5 * MIB).unwrap_err(), Error::OutOfHostMemory(5 * MIB));
        assert!(rig.gpu.spy.notes().largest <= 4 * MIB);
    }
}

#[test]
fn sparse_addresses_that_cannot_cover_the_capacity_give_segments() {
    let disguise = Disguise { heap_size: Some(1024 * MIB), ..Disguise::default() };
    assert!(
        Rig::new(Setup { disguise, ..Setup::default() }, VulkanDevice::builder()).virtual_memory().is_none()
    );

    let rig = Rig::sparse();
    let paging = rig.virtual_memory().unwrap();
    unsafe {
        let all = paging.reserve_range(paging.max_range_size()).unwrap();
        assert_eq!(paging.reserve_range(2 * MIB), Err(BackendError::OutOfMemory));
        paging.release_range(all).unwrap();
        paging.reserve_range(2 * MIB).unwrap();
    }
}
