//! Every interleaving of a few threads, by shuttle, with the simulator judging the order of the device's work.
//!
//! This crate's own tests are built with shuttle's lock and threads in place of the real ones.

use std::sync::Arc;
use std::time::Duration;

use devheap_sim::SimDevice;
use shuttle::thread::{spawn, yield_now};

use crate::{AllocOptions, Buffer, Heap, PoolOptions, Stream, StreamOptions};

const PAGE: u64 = 2 << 20;
const ALL: u64 = 2 * PAGE;

/// Runs `case` on a heap with room for one buffer, so that every allocation reuses the same bytes.
fn in_every_order(case: fn(&Arc<SimDevice>, Stream, Stream)) {
    with_settings(ALL, Duration::MAX, 20_000, case);
}

/// Runs `case` on a heap of four pages, whose requests do not wait for a free. So each must find what there is.
fn with_four_pages(case: fn(&Arc<SimDevice>, Stream, Stream)) {
    // These cases are too long for a search in depth to get far, so the random orders do most of the work.
    with_settings(4 * PAGE, Duration::ZERO, 2_000, case);
}

fn with_settings(
    capacity: u64,
    retry_limit: Duration,
    orders: usize,
    case: fn(&Arc<SimDevice>, Stream, Stream),
) {
    let once = move || {
        let device = SimDevice::builder().capacity(capacity).build();
        let heap = Heap::builder(device.clone()).retry_limit(retry_limit).build().unwrap();
        case(&device, heap.stream().unwrap(), heap.stream().unwrap());
        heap.check().unwrap();
        drop(heap);
        assert_eq!(device.hazards(), []);
        assert!(device.outstanding().is_empty());
    };
    shuttle::check_dfs(once, Some(orders));
    shuttle::Runner::new(shuttle::scheduler::RandomScheduler::new_from_seed(1, 500), Default::default())
        .run(once);
}

fn write(device: &SimDevice, stream: &Stream, buffer: &Buffer) {
    device.launch(stream.handle(), &[], buffer.span().as_slice());
}

#[test]
fn a_free_always_wakes_a_retry() {
    in_every_order(|device, a, b| {
        let held = b.alloc(ALL).unwrap();
        write(device, &b, &held);
        let freer = spawn(move || drop(held));
        write(device, &a, &a.alloc(ALL).unwrap());
        freer.join().unwrap();
    });
}

#[test]
fn another_threads_marker_never_covers_a_use_that_is_not_queued_yet() {
    in_every_order(|device, a, b| {
        let buffer = a.alloc(ALL).unwrap();
        let (waiter, waited) = (a.clone(), b.clone());
        let marker = spawn(move || waiter.wait_for(&waited).unwrap());
        let queue = |job: &crate::Job<'_>| {
            yield_now();
            device.launch(job.stream(), job.reads(), &[]);
        };
        b.submit(&[&buffer], &mut [], queue).unwrap();
        drop(buffer);
        write(device, &a, &a.alloc(ALL).unwrap());
        marker.join().unwrap();
    });
}

#[test]
fn a_stream_may_be_dropped_and_replaced_while_a_buffer_that_it_uses_is_freed() {
    in_every_order(|device, a, b| {
        let buffer = a.alloc(ALL).unwrap();
        buffer.record_use(&b).unwrap();
        write(device, &b, &buffer);
        let heap = a.heap();
        let replacer = spawn(move || {
            drop(b);
            heap.stream().unwrap()
        });
        drop(buffer);
        write(device, &a, &a.alloc(ALL).unwrap());
        let c = replacer.join().unwrap();
        write(device, &c, &c.alloc(ALL).unwrap());
    });
}

fn written(device: &SimDevice, stream: &Stream, len: u64) -> Buffer {
    let buffer = stream.alloc(len).unwrap();
    write(device, stream, &buffer);
    buffer
}

fn assert_apart(one: &Buffer, other: &Buffer) {
    assert!(one.address() + one.len() <= other.address() || other.address() + other.len() <= one.address());
}

#[test]
fn a_hole_that_is_being_extended_is_not_taken_in_by_a_free_beside_it() {
    with_four_pages(|device, a, b| {
        let [first, second] = [(); 2].map(|()| written(device, &a, PAGE));
        drop(second);
        let (simulator, again) = (device.clone(), a.clone());
        let freer = spawn(move || {
            drop(first);
            written(&simulator, &again, PAGE)
        });
        let grown = written(device, &a, 3 * PAGE);
        assert_apart(&grown, &freer.join().unwrap());
        drop(b);
    });
}

#[test]
fn a_trim_takes_nothing_from_a_growth() {
    with_four_pages(|device, a, b| {
        drop([written(device, &a, PAGE), written(device, &b, 2 * PAGE)]);
        let heap = a.heap();
        heap.synchronize().unwrap();
        let trimmer = spawn(move || heap.trim().unwrap());
        let all = written(device, &a, 4 * PAGE);
        trimmer.join().unwrap();
        assert_eq!(a.heap().stats().reserved_bytes, all.len());
    });
}

#[test]
fn no_page_moves_once_a_capture_has_begun() {
    with_four_pages(|device, a, b| {
        drop(written(device, &b, 3 * PAGE));
        let (heap, simulator) = (a.heap(), device.clone());
        heap.synchronize().unwrap();
        let capturer = spawn(move || {
            let (pool, stream) = (heap.graph_pool().unwrap(), heap.stream().unwrap());
            #[allow(unsafe_code)]
            // SAFETY: nothing is queued on the stream, and the graph is never launched.
            let capture = unsafe { stream.begin_capture(&pool) }.unwrap();
            // The simulator reports every unmap, release and wait from here to the end of its capture.
            simulator.begin_capture(stream.handle()).unwrap();
            yield_now();
            simulator.end_capture(stream.handle()).unwrap();
            drop(capture);
        });
        // It needs `b`'s pages in a range of its own, and fails if the capture comes first.
        drop(a.alloc_growable(2 * PAGE, 2 * PAGE));
        capturer.join().unwrap();
    });
}

#[test]
fn two_growths_share_the_budget_exactly() {
    with_four_pages(|device, a, b| {
        let simulator = device.clone();
        let other = spawn(move || written(&simulator, &b, 2 * PAGE));
        assert_apart(&written(device, &a, 2 * PAGE), &other.join().unwrap());
    });
}

#[test]
fn two_growths_do_not_pass_a_pools_limit_together() {
    with_four_pages(|_, a, b| {
        let pool = a.heap().pool(PoolOptions::new("one page").limit(PAGE)).unwrap();
        let [ours, theirs] = [(); 2].map(|()| AllocOptions::new().pool(&pool));
        let other = spawn(move || b.alloc_with(PAGE, &theirs));
        let both = [a.alloc_with(PAGE, &ours), other.join().unwrap()];
        assert_eq!((both.iter().flatten().count(), pool.usage().peak_live_bytes), (1, PAGE));
    });
}

#[test]
fn what_a_private_stream_frees_during_a_wait_for_the_device_stays_private() {
    with_four_pages(|device, a, unnamed| {
        let private = a.heap().stream_with(StreamOptions::new().keeps_its_memory(true)).unwrap();
        let [early, late] = [(); 2].map(|()| private.alloc(PAGE).unwrap());
        drop(early);
        let simulator = device.clone();
        let user = spawn(move || {
            // A use that the heap is never told of. The simulator reports it if its page is released under it.
            write(&simulator, &unnamed, &late);
            drop(late);
            unnamed
        });
        a.heap().trim().unwrap();
        user.join().unwrap();
    });
}
