//! The pool of pinned host memory.

use std::sync::Barrier;
use std::time::Duration;

use devheap::backend::{BackendError, DeviceBackend};
use devheap::host::HostDevice;
use devheap::sim::Call;
use devheap::{Error, Heap, Pinned, Stream};

use crate::rig::*;

const PAGE: u64 = 2 * MIB;

fn pinned_bytes(rig: &Rig) -> u64 {
    rig.device.usage().pinned_bytes
}

/// Drops the memory while the stream's upload of it is queued.
fn drop_during_a_copy(stream: &Stream, pinned: Pinned) {
    let mut buffer = stream.alloc(pinned.len() as u64).unwrap();
    drop(stream.upload(&mut buffer, pinned).unwrap());
}

#[test]
fn large_requests_cost_at_most_a_page_extra_and_nothing_after_trim() {
    let rig = Rig::new(device());
    let held = [129 * MIB + MIB / 2, 41 * GIB / 10].map(|len| {
        let (before, pinned) = (pinned_bytes(&rig), rig.pinned(len).unwrap());
        assert!((len..=len + PAGE).contains(&(pinned_bytes(&rig) - before)));
        assert_eq!(pinned.len() as u64, len);
        pinned
    });
    drop(held);
    rig.trim().unwrap();
    assert_eq!(pinned_bytes(&rig), 0);
}

