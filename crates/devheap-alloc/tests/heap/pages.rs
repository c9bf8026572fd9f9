//! Pages of many sizes, and moving idle memory instead of growing.

use std::sync::{Arc, Mutex};

use devheap::backend::{BackendError, DeviceBackend};
use devheap::sim::{Call, SimDevice};
use devheap::{
    AllocOptions, Buffer, Cause, DriverEvent, HeapBuilder, PoolOptions, Release, Stream, StreamOptions,
};

use crate::rig::*;

/// The sizes of the pages that one request creates in an empty heap on a device of 80 GiB.
fn pages_for(len: u64, settings: fn(HeapBuilder) -> HeapBuilder) -> Vec<u64> {
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let seen = sizes.clone();
    let observe = move |event| {
        if let DriverEvent::Allocated { bytes } = event {
            seen.lock().unwrap().push(bytes);
        }
    };
    let rig = Rig::with(SimDevice::builder().capacity(80 * GIB), |heap| settings(heap).observer(observe));
    drop(rig.stream().unwrap().alloc(len).unwrap());
    sizes.lock().unwrap().clone()
}

/// Leaves `count` holes of 256 MiB, and returns what keeps them apart.
fn holes(stream: &Stream, count: u64) -> Vec<Buffer> {
    let pairs: Vec<_> = (0..count).map(|_| [256, 4].map(|mib| stream.alloc(mib * MIB).unwrap())).collect();
    pairs.into_iter().map(|[_, survivor]| survivor).collect()
}

#[test]
fn a_page_covers_what_a_request_lacks_and_pages_shrink_as_the_device_fills() {
    assert_eq!(pages_for(29 * MIB, |heap| heap), [30 * MIB]);
    let sizes = pages_for(80 * GIB, |heap| heap);
    assert_eq!((sizes[0], sizes[sizes.len() - 1], sizes.iter().sum()), (40 * MIB, 2 * MIB, 80 * GIB));
    assert!(sizes.is_sorted_by(|a, b| a >= b));
}

#[test]
fn a_setting_caps_the_size_of_pages() {
    assert_eq!(pages_for(20 * MIB, |heap| heap.max_page_size(9 * MIB)), [8 * MIB, 8 * MIB, 4 * MIB]);
    assert_eq!(pages_for(4 * MIB, |heap| heap.max_page_size(0)), [2 * MIB; 2]);
    assert_eq!(pages_for(4 * MIB, |heap| heap.release(Release::AtOnce)), [2 * MIB; 2]);
}

#[test]
fn a_large_page_stays_while_any_of_it_is_live_and_the_error_counts_it_as_stranded() {
    let rig = Rig::new(device().capacity(80 * GIB));
    let [stream] = rig.streams();
    drop(stream.alloc(70 * MIB).unwrap());
    let survivor = filled(&stream, 4 * MIB, 7);
    rig.synchronize().unwrap();
    assert_eq!((rig.trim().unwrap(), rig.stats().reserved_bytes), (30 * MIB, 40 * MIB));

    rig.set_budget(64 * MIB).unwrap();
    let error = figures(stream.alloc(62 * MIB));
    assert_eq!((error.cause, error.stranded_bytes, error.free_bytes), (Cause::Full, 36 * MIB, 24 * MIB));
    drop(stream.alloc(60 * MIB).unwrap());
    assert!(holds(&stream, &survivor, 7));
}

#[test]
fn pages_that_do_not_fit_their_new_place_are_exchanged_at_a_full_budget() {
    let rig = Rig::new(device().capacity(80 * GIB));
    let [stream] = rig.streams();
    let (freed, kept) = (stream.alloc(40 * MIB).unwrap(), filled(&stream, 6 * MIB, 1));
    drop(freed);
    rig.set_budget(46 * MIB).unwrap();
    let mut growable = stream.alloc_growable(6 * MIB, GIB).unwrap();
    growable.grow(40 * MIB).unwrap();
    assert_eq!(rig.device.usage().peak_reserved_bytes, 46 * MIB);
    assert!(holds(&stream, &kept, 1));
}

#[test]
fn a_call_that_fails_among_pages_of_several_sizes_loses_nothing() {
    let failure = BackendError::Failed { call: "any", reason: "planted".into() };
    for error in [BackendError::OutOfMemory, failure] {
        for call in [Call::AllocatePage, Call::Map, Call::Unmap, Call::ReleasePage] {
            for skip in 0..8 {
                let rig = Rig::new(device().capacity(80 * GIB).contents(false));
                let ([stream], device, error) = (rig.streams(), rig.device.clone(), error.clone());
                rig.device.intercept(call, skip, move || device.fail_next(call, error));
                let mut buffers = Vec::from([90, 4, 50, 6, 100].map(|mib| stream.alloc(mib * MIB)));
                buffers.retain(|buffer| buffer.as_ref().is_ok_and(|it| it.len() < 8 * MIB));
                rig.set_budget(rig.stats().reserved_bytes).unwrap();
                buffers.push(stream.alloc(200 * MIB));
                buffers.iter().flatten().for_each(|buffer| rig.write_raw(&stream, buffer));
                rig.check().unwrap();
                assert_eq!(rig.stats().reserved_bytes, rig.device.usage().reserved_bytes, "{call:?} {skip}");
            }
        }
    }
}

