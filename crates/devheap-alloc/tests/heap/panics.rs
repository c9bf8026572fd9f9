//! A panic inside the heap stops it. A panic in the caller's code does not.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use devheap::backend::DeviceBackend;
use devheap::sim::Call;
use devheap::{AllocOptions, Error, Heap, PoolOptions, Release, Stream};

use crate::rig::*;

/// Panics with no message.
fn panic_quietly() {
    resume_unwind(Box::new(()))
}

fn panics<T>(work: impl FnOnce() -> T) -> bool {
    catch_unwind(AssertUnwindSafe(work)).is_err()
}

fn assert_works(rig: &Rig, stream: &Stream) {
    rig.check().unwrap();
    assert_eq!(rig.stats().live_bytes, 0);
    rig.write_raw(stream, &stream.alloc(rig.budget()).unwrap());
}

#[test]
fn after_a_panic_in_the_backend_calls_fail_and_drops_release_nothing_early() {
    for call in [Call::RecordMarker, Call::Map] {
        for release in [Release::OnTrim, Release::AtOnce] {
            let device = device().build();
            let heap = Heap::builder(device.clone()).release(release).build().unwrap();
            let [stream, other] = [(); 2].map(|()| heap.stream().unwrap());
            let (pool, graphs) = (heap.pool(PoolOptions::new("cache")).unwrap(), heap.graph_pool().unwrap());
            let (reclaimer, pinned) = (heap.add_reclaimer(|_| ()).unwrap(), heap.pinned(64).unwrap());
            let (mut small, large) = (filled(&stream, 256, 1), filled(&stream, 8 * MIB, 2));
            let mut growable = stream.alloc_growable(MIB, 8 * MIB).unwrap();

            device.intercept(call, 0, panic_quietly);
            assert!(panics(|| other.wait_for(&stream).and_then(|()| other.alloc(8 * MIB))));

            let reserved = device.usage().reserved_bytes;
            let results = [
                ("a warm allocation", stream.alloc(256).map(drop)),
                ("growth", stream.alloc(64 * MIB).map(drop)),
                ("a pool's buffer", stream.alloc_with(256, &AllocOptions::new().pool(&pool)).map(drop)),
                ("grow", growable.grow(8 * MIB)),
                ("fill", stream.fill(&mut small, 3)),
                ("record_use", large.record_use(&other)),
                ("wait_for", other.wait_for(&stream)),
                ("stream", heap.stream().map(drop)),
                ("pool", heap.pool(PoolOptions::new("more")).map(drop)),
                ("reserve", graphs.reserve(MIB)),
                ("synchronize", heap.synchronize()),
                ("trim", heap.trim().map(drop)),
                ("set_budget", heap.set_budget(GIB)),
                ("dump", heap.dump().map(drop)),
                ("check", heap.check()),
            ];
            for (name, result) in results {
                assert!(matches!(result, Err(Error::Inconsistent(_))), "{name} after {call:?}: {result:?}");
            }
            // These have no error to give, and must return.
            _ = (heap.stats(), heap.budget(), stream.usage(), pool.usage());
            heap.mark_step();
            heap.reset_peaks();

            drop((small, large, growable, pinned, reclaimer, pool, graphs, other));
            assert_eq!(device.usage().reserved_bytes, reserved);
            drop((stream, heap));
            assert_eq!(device.hazards(), []);
        }
    }
}

#[test]
fn a_request_that_waits_for_a_free_hears_of_another_threads_panic() {
    let device = device().capacity(8 * MIB).build();
    let heap = Heap::builder(device.clone()).retry_limit(3 * PATIENCE).build().unwrap();
    let [stream, other] = [(); 2].map(|()| heap.stream().unwrap());
    let _full = filled(&stream, 8 * MIB, 1);
    let ((tell, told), waiting) = (std::sync::mpsc::channel(), other.clone());
    std::thread::spawn(move || tell.send(waiting.alloc(MIB).map(drop)));
    while heap.stats().recoveries(devheap::RecoveryStep::WaitForFree) == 0 {
        std::thread::yield_now();
    }
    device.intercept(Call::RecordMarker, 0, panic_quietly);
    assert!(panics(|| other.wait_for(&stream)));
    assert!(matches!(told.recv_timeout(PATIENCE), Ok(Err(Error::Inconsistent(_)))));
}

#[test]
fn a_panic_in_a_reclaimer_leaves_the_heap_working() {
    let rig = Rig::new(device().capacity(8 * MIB));
    let [stream] = rig.streams();
    let cache = std::sync::Mutex::new(Some(filled(&stream, 8 * MIB, 1)));
    let _reclaimer = rig.add_reclaimer(move |_| {
        let _dropped_while_unwinding = cache.lock().unwrap().take();
        panic_quietly();
    });
    assert!(panics(|| stream.alloc(MIB)));
    assert_works(&rig, &stream);
}

#[test]
fn a_panic_in_an_observer_leaves_the_heap_working() {
    let is_armed = Arc::new(AtomicBool::new(false));
    let trigger = is_armed.clone();
    let observer = move |_| trigger.swap(false, SeqCst).then(panic_quietly).unwrap_or(());
    let rig = Rig::with(device().capacity(8 * MIB), |heap| heap.observer(observer));
    let [stream] = rig.streams();
    let (grow, release) = (|| drop(stream.alloc(4 * MIB).unwrap()), || assert!(rig.trim().unwrap() > 0));
    for change in [&grow as &dyn Fn(), &release] {
        rig.synchronize().unwrap();
        is_armed.store(true, SeqCst);
        change();
        assert!(!is_armed.load(SeqCst), "the observer was not called");
        assert_works(&rig, &stream);
    }
}

#[test]
fn a_panic_in_a_submitted_closure_leaves_its_work_protected_and_the_heap_working() {
    let rig = Rig::new(device().capacity(8 * MIB));
    let [stream, other] = rig.streams();
    assert!(panics(|| {
        other.submit(&[], &mut [&mut stream.alloc(8 * MIB).unwrap()], |job| {
            rig.device.launch(job.stream(), &[], job.writes());
            panic_quietly();
        })
    }));
    assert_works(&rig, &stream);
}

#[test]
fn what_is_dropped_or_allocated_while_the_caller_unwinds_leaves_the_heap_working() {
    struct AllocatesOnDrop(Stream);

    impl Drop for AllocatesOnDrop {
        fn drop(&mut self) {
            self.0.alloc(8 * MIB).unwrap();
        }
    }

    for release in [Release::OnTrim, Release::AtOnce] {
        let rig = Rig::with(device().capacity(32 * MIB), |heap| heap.release(release));
        let [stream] = rig.streams();
        assert!(panics(|| {
            let (side, _guard) = (rig.stream().unwrap(), AllocatesOnDrop(stream.clone()));
            let _pool = rig.pool(PoolOptions::new("cache").reserve(4 * MIB)).unwrap();
            let buffers = [filled(&stream, 256, 1), filled(&side, 8 * MIB, 2)];
            let _ticket = side.download(&buffers[0], rig.pinned(256).unwrap()).unwrap();
            panic_quietly();
        }));
        assert_works(&rig, &stream);
    }
}
