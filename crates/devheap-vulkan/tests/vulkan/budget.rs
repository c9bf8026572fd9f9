//! A driver that never refuses memory, and only reports a budget.

use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::{iter, thread};

use devheap::backend::DeviceBackend;
use devheap::host::HostDevice;
use devheap::vulkan::VulkanDevice;
use devheap::{AllocOptions, Error, Heap};

use crate::rig::{Gpu, MIB, Rig, Setup};
use crate::spy::{BudgetReport, Disguise};

/// A card of 256 MiB.
fn card(report: BudgetReport, is_sparse: bool) -> Setup {
    let disguise = Disguise { heap_size: Some(256 * MIB), budget: Some(report), ..Disguise::default() };
    Setup { sparse: is_sparse, exports: true, disguise, ..Setup::default() }
}

/// Another process leaves 65 MiB of the card, of which the backend takes a little for itself.
fn shared_card(report: BudgetReport, is_sparse: bool) -> Rig {
    let rig = Rig::new(card(report, is_sparse), VulkanDevice::builder());
    rig.gpu.spy.held_by_others.store(191 * MIB, SeqCst);
    rig
}

#[test]
fn a_heap_stops_at_the_budget_and_goes_on_when_another_process_leaves() {
    for report in [BudgetReport::Whole, BudgetReport::WithoutUsage] {
        for is_sparse in [false, true] {
            let rig = shared_card(report, is_sparse);
            let stream = rig.heap().stream().unwrap();
            let buffers: Vec<_> = iter::from_fn(|| stream.alloc(8 * MIB).ok()).collect();
            assert_eq!((buffers.len(), rig.gpu.spy.notes().overcommitted), (8, 0));
            assert!(matches!(stream.alloc(8 * MIB), Err(Error::OutOfMemory(_))));
            assert!(rig.available_bytes().unwrap().unwrap() < MIB);

            rig.gpu.spy.held_by_others.store(0, SeqCst);
            stream.alloc(128 * MIB).unwrap();
        }
    }
}

#[test]
fn pinned_and_exportable_memory_keep_to_the_budget_too() {
    let rig = shared_card(BudgetReport::Whole, false);
    let heap = rig.heap();
    assert_eq!(heap.pinned(66 * MIB).unwrap_err(), Error::OutOfHostMemory(66 * MIB));
    let exportable = heap.stream().unwrap().alloc_with(66 * MIB, &AllocOptions::new().exportable(true));
    assert!(matches!(exportable, Err(Error::OutOfMemory(_))));
    assert_eq!(rig.gpu.spy.notes().overcommitted, 0);
}

#[test]
fn threads_do_not_count_on_the_same_room() {
    // The backend's own count of its bytes does not show how little is left.
    let rig = Rig::new(card(BudgetReport::Whole, false), VulkanDevice::builder());
    rig.gpu.spy.held_by_application.store(191 * MIB, SeqCst);
    let start = Barrier::new(8);
    let take_most_of_it = || {
        start.wait();
        unsafe { rig.allocate_segment(40 * MIB) }.is_ok()
    };
    let got =
        thread::scope(|scope| [(); 8].map(|()| scope.spawn(take_most_of_it)).map(|it| it.join().unwrap()));
    assert_eq!(got.iter().filter(|&&is_served| is_served).count(), 1);
}

#[test]
fn a_device_that_others_have_filled_still_opens() {
    let gpu = Gpu::new(card(BudgetReport::Whole, true));
    gpu.spy.held_by_others.store(256 * MIB, SeqCst);
    let backend = gpu.adopt(VulkanDevice::builder(), std::slice::from_ref(&gpu.queue)).unwrap();
    assert_eq!(backend.available_bytes(), Ok(Some(0)));
}

#[test]
fn results_can_be_read_from_a_device_that_is_at_its_budget() {
    let rig = shared_card(BudgetReport::Whole, false);
    let stream = rig.heap().stream().unwrap();
    let mut buffer = stream.alloc(64 * MIB).unwrap();
    stream.fill(&mut buffer.view_mut(..100).unwrap(), 7).unwrap();
    // Another backend's memory goes through staging, which this stream does not have yet.
    let target = Heap::builder(HostDevice::new().unwrap()).build().unwrap().pinned(100).unwrap();
    assert_eq!(stream.download(&buffer.view(..100).unwrap(), target).unwrap().wait().unwrap()[..], [7; 100]);
}

#[test]
fn a_driver_that_leaves_the_budget_empty_is_limited_by_its_heap_alone() {
    let rig = Rig::new(card(BudgetReport::Empty, false), VulkanDevice::builder());
    assert_eq!(rig.available_bytes(), Ok(None));
    rig.heap().stream().unwrap().alloc(250 * MIB).unwrap();
}

#[test]
fn available_bytes_are_the_budget_within_the_capacity() {
    let rig = Rig::segments();
    let _buffer = rig.heap().stream().unwrap().alloc(16 * MIB).unwrap();
    assert_eq!(rig.available_bytes(), Ok(Some(48 * MIB)));

    let disguise = Disguise { heap_size: Some(1 << 50), ..Disguise::default() };
    let boastful = Rig::new(Setup { disguise, ..Setup::default() }, VulkanDevice::builder());
    assert!((1..1 << 48).contains(&boastful.available_bytes().unwrap().unwrap()));
}
