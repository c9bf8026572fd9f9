//! Every interleaving of a few threads, by shuttle, with the simulator judging the order of the device's work.
//!
//! This crate's own tests are built with shuttle's lock and threads in place of the real ones.

use std::sync::Arc;
use std::time::Duration;

use devheap_sim::SimDevice;
use shuttle::thread::{spawn, yield_now};

use crate::{Buffer, Heap, Stream};

const ALL: u64 = 4 << 20;

/// Runs `case` on a heap with room for one buffer, so that every allocation reuses the same bytes.
fn in_every_order(case: fn(&Arc<SimDevice>, Stream, Stream)) {
    let once = move || {
        let device = SimDevice::builder().capacity(ALL).build();
        let heap = Heap::builder(device.clone()).retry_limit(Duration::MAX).build().unwrap();
        case(&device, heap.stream().unwrap(), heap.stream().unwrap());
        heap.check().unwrap();
        drop(heap);
        assert_eq!(device.hazards(), []);
        assert!(device.outstanding().is_empty());
    };
    shuttle::check_dfs(once, Some(20_000));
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