#[test]
fn small_survivors_strand_less_than_pages_of_20_mib_would_on_any_device() {
    for teeth in [30, 300, 3000] {
        // With pages of 20 MiB, a survivor keeps 22 MiB on average.
        let capacity = teeth * (22 * MIB + 512 * MIB * 48 / 100);
        let rig = Rig::with(SimDevice::builder().capacity(capacity), |heap| heap.budget(capacity));
        let [stream] = rig.streams();
        drop(allocate(&stream, teeth, 256 * MIB));
        let pairs: Vec<_> =
            (0..teeth).map(|_| [250, 4].map(|mib| stream.alloc(mib * MIB).unwrap())).collect();
        let _survivors: Vec<_> = pairs.into_iter().map(|[_, survivor]| survivor).collect();
        allocate(&stream, teeth * 48 / 100, 512 * MIB);
    }
}

#[test]
fn much_idle_memory_moves_instead_of_raising_the_peak() {
    let rig = Rig::new(SimDevice::builder().capacity(80 * GIB));
    let [stream] = rig.streams();
    let (_survivors, before) = (holes(&stream, 16), rig.stats().reserved_bytes);
    let large = stream.alloc(2 * GIB).unwrap();
    rig.write_raw(&stream, &large);
    assert!(rig.stats().peak_reserved_bytes <= before + 40 * MIB, "{:?}", rig.stats());
}

#[test]
fn idle_segments_that_are_too_small_go_back_before_a_larger_one_comes() {
    let rig = Rig::new(SimDevice::builder().virtual_memory(false));
    let [stream] = rig.streams();
    (1..=20).for_each(|length| drop(allocate(&stream, 4, length * 16 * MIB)));
    let stats = rig.stats();
    assert!(stats.peak_reserved_bytes < 2 * stats.peak_live_bytes, "{stats:?}");
}

#[test]
fn a_heap_with_room_grows_rather_than_wait_for_a_stream_that_is_stalled_or_may_block() {
    let plain = StreamOptions::new();
    for (options, host_waits) in [(plain, 1), (plain.may_block(true), 0), (plain.keeps_its_memory(true), 0)] {
        let rig = Rig::new(SimDevice::builder().capacity(80 * GIB));
        let stream = rig.stream_with(options).unwrap();
        let stall = rig.device.stall(stream.handle());
        let survivors = holes(&stream, 16);
        rig.write_raw(&stream, &survivors[0]);
        returns_despite(stall, || drop(stream.alloc(2 * GIB).unwrap()));
        assert_eq!((rig.stats().host_waits, rig.device.calls_of(Call::Unmap)), (host_waits, 0));
    }
}

#[test]
fn any_step_that_repeats_ends_up_with_no_driver_call() {
    for (seed, virtual_memory) in (0..24).zip([true, true, false].into_iter().cycle()) {
        let rig = Rig::new(SimDevice::builder().capacity(80 * GIB).virtual_memory(virtual_memory));
        let [stream] = rig.streams();
        let calls_in_a_step = || {
            let (mut rng, before) = (fastrand::Rng::with_seed(seed), rig.device.usage().driver_calls);
            let mut live = [const { None }; 12];
            for _ in 0..100 {
                live[rng.usize(..12)] = Some(stream.alloc(rng.u64(1..GIB) >> rng.u32(..6)).unwrap());
            }
            rig.device.usage().driver_calls - before
        };
        let calls: Vec<_> = (0..40).map(|_| calls_in_a_step()).collect();
        assert_eq!(calls[30..], [0; 10], "seed {seed}: {calls:?}");
    }
}

#[test]
fn a_request_that_would_end_inside_a_large_idle_page_still_fits() {
    let rig = Rig::new(SimDevice::builder().capacity(80 * GIB));
    let stream = rig.stream_with(like_pytorch()).unwrap();
    let [first, second, third] = [(); 3].map(|()| stream.alloc(30 * MIB).unwrap());
    drop(second);
    rig.synchronize().unwrap();
    rig.trim().unwrap();
    drop((first, third));
    rig.set_budget(70 * MIB).unwrap();
    stream.alloc(70 * MIB).unwrap();
}

#[test]
fn no_error_shows_enough_free_memory_for_its_request() {
    let mut wrong = Vec::new();
    for seed in 0..8 {
        let rig = Rig::new(SimDevice::builder().capacity(16 * GIB));
        let options = if seed % 2 == 0 { like_pytorch() } else { StreamOptions::new() };
        let (stream, mut rng) = (rig.stream_with(options).unwrap(), fastrand::Rng::with_seed(seed));
        let mut live = [const { None }; 48];
        for _ in 0..20 {
            for _ in 0..30 {
                live[rng.usize(..48)] = stream.alloc(rng.u64(MIB..2 * GIB) >> rng.u32(..4)).ok();
            }
            live.iter_mut().filter(|_| rng.bool()).for_each(|it| *it = None);
            rig.synchronize().unwrap();
            let free = figures(stream.alloc(17 * GIB)).free_bytes;
            if let error @ Err(_) = stream.alloc(free) {
                wrong.push((seed, free / MIB, figures(error).cause));
            }
        }
    }
    assert_eq!(wrong, []);
}

#[test]
fn a_pool_keeps_its_reserve_when_its_pages_move() {
    let rig = Rig::new(SimDevice::builder().capacity(80 * GIB));
    let [stream] = rig.streams();
    let pool = rig.pool(PoolOptions::new("kept").reserve(78 * MIB)).unwrap();
    let in_pool = |mib| stream.alloc_with(mib * MIB, &AllocOptions::new().pool(&pool));
    rig.set_budget(78 * MIB).unwrap();
    let (freed, kept) = (in_pool(40).unwrap(), in_pool(2).unwrap());
    drop(freed);
    rig.synchronize().unwrap();
    drop((in_pool(42).unwrap(), kept));
    let outside = stream.alloc(30 * MIB);
    assert!(outside.is_err(), "the pool has lost memory: {:?}", in_pool(78).map(drop));
}
