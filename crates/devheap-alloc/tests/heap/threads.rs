//! Several threads on one heap, under pressure.

use std::sync::Barrier;
use std::time::Duration;

use devheap::backend::DeviceBackend;
use devheap::host::HostDevice;
use devheap::sim::Call;
use devheap::{AllocOptions, Buffer, Cause, Heap, PoolOptions, Result};

use crate::rig::*;

#[test]
fn threads_that_share_streams_and_a_tight_budget_keep_their_bytes() {
    let device = HostDevice::builder().capacity(4 * MIB).page_size(64 * KIB).build().unwrap();
    let heap = Heap::builder(device.clone()).build().unwrap();
    let streams = &[(); 3].map(|()| heap.stream().unwrap());
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(thread);
                for _ in 0..150 {
                    let (len, byte) = (rng.u64(1..360 * KIB), rng.u8(..));
                    let [a, b, c] = [(); 3].map(|()| &streams[rng.usize(..3)]);
                    let mut copy = a.alloc(len).unwrap();
                    b.copy(&mut copy, &filled(c, len, byte)).unwrap();
                    assert!(holds(c, &copy, byte));
                }
            });
        }
    });
    heap.check().unwrap();
    heap.synchronize().unwrap();
    heap.trim().unwrap();
    assert_eq!(device.usage().reserved_bytes, 0);
}

/// Makes the second request while the first is inside the driver.
fn grow_at_once(
    rig: &Rig,
    first: impl FnOnce() -> Result<Buffer> + Send,
    second: impl FnOnce() -> Result<Buffer> + Send,
) -> [Result<Buffer>; 2] {
    let call = if rig.device.virtual_memory().is_some() { Call::Map } else { Call::AllocateSegment };
    std::thread::scope(|scope| {
        let mut rival = None;
        let first = rig.while_held(call, first, || {
            rival = Some(scope.spawn(second));
            // It may finish or queue up behind the first. This gives it the time for either.
            std::thread::sleep(Duration::from_millis(20));
        });
        [first, rival.unwrap().join().unwrap()]
    })
}

/// The causes of the requests that failed.
fn refusals(results: [Result<Buffer>; 2]) -> Vec<Cause> {
    results.into_iter().filter(Result::is_err).map(|result| figures(result).cause).collect()
}

#[test]
fn two_threads_that_grow_at_once_fill_the_budget_and_never_pass_it() {
    for virtual_memory in [true, false] {
        for (len, causes) in [(32 * MIB, vec![]), (34 * MIB, vec![Cause::Full])] {
            let rig = Rig::with(device().virtual_memory(virtual_memory), |heap| heap.budget(64 * MIB));
            let [a, b] = rig.streams();
            assert_eq!(refusals(grow_at_once(&rig, || a.alloc(len), || b.alloc(len))), causes);
            assert!(rig.device.usage().peak_reserved_bytes <= 64 * MIB);
        }
    }
}

#[test]
fn two_threads_that_allocate_at_once_fill_a_pool_and_never_pass_its_limit() {
    for (virtual_memory, is_warm) in [(true, true), (true, false), (false, true), (false, false)] {
        for (len, causes) in [(32 * MIB, vec![]), (34 * MIB, vec![Cause::PoolLimit])] {
            let rig = Rig::new(device().virtual_memory(virtual_memory));
            let [a, b] = [(); 2].map(|()| rig.stream_with(like_pytorch()).unwrap());
            let pool = rig.pool(PoolOptions::new("cache").limit(64 * MIB)).unwrap();
            let options = AllocOptions::new().pool(&pool);
            if is_warm {
                drop(b.alloc(len).unwrap());
            }
            let results = grow_at_once(&rig, || a.alloc_with(len, &options), || b.alloc_with(len, &options));
            assert_eq!(refusals(results), causes);
            assert!(pool.usage().peak_live_bytes <= 64 * MIB);
        }
    }
}

#[test]
fn a_budget_that_is_lowered_during_a_growth_is_kept_or_refused() {
    let rig = Rig::with(device(), |heap| heap.budget(64 * MIB));
    let [a, b] = rig.streams();
    let results =
        grow_at_once(&rig, || a.alloc(32 * MIB), || rig.set_budget(16 * MIB).and_then(|()| b.alloc(1)));
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 1, "{results:?}");
    assert!(rig.stats().reserved_bytes <= rig.budget());
}

#[test]
fn of_threads_that_race_for_the_last_memory_exactly_those_that_fit_get_it() {
    for (virtual_memory, limit, winners) in [(true, u64::MAX, 3), (false, u64::MAX, 3), (true, 16 * MIB, 2)] {
        let rig = Rig::with(device().virtual_memory(virtual_memory), |heap| heap.budget(24 * MIB));
        let pool = rig.pool(PoolOptions::new("cache").limit(limit)).unwrap();
        let (streams, start) = (rig.streams::<4>(), Barrier::new(4));
        let race = |stream: &devheap::Stream| {
            start.wait();
            stream.alloc_with(8 * MIB, &AllocOptions::new().pool(&pool))
        };
        for round in 0..100 {
            let results = std::thread::scope(|scope| {
                streams.each_ref().map(|stream| scope.spawn(|| race(stream))).map(|it| it.join().unwrap())
            });
            assert_eq!(results.iter().filter(|result| result.is_ok()).count(), winners, "{results:?}");
            drop(results);
            if round % 2 == 0 {
                rig.synchronize().unwrap();
                rig.trim().unwrap();
            }
        }
        assert!(rig.device.usage().peak_reserved_bytes <= 24 * MIB && pool.usage().peak_live_bytes <= limit);
    }
}
