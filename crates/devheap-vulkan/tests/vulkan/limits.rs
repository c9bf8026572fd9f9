//! The limits that Vulkan leaves to the application, as seen from the driver's side.

use devheap::backend::DeviceBackend;
use devheap::vulkan::VulkanDevice;
use devheap::{Error, Heap};

use crate::rig::{MIB, Rig, Setup, assert_filled, read, sparse, sparse_or_not};
use crate::spy::Disguise;

fn small_card(max_allocations: u32, is_sparse: bool) -> Rig {
    let disguise = Disguise {
        heap_size: Some(256 * MIB),
        max_allocations: Some(max_allocations),
        atom: Some(256),
        ..Disguise::default()
    };
    let rig = Rig::new(Setup { sparse: is_sparse, disguise, ..Setup::default() }, VulkanDevice::builder());
    assert_eq!(rig.virtual_memory().is_some(), is_sparse);
    rig
}

#[test]
fn many_small_buffers_keep_to_the_count_the_heap_and_the_atoms() {
    for is_sparse in sparse_or_not() {
        let rig = small_card(4096, is_sparse);
        let heap = rig.heap();
        let stream = heap.stream().unwrap();
        let mut buffers: Vec<_> = (0..10_000).map(|_| stream.alloc(100).unwrap()).collect();
        assert!(matches!(stream.alloc(512 * MIB), Err(Error::OutOfMemory(_))));
        assert_eq!(heap.pinned(512 * MIB).unwrap_err(), Error::OutOfHostMemory(512 * MIB));

        buffers[4999..=5001].iter_mut().for_each(|buffer| stream.fill(buffer, 1).unwrap());
        let mut pinned = heap.pinned(100).unwrap();
        pinned.fill(2);
        rig.gpu.spy.notes().flushed.clear();
        stream.upload(&mut buffers[5000], pinned).unwrap().wait().unwrap();
        assert_eq!(rig.gpu.spy.notes().flushed, std::slice::from_ref(&(0..256)));
        for (buffer, byte) in buffers[4999..].iter().zip([1, 2, 1]) {
            assert_eq!(read(&stream, buffer, 100), [byte; 100]);
        }
        let notes = rig.gpu.spy.notes();
        // The largest is the stream's staging, which takes copies that end inside an atom of a shared region.
        assert!(
            notes.peak_count <= 5 && notes.largest <= 8 * MIB && notes.peak_bytes <= 15 * MIB,
            "{} of up to {}",
            notes.peak_count,
            notes.largest
        );
    }
}

#[test]
fn few_allocations_still_fill_the_device_while_pinned_memory_has_used_up_its_own() {
    for is_sparse in sparse_or_not() {
        let rig = small_card(32, is_sparse);
        let heap = Heap::builder(rig.backend.clone()).budget(240 * MIB).build().unwrap();
        let stream = heap.stream().unwrap();
        let mut pinned: Vec<_> = std::iter::from_fn(|| heap.pinned(2 * MIB).ok()).take(100).collect();
        assert_eq!(heap.pinned(100).unwrap_err(), Error::OutOfHostMemory(100));

        let mut buffers: Vec<_> = std::iter::from_fn(|| stream.alloc(2 * MIB).ok()).take(200).collect();
        assert!((108..=120).contains(&buffers.len()), "{} buffers", buffers.len());
        pinned.pop();
        stream.fill(&mut buffers[0], 5).unwrap();
        assert_filled(&stream, &buffers[0], 5);
        let notes = rig.gpu.spy.notes();
        assert!(notes.peak_count <= 32 && notes.peak_bytes <= 256 * MIB);
    }
}

#[test]
fn pinned_memory_counts_against_a_heap_that_it_shares_with_the_device() {
    let rig = small_card(4096, false);
    let heap = rig.heap();
    let stream = heap.stream().unwrap();
    let buffer = stream.alloc(250 * MIB).unwrap();
    assert_eq!(heap.pinned(8 * MIB).unwrap_err(), Error::OutOfHostMemory(8 * MIB));
    drop(buffer);
    heap.synchronize().unwrap();
    heap.trim().unwrap();
    assert_eq!(heap.pinned(8 * MIB).unwrap().len() as u64, 8 * MIB);
}

#[test]
fn a_tiny_capacity_is_a_device_that_runs_out_of_memory() {
    for (capacity, fits) in [(0, false), (1024, true)] {
        let rig = Rig::new(Setup::default(), sparse().capacity(capacity));
        let stream = rig.heap().stream().unwrap();
        assert_eq!(stream.alloc(1024).is_ok(), fits);
        assert!(matches!(stream.alloc(1025), Err(Error::OutOfMemory(_))));
    }
}
