//! Reclaimers, and waiting for other threads.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use devheap::{AllocOptions, Cause, PoolOptions, Reclaimer, RecoveryStep, StreamOptions};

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

/// Adds a reclaimer that has nothing in pools and frees nothing, and lists the bytes that it was asked for.
fn listen(rig: &Rig) -> (Reclaimer, Arc<Mutex<Vec<u64>>>) {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let list = asked.clone();
    (rig.add_reclaimer_outside_pools(move |bytes| list.lock().unwrap().push(bytes)).unwrap(), asked)
}

#[test]
fn a_reclaimer_outside_pools_is_not_asked_for_what_it_cannot_give() {
    let rig = Rig::new(device().capacity(64 * MIB));
    let ([stream], (_reclaimer, asked)) = (rig.streams(), listen(&rig));
    let pool = rig.pool(PoolOptions::new("cache").limit(2 * MIB)).unwrap();
    let in_pool = |len| stream.alloc_with(len, &AllocOptions::new().pool(&pool));
    let _live = (in_pool(2 * MIB).unwrap(), stream.alloc(62 * MIB).unwrap());

    assert_eq!(figures(stream.alloc(GIB)).cause, Cause::NeverFits);
    assert_eq!(figures(in_pool(KIB)).cause, Cause::PoolLimit);
    assert!(asked.lock().unwrap().is_empty(), "for the budget or a pool's limit");
    crate::graphs::capture(&rig, &stream, &rig.graph_pool().unwrap(), |_| figures(stream.alloc(4 * MIB)));
    assert!(asked.lock().unwrap().is_empty(), "for a capture, to which no memory can move");
}

#[test]
fn at_a_pools_limit_a_reclaimer_is_asked_again_only_if_it_frees_in_that_pool() {
    for is_cache_in_pool in [true, false] {
        let rig = Rig::new(device());
        let ([stream], pool) = (rig.streams(), rig.pool(PoolOptions::new("cache").limit(8 * MIB)).unwrap());
        let in_pool = |len| stream.alloc_with(len, &AllocOptions::new().pool(&pool));
        let inside = Vec::from([(); 4].map(|()| in_pool(2 * MIB).unwrap()));
        let outside = Vec::from([(); 4].map(|()| stream.alloc(2 * MIB).unwrap()));
        let (cache, _kept) = if is_cache_in_pool { (inside, outside) } else { (outside, inside) };
        let cache = Arc::new(Mutex::new(cache));
        let evicted = cache.clone();
        let _reclaimer = rig.add_reclaimer(move |_| drop(evicted.lock().unwrap().pop()));
        let outcome = (in_pool(4 * MIB).is_ok(), cache.lock().unwrap().len());
        assert_eq!(outcome, if is_cache_in_pool { (true, 2) } else { (false, 3) });
    }
}

#[test]
fn no_reclaimer_is_asked_while_freed_memory_can_serve() {
    for options in [StreamOptions::new(), StreamOptions::new().may_block(true), like_pytorch()] {
        let rig = Rig::new(device().capacity(64 * MIB));
        let ([stream], (_reclaimer, asked)) = (rig.streams(), listen(&rig));
        let other = rig.stream_with(options).unwrap();
        rig.write_raw(&other, &other.alloc(48 * MIB).unwrap());
        rig.write_raw(&stream, &stream.alloc(64 * MIB).unwrap());
        assert!(asked.lock().unwrap().is_empty(), "{options:?}");
    }
}

#[test]
fn a_reclaimer_is_asked_for_what_the_request_lacks() {
    let rig = Rig::new(device().capacity(64 * MIB));
    let ([stream], (_reclaimer, asked)) = (rig.streams(), listen(&rig));
    let _live = stream.alloc(40 * MIB).unwrap();
    assert_eq!(figures(stream.alloc(32 * MIB)).cause, Cause::Full);
    assert_eq!(*asked.lock().unwrap(), [8 * MIB]);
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
fn a_pool_is_set_aside_from_memory_that_is_still_pending() {
    for virtual_memory in [true, false] {
        for options in [StreamOptions::new(), StreamOptions::new().may_block(true), like_pytorch()] {
            let rig = Rig::new(device().capacity(64 * MIB).virtual_memory(virtual_memory));
            let ([reader], stream) = (rig.streams(), rig.stream_with(options).unwrap());
            rig.read(&reader, &stream.alloc(48 * MIB).unwrap());
            let pool = rig.pool(PoolOptions::new("cache").reserve(32 * MIB)).unwrap();
            rig.write_raw(&reader, &reader.alloc_with(32 * MIB, &AllocOptions::new().pool(&pool)).unwrap());
        }
    }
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
