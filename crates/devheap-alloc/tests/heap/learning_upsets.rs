//! A heap that learns, when captures, threads, failures and other work get in its way.

use std::thread::{self, ScopedJoinHandle};

use devheap::backend::BackendError;
use devheap::sim::{Call, SimDeviceBuilder};
use devheap::{Stream, StreamOptions};

use crate::graphs::capture;
use crate::rig::*;

fn learner(device: SimDeviceBuilder) -> Rig {
    Rig::with(device.contents(false).page_size(64 * KIB), |heap| heap.learn(true))
}

/// A block for each stream, all live at once.
fn work(rig: &Rig, streams: &[Stream], len: u64) {
    let buffers: Vec<_> = streams.iter().map(|stream| stream.alloc(len).unwrap()).collect();
    streams.iter().zip(&buffers).for_each(|(stream, buffer)| rig.write_raw(stream, buffer));
}

fn repeat(rig: &Rig, streams: &[Stream], len: u64, steps: usize) {
    for _ in 0..steps {
        work(rig, streams, len);
        rig.device.drain();
        rig.mark_step();
    }
}

/// Calls `meanwhile` while the mark that takes up a plan waits for both streams, and lets it resume them.
fn during_a_mark(
    rig: &Rig,
    streams: &[Stream; 2],
    meanwhile: impl FnOnce(Box<dyn FnOnce() + '_>, ScopedJoinHandle<'_, ()>),
) {
    repeat(rig, streams, 8 * MIB, 2);
    let stalls = streams.each_ref().map(|stream| rig.device.stall(stream.handle()));
    work(rig, streams, 8 * MIB);
    let waits = rig.device.calls_of(Call::WaitOnHost);
    thread::scope(|threads| {
        let marking = threads.spawn(|| rig.mark_step());
        while rig.device.calls_of(Call::WaitOnHost) == waits {
            assert!(!marking.is_finished() || rig.device.calls_of(Call::WaitOnHost) > waits);
            thread::yield_now();
        }
        meanwhile(Box::new(|| drop(stalls)), marking);
    });
    assert_eq!(rig.stats().plans, 1);
}

#[test]
fn a_mark_begins_no_wait_once_a_capture_has_begun() {
    let rig = learner(device());
    let (streams, [captured], pool) = (rig.streams(), rig.streams(), rig.graph_pool().unwrap());
    during_a_mark(&rig, &streams, |resume, marking| {
        capture(&rig, &captured, &pool, |_| {
            resume();
            marking.join().unwrap();
        });
    });
    assert_eq!(rig.device.hazards(), []);
}

#[test]
fn bands_that_no_longer_fit_together_do_not_take_turns_for_ever() {
    let rig = learner(device().virtual_memory(false));
    let streams = rig.streams();
    during_a_mark(&rig, &streams, |resume, marking| {
        let _strays = [(); 2].map(|()| streams[0].alloc(8 * MIB).unwrap());
        resume();
        while !marking.is_finished() {
            if rig.device.calls_of(Call::AllocateSegment) > 100 {
                rig.device.lose_device();
                panic!("the mark goes on allocating segments");
            }
            thread::yield_now();
        }
    });
}

#[test]
fn marks_in_a_row_count_as_one() {
    let rig = learner(device());
    let streams = rig.streams::<1>();
    for _ in 0..5 {
        repeat(&rig, &streams, MIB, 1);
        rig.mark_step();
    }
    assert_eq!((rig.stats().plans, rig.stats().plan_hits), (1, 2));
}

#[test]
fn a_step_that_moves_to_another_stream_is_learnt_anew() {
    let rig = learner(device());
    let streams = rig.streams::<3>();
    repeat(&rig, &streams[..2], 8 * MIB, 4);
    repeat(&rig, &streams[1..], 8 * MIB, 8);
    assert_eq!((rig.stats().plans, rig.stats().reserved_bytes), (2, 16 * MIB));
}

#[test]
fn dropping_a_block_of_a_dropped_plan_does_not_wait_for_the_device() {
    let rig = learner(device());
    let streams = [rig.stream_with(StreamOptions::new().keeps_its_memory(true)).unwrap()];
    repeat(&rig, &streams, 8 * MIB, 3);
    let planned = streams[0].alloc(8 * MIB).unwrap();
    assert_eq!(rig.stats().plan_hits, 1);
    repeat(&rig, &streams, 3 * MIB, 4);
    let waits = rig.stats().host_waits;
    drop(planned);
    assert_eq!(rig.stats().host_waits, waits);
}

#[test]
fn plans_that_lost_their_pages_leave_no_addresses_behind() {
    let rig = learner(device());
    let streams = rig.streams::<1>();
    for len in (10..16).map(|mebibytes| mebibytes * MIB) {
        rig.set_budget(len).unwrap();
        repeat(&rig, &streams, len, 40);
    }
    assert_eq!((rig.stats().plans, rig.device.outstanding().ranges), (6, 2));
}

#[test]
fn a_driver_call_that_only_the_plan_needs_fails_no_request() {
    let failure = || BackendError::Failed { call: "a call", reason: "planted".into() };
    let rig = learner(device());
    let streams @ [home, other] = &rig.streams();

    // The watch asks whether the other stream has finished with a block.
    rig.mark_step();
    let [read, unread] = [(); 2].map(|()| home.alloc(MIB).unwrap());
    rig.read(other, &read);
    drop((read, unread));
    rig.device.fail_next(Call::HasPassed, failure());
    home.alloc(MIB).unwrap();
    assert_eq!(rig.device.clear_faults(), 0);

    // A larger request at the budget takes pages from a spot, and leaves a hole that serves in its stead.
    repeat(&rig, &streams[..1], 8 * MIB, 4);
    rig.set_budget(12 * MIB).unwrap();
    work(&rig, &streams[..1], 9 * MIB);
    rig.device.drain();
    rig.device.fail_next(Call::Unmap, failure());
    home.alloc(8 * MIB).unwrap();
    assert_eq!(rig.device.clear_faults(), 0);
}
