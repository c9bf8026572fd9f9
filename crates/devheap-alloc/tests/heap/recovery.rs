//! Reclaimers, and waiting for other threads.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use devheap::{Cause, RecoveryStep, StreamOptions};

use crate::rig::*;

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn reclaimers_are_asked_in_order_until_the_request_fits_and_may_use_the_heap() {
    let rig = Rig::new(device().capacity(64 * MIB));
    let [stream] = rig.streams();
    let cache = Arc::new(Mutex::new(Vec::from([(); 8].map(|()| filled(&stream, 8 * MIB, 1)))));
    let asked = Arc::new(Mutex::new(Vec::new()));
    let _useless = rig.add_reclaimer({
        let (asked, stream) = (asked.clone(), stream.clone());
        move |bytes| {
            asked.lock().unwrap().push(bytes);
            assert!(stream.alloc(MIB).is_err());
        }
    });
    let evictor = rig.add_reclaimer({
        let cache = cache.clone();
        move |_| drop(cache.lock().unwrap().pop())
    });
    let _served = stream.alloc(24 * MIB).unwrap();
    assert_eq!((cache.lock().unwrap().len(), asked.lock().unwrap().clone()), (5, vec![24 * MIB]));
    assert_eq!(figures(stream.alloc(GIB)).cause, Cause::NeverFits);
    drop(evictor);
    assert!(figures(stream.alloc(8 * MIB)).steps_tried.contains(&RecoveryStep::Reclaim));
    assert_eq!(cache.lock().unwrap().len(), 5);
}

#[test]
fn a_reclaimer_that_panics_is_asked_again_next_time() {
    let rig = Rig::new(device().capacity(2 * MIB));
    let [stream] = rig.streams();
    let _full = stream.alloc(2 * MIB);
    let _guard = rig.add_reclaimer(|_| std::panic::resume_unwind(Box::new(())));
    for _ in 0..2 {
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| stream.alloc(MIB))).is_err());
    }
}

#[test]
fn a_retry_is_woken_by_a_free_on_any_stream_and_by_the_end_of_its_work() {
    let rig = Rig::with(device().capacity(8 * MIB), |heap| heap.retry_limit(HOUR).wait_limit(Duration::ZERO));
    let (a, b) = (rig.stream().unwrap(), rig.stream_with(StreamOptions::new().may_block(true)).unwrap());
    let stall = rig.device.stall(b.handle());
    let held = filled(&b, 8 * MIB, 1);
    std::thread::scope(|scope| {
        let request = scope.spawn(|| filled(&a, 8 * MIB, 2));
        while rig.stats().recoveries(RecoveryStep::WaitForFree) == 0 {
            std::thread::yield_now();
        }
        drop(held);
        std::thread::sleep(Duration::from_millis(10));
        assert!(!request.is_finished());
        stall.resume();
        while !request.is_finished() {
            rig.device.drain();
        }
    });
    assert_eq!(figures(a.alloc(GIB)).cause, Cause::NeverFits);
}

#[test]
fn a_retry_ends_at_its_deadline() {
    let rig = Rig::with(device().capacity(8 * MIB), |heap| heap.retry_limit(Duration::from_millis(5)));
    let [stream] = rig.streams();
    let _full = stream.alloc(8 * MIB);
    let error = figures(stream.alloc(MIB));
    assert_eq!((error.cause, error.steps_tried.last()), (Cause::Full, Some(&RecoveryStep::WaitForFree)));
}

#[test]
fn a_reclaimer_is_asked_again_even_if_another_thread_takes_what_it_freed() {
    let rig = Rig::new(device().capacity(16 * MIB));
    let [stream] = rig.streams();
    let (cache, taken) = (Mutex::new(Vec::from([(); 2].map(|()| stream.alloc(8 * MIB)))), Mutex::new(None));
    let other = stream.clone();
    let _guard = rig.add_reclaimer(move |_| {
        cache.lock().unwrap().pop();
        let rival = || std::thread::scope(|scope| scope.spawn(|| other.alloc(8 * MIB)).join().unwrap());
        taken.lock().unwrap().get_or_insert_with(rival);
    });
    stream.alloc(8 * MIB).unwrap();
}
