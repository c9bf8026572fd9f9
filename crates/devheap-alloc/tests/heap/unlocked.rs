//! What other threads may do while the heap has let go of its lock, and what a new stream may take over.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use devheap::sim::{Call, SimDevice};
use devheap::{AllocOptions, LruLimits, Rounding, Strategy, Stream, StreamOptions};

use crate::rig::*;

fn private(rig: &Rig) -> Stream {
    rig.stream_with(StreamOptions::new().keeps_its_memory(true)).unwrap()
}

#[test]
fn a_free_beside_a_growing_block_ties_it_to_no_stream_that_may_block() {
    let rig = Rig::new(SimDevice::builder());
    let (blocking, [stream]) =
        (rig.stream_with(StreamOptions::new().may_block(true)).unwrap(), rig.streams());
    let (before, hole) = (blocking.alloc(4 * MIB).unwrap(), blocking.alloc(4 * MIB).unwrap());
    let address = hole.address();
    drop(hole);
    blocking.synchronize().unwrap();
    let stall = rig.device.stall(blocking.handle());
    rig.write_raw(&blocking, &before);
    rig.device.intercept(Call::Map, 0, move || drop(before));
    let grown = stream.alloc(6 * MIB).unwrap();
    let waits = rig.device.calls_of(Call::WaitOnStream);
    stall.resume();
    assert_eq!((grown.address(), waits), (address, 0));
}

/// Uses a buffer on a stream that the heap does not know, and then drops it and its stream.
fn assert_kept_from_next_stream(rig: &Rig, is_pending: bool, next: StreamOptions) {
    let (other, keeper, unknown) = (rig.stream().unwrap(), private(rig), rig.device.unknown_stream());
    let buffer = keeper.alloc(4 * MIB).unwrap();
    let (address, stall) = (buffer.address(), rig.device.stall(unknown));
    rig.device.launch(unknown, buffer.span().as_slice(), &[]);
    if is_pending {
        rig.read(&other, &buffer);
    }
    drop(buffer);
    drop(keeper);
    let next = rig.stream_with(next).unwrap();
    rig.device.advance();
    other.synchronize().unwrap();
    let buffer = next.alloc(4 * MIB).unwrap();
    rig.write_raw(&next, &buffer);
    stall.resume();
    assert_ne!(buffer.address(), address, "{:?}", rig.device.hazards());
    rig.trim().unwrap();
}

#[test]
fn the_last_handle_waits_for_the_device_before_it_releases_private_memory() {
    let rig = Rig::new(SimDevice::builder());
    let buffer = private(&rig).alloc(4 * MIB).unwrap();
    rig.device.launch(rig.device.unknown_stream(), buffer.span().as_slice(), &[]);
}

#[test]
fn a_private_free_during_the_wait_for_the_device_fails_no_request_for_a_segment() {
    let rig = Rig::with(SimDevice::builder(), |heap| heap.budget(64 * MIB).virtual_memory(false));
    let (keeper, [stream]) = (private(&rig), rig.streams());
    drop(keeper.alloc(48 * MIB));
    let busy = keeper.clone();
    rig.device.intercept(Call::SynchronizeUnknownStreams, 0, move || drop(busy.alloc(2 * MIB)));
    stream.alloc(48 * MIB).unwrap();
}

#[test]
fn a_new_stream_does_not_take_over_a_private_streams_pending_block() {
    assert_kept_from_next_stream(&Rig::new(SimDevice::builder()), true, StreamOptions::new());
}

#[test]
fn a_new_stream_does_not_take_over_a_private_streams_cached_block() {
    let lru = Strategy::Lru(LruLimits::blocks(8), Rounding::Exact);
    let rig = Rig::with(SimDevice::builder(), |heap| heap.strategy(lru));
    assert_kept_from_next_stream(&rig, false, StreamOptions::new());
}

#[test]
fn a_new_private_stream_does_not_take_over_a_private_streams_holes() {
    let options = StreamOptions::new().keeps_its_memory(true);
    assert_kept_from_next_stream(&Rig::new(SimDevice::builder()), false, options);
}