#[test]
fn small_requests_share_a_region_but_no_atom() {
    let rig = Rig::new(device());
    let held: Vec<_> = (1..=1000).map(|len| rig.pinned(len).unwrap()).collect();
    assert_eq!((rig.device.calls_of(Call::AllocatePinned), pinned_bytes(&rig)), (1, PAGE));
    let mut bytes: Vec<_> = held.iter().map(|pinned| (pinned.as_ptr().addr(), pinned.len())).collect();
    bytes.sort();
    assert!(bytes.iter().all(|(start, _)| start % 256 == 0));
    assert!(bytes.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
}

#[test]
fn warm_reuse_and_drops_make_no_driver_call() {
    let rig = Rig::new(device());
    let step = || [100, 3 * MIB, 64 * KIB, 9 * MIB + 1].map(|len| rig.pinned(len).unwrap());
    let (first, calls) = (step(), rig.device.calls());
    drop(first);
    (0..10).for_each(|_| drop(step()));
    assert_eq!(rig.device.calls(), calls);

    let [stream] = rig.streams();
    let (_stall, mut buffer) = (rig.device.stall(stream.handle()), stream.alloc(100).unwrap());
    let (ticket, calls) = (stream.upload(&mut buffer, rig.pinned(100).unwrap()), rig.device.calls());
    drop(ticket);
    assert_eq!(rig.device.calls(), calls);
}

#[test]
fn a_small_block_does_not_keep_a_large_region_pinned() {
    let rig = Rig::new(device());
    drop(rig.pinned(256 * MIB));
    let mut small = rig.pinned(4).unwrap();
    small.copy_from_slice(b"kept");
    rig.trim().unwrap();
    assert_eq!((pinned_bytes(&rig), &*small), (PAGE, &b"kept"[..]));
}

#[test]
fn rising_requests_do_not_leave_a_region_behind_each() {
    let rig = Rig::new(device());
    for len in (2..100).map(|mib| mib * MIB) {
        drop(rig.pinned(len).unwrap());
        assert!(pinned_bytes(&rig) <= 2 * (len + PAGE));
    }
}

#[test]
fn memory_that_another_device_is_copying_returns_only_once_the_copy_has_ended() {
    let (owner, other) = (Rig::new(device()), Rig::new(device()));
    let [stream] = other.streams();
    let (stall, pinned) = (other.device.stall(stream.handle()), owner.pinned(4 * MIB).unwrap());
    let start = pinned.as_ptr();
    drop_during_a_copy(&stream, pinned);
    owner.trim().unwrap();
    let second = owner.pinned(4 * MIB).unwrap();
    assert!(second.as_ptr() != start && pinned_bytes(&owner) == 8 * MIB);
    stall.resume();
    other.device.drain();
    assert_eq!(owner.pinned(4 * MIB).unwrap().as_ptr(), start);
}

#[test]
fn a_stalled_copy_does_not_hide_those_that_have_ended() {
    let rig = Rig::new(device().contents(false));
    let [stalled, running] = rig.streams();
    let _stall = rig.device.stall(stalled.handle());
    (0..100).for_each(|_| drop_during_a_copy(&stalled, rig.pinned(8).unwrap()));
    for _ in 0..1000 {
        drop_during_a_copy(&running, rig.pinned(PAGE).unwrap());
        running.synchronize().unwrap();
    }
    assert!(pinned_bytes(&rig) <= 120 * PAGE);
    assert!(rig.device.calls_of(Call::HasPassed) < 10_000);
}

#[test]
fn a_refusal_by_the_driver_releases_idle_regions_then_waits_for_copies() {
    let rig = Rig::new(device());
    let refuse = |count| {
        (0..count).for_each(|_| rig.device.fail_next(Call::AllocatePinned, BackendError::OutOfMemory))
    };
    drop(rig.pinned(3 * MIB));
    refuse(1);
    let pinned = rig.pinned(4 * MIB).unwrap();
    assert_eq!(pinned_bytes(&rig), 4 * MIB);

    refuse(2);
    assert_eq!(rig.pinned(4 * MIB).unwrap_err(), Error::OutOfHostMemory(4 * MIB));

    let ([stream], start) = (rig.streams(), pinned.as_ptr());
    drop_during_a_copy(&stream, pinned);
    refuse(2);
    assert_eq!(rig.pinned(4 * MIB).unwrap().as_ptr(), start);
    assert_eq!((rig.device.calls_of(Call::WaitOnHost), rig.device.clear_faults()), (1, 0));
}

#[test]
fn a_lost_device_costs_the_pool_only_what_it_was_copying() {
    let (owner, lost) = (HostDevice::new().unwrap(), device().build());
    let heap = Heap::builder(owner.clone()).build().unwrap();
    let stream = Heap::builder(lost.clone()).build().unwrap().stream().unwrap();
    drop_during_a_copy(&stream, heap.pinned(4 * MIB).unwrap());
    lost.lose_device();
    drop(heap.pinned(4 * MIB).unwrap());
    assert_eq!(owner.usage().pinned_bytes, 8 * MIB);
    heap.trim().unwrap();
    assert_eq!(owner.usage().pinned_bytes, 4 * MIB);
}

#[test]
fn threads_that_drop_tickets_and_trim_never_disturb_a_copy() {
    let owner = HostDevice::new().unwrap();
    let (heap, start) = (Heap::builder(owner.clone()).build().unwrap(), Barrier::new(4));
    let work = |seed| {
        let (mut random, stream) = (fastrand::Rng::with_seed(seed), heap.stream().unwrap());
        start.wait();
        for _ in 0..30 {
            let uploads = [4 * KIB, 64 * KIB, 64 * KIB, 2 * MIB].map(|most| {
                let (len, byte) = (random.u64(1..most), random.u8(..));
                let (mut pinned, mut buffer) = (heap.pinned(len).unwrap(), stream.alloc(len).unwrap());
                pinned.fill(byte);
                drop(stream.upload(&mut buffer, pinned).unwrap());
                (buffer, byte)
            });
            if random.bool() {
                heap.trim().unwrap();
            }
            assert!(uploads.iter().all(|(buffer, byte)| holds(&stream, buffer, *byte)));
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
    heap.trim().unwrap();
    assert_eq!(owner.usage().pinned_bytes, 0);
}

#[test]
fn the_limit_is_held_and_can_be_filled_exactly() {
    let rig = Rig::with(device(), |heap| heap.pinned_limit(8 * MIB));
    drop([100, 3 * MIB].map(|len| rig.pinned(len).unwrap()));
    let calls = rig.device.calls();
    assert_eq!(rig.pinned(8 * MIB + 1).unwrap_err(), Error::OutOfHostMemory(8 * MIB + 1));
    assert_eq!(rig.device.calls(), calls, "what can never fit releases nothing");

    drop(rig.pinned(8 * MIB).unwrap());
    let _held = [5 * MIB + 256, 3 * MIB - 512, 256].map(|len| rig.pinned(len).unwrap());
    assert_eq!(rig.pinned(1).unwrap_err(), Error::OutOfHostMemory(1));
    let stats = rig.stats();
    assert_eq!([stats.pinned_live_bytes, stats.pinned_reserved_bytes, pinned_bytes(&rig)], [8 * MIB; 3]);
}

#[test]
fn at_the_limit_a_request_waits_for_any_copy_but_not_for_ever() {
    let rig = Rig::with(device(), |heap| heap.pinned_limit(8 * MIB).wait_limit(Duration::from_millis(200)));
    let [stalled, running] = rig.streams();
    let _stall = rig.device.stall(stalled.handle());
    drop_during_a_copy(&stalled, rig.pinned(4 * MIB).unwrap());
    let second = rig.pinned(4 * MIB).unwrap();
    let start = second.as_ptr();
    drop_during_a_copy(&running, second);
    let third = rig.pinned(4 * MIB).unwrap();
    assert_eq!(third.as_ptr(), start);
    assert_eq!(rig.pinned(4 * MIB).unwrap_err(), Error::OutOfHostMemory(4 * MIB));
}

#[test]
fn during_a_capture_the_pool_only_grows() {
    let rig = Rig::with(device(), |heap| heap.pinned_limit(12 * MIB));
    let [copy, captured] = rig.streams();
    drop_during_a_copy(&copy, rig.pinned(4 * MIB).unwrap());
    drop(rig.pinned(2 * MIB).unwrap());
    rig.device.drain();
    let calls = || [Call::HasPassed, Call::WaitOnHost, Call::ReleasePinned].map(|it| rig.device.calls_of(it));
    // SAFETY: nothing is queued during the capture.
    let (capture, before) = (unsafe { captured.begin_capture(&rig.graph_pool().unwrap()) }.unwrap(), calls());
    let _grown = rig.pinned(4 * MIB).unwrap();
    assert_eq!(rig.pinned(4 * MIB).unwrap_err(), Error::OutOfHostMemory(4 * MIB));
    assert_eq!(calls(), before);
    drop(capture.end());
    rig.pinned(8 * MIB).unwrap();
}