#[test]
fn a_new_stream_does_not_take_over_a_private_streams_holes() {
    assert_kept_from_next_stream(&Rig::new(SimDevice::builder()), false, StreamOptions::new());
}

#[test]
fn a_wait_for_the_device_that_was_given_up_spoils_no_capture() {
    let rig = Rig::with(SimDevice::builder(), |heap| heap.wait_limit(Duration::ZERO));
    let (keeper, pool) = (private(&rig), rig.graph_pool().unwrap());
    drop(keeper.alloc(4 * MIB));
    let (open, gate) = mpsc::channel::<()>();
    rig.device.intercept(Call::SynchronizeUnknownStreams, 0, move || _ = gate.recv());
    assert_eq!(rig.trim().unwrap(), 0);
    // SAFETY: nothing is queued, and no graph is launched.
    let Ok(capture) = (unsafe { keeper.begin_capture(&pool) }) else { return };
    rig.device.begin_capture(keeper.handle()).unwrap();
    drop(open);
    while rig.device.calls_of(Call::SynchronizeUnknownStreams) == 0 {
        thread::yield_now();
    }
    let graph = rig.device.end_capture(keeper.handle());
    drop(capture);
    assert_eq!((graph.err(), rig.device.hazards()), (None, vec![]));
}

#[test]
fn two_reserves_at_once_add_up() {
    let rig = Rig::new(SimDevice::builder());
    let pool = rig.graph_pool().unwrap();
    let ((tell, told), same) = (mpsc::channel(), pool.clone());
    rig.device.intercept(Call::AllocatePage, 0, move || {
        tell.send(thread::spawn(move || same.reserve(8 * MIB))).unwrap();
        thread::sleep(Duration::from_millis(200));
    });
    pool.reserve(8 * MIB).unwrap();
    told.recv().unwrap().join().unwrap().unwrap();
    assert_eq!(rig.stats().reserved_bytes, 16 * MIB);
}

#[test]
fn another_thread_grows_between_the_pieces_of_a_plan() {
    let rig = Rig::with(SimDevice::builder(), |heap| heap.learn(true));
    let ([stream, other], pieces) = (rig.streams(), Arc::new(AtomicU64::new(0)));
    drop(stream.alloc(GIB));
    let (tell, told) = mpsc::channel();
    for skip in 0..16 {
        let (pieces, tell) = (pieces.clone(), tell.clone());
        rig.device.intercept(Call::Map, skip, move || {
            pieces.fetch_add(1, SeqCst);
            _ = tell.send(());
            thread::sleep(Duration::from_millis(20));
        });
    }
    let seen = pieces.clone();
    rig.device
        .intercept(Call::AllocateExportable, 0, move || _ = seen.fetch_add(seen.load(SeqCst) << 32, SeqCst));
    thread::scope(|scope| {
        scope.spawn(move || {
            told.recv().map(|()| other.alloc_with(MIB, &AllocOptions::new().exportable(true)))
        });
        while rig.stats().plans == 0 {
            drop(stream.alloc(GIB));
            rig.mark_step();
        }
    });
    let waited_for = pieces.load(SeqCst) >> 32;
    assert!(waited_for <= 3, "it waited for {waited_for} of 16 pieces");
}

#[test]
fn work_that_ends_just_before_the_host_waits_for_it_fails_no_request() {
    for queries in 0..12 {
        let rig = Rig::with(SimDevice::builder(), |heap| heap.budget(64 * MIB));
        let (busy, [stream]) =
            (rig.stream_with(StreamOptions::new().may_block(true)).unwrap(), rig.streams());
        let buffer = busy.alloc(48 * MIB).unwrap();
        (0..20).for_each(|_| rig.read(&busy, &buffer));
        drop(buffer);
        let device = rig.device.clone();
        rig.device.intercept(Call::HasPassed, queries, move || device.drain());
        stream.alloc(48 * MIB).unwrap_or_else(|error| panic!("after {queries} queries: {error:?}"));
    }
}
