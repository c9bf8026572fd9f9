//! The ways of getting memory from the driver and giving it back.

use devheap::backend::{BackendError, DeviceBackend};
use devheap::sim::Call;
use devheap::{AllocOptions, Cause, Error, Heap, LruLimits, Release, Reservation, Rounding, Strategy};

use crate::rig::*;

fn lru(blocks: usize, rounding: Rounding) -> Strategy {
    Strategy::Lru(LruLimits::blocks(blocks), rounding)
}

#[test]
fn every_strategy_keeps_a_freed_buffer_for_the_stream_that_still_reads_it() {
    let strategies = [
        Strategy::Grow,
        Strategy::Fixed(Reservation::Share(1.0)),
        lru(4, Rounding::Exact),
        Strategy::PassThrough,
    ];
    for (strategy, virtual_memory) in strategies.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let rig = Rig::with(device().capacity(16 * MIB).virtual_memory(virtual_memory), |heap| {
            heap.strategy(strategy)
        });
        let [a, b] = rig.streams();
        let tickets: Vec<_> = (0..6)
            .map(|byte| b.download(&filled(&a, 8 * MIB, byte), rig.pinned(8 * MIB).unwrap()).unwrap())
            .collect();
        for (byte, ticket) in (0..).zip(tickets) {
            assert!(ticket.wait().unwrap().iter().all(|&it| it == byte), "{strategy:?}");
        }
    }
}

#[test]
fn a_growth_unit_makes_growth_rare_and_yields_to_the_budget() {
    let rig = Rig::with(device(), |heap| heap.budget(80 * MIB).growth_unit(32 * MIB));
    let [stream] = rig.streams();
    let _buffers: Vec<_> = (0..40).map(|_| stream.alloc(2 * MIB).unwrap()).collect();
    assert_eq!(rig.device.calls_of(Call::Map), 3);
}

#[test]
fn a_fixed_reservation_is_made_once_and_kept() {
    for virtual_memory in [true, false] {
        let strategy = Strategy::Fixed(Reservation::Share(0.25));
        let rig = Rig::with(device().capacity(256 * MIB).virtual_memory(virtual_memory), |heap| {
            heap.strategy(strategy)
        });
        let ([stream], before) = (rig.streams(), rig.device.usage());
        drop((stream.alloc(KIB), stream.alloc(63 * MIB).unwrap()));
        assert_eq!(figures(stream.alloc(65 * MIB)).cause, Cause::NeverFits);
        assert_eq!((rig.trim(), rig.device.usage(), before.reserved_bytes), (Ok(0), before, 64 * MIB));
        let exportable = stream.alloc_with(8, &AllocOptions::new().exportable(true));
        assert!(matches!(exportable, Err(Error::Device(BackendError::Unsupported(_)))));
    }
    for share in [0.0, -1.0, 1.5, f64::NAN] {
        assert!(
            Heap::builder(device().build())
                .strategy(Strategy::Fixed(Reservation::Share(share)))
                .build()
                .is_err()
        );
    }
}

#[test]
fn the_lru_strategy_reuses_a_size_and_evicts_the_oldest() {
    let rig = Rig::with(device(), |heap| heap.strategy(lru(2, Rounding::PowerOfTwo)));
    let [stream] = rig.streams();
    let first = stream.alloc(16 * MIB).unwrap().address();
    assert_eq!(stream.alloc(9 * MIB).unwrap().address(), first);
    for mib in [4, 2, 4, 2] {
        stream.alloc(mib * MIB).unwrap();
    }
    assert_eq!((rig.device.calls_of(Call::AllocateSegment), rig.stats().reserved_bytes), (3, 6 * MIB));
    assert_eq!(rig.trim(), Ok(6 * MIB));
}

#[test]
fn the_lru_cache_gives_way_to_a_request_of_another_size() {
    let rig = Rig::with(device().capacity(16 * MIB), |heap| heap.strategy(lru(8, Rounding::Exact)));
    let [stream] = rig.streams();
    filled(&stream, 10 * MIB, 1);
    filled(&stream, 16 * MIB, 2);
}

#[test]
fn pass_through_releases_each_segment_once_its_work_has_ended() {
    let rig = Rig::with(device(), |heap| heap.strategy(Strategy::PassThrough));
    let [stream] = rig.streams();
    drop([1, 1].map(|len| stream.alloc(len).unwrap()));
    assert_eq!((rig.device.calls_of(Call::AllocateSegment), rig.stats().reserved_bytes), (2, 0));
    let stall = rig.device.stall(stream.handle());
    filled(&stream, MIB, 1);
    assert_eq!(rig.stats().reserved_bytes, 2 * MIB);
    stall.resume();
    stream.synchronize().unwrap();
    assert_eq!(rig.stats().reserved_bytes, 0);
}

#[test]
fn idle_memory_goes_back_above_a_threshold_or_at_once() {
    let settings = [(Release::OnTrim, 32), (Release::Above(16 * MIB), 16), (Release::AtOnce, 0)];
    for ((release, kept), virtual_memory) in settings.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let rig = Rig::with(device().virtual_memory(virtual_memory), |heap| heap.release(release));
        let [stream] = rig.streams();
        drop([(); 4].map(|()| filled(&stream, 8 * MIB, 1)));
        assert_eq!(rig.stats().reserved_bytes, 32 * MIB);
        stream.synchronize().unwrap();
        assert_eq!(rig.stats().reserved_bytes, kept * MIB);
    }
}

#[test]
fn a_budget_can_be_lowered_to_what_is_in_use_and_raised_again() {
    let rig = Rig::new(device().capacity(256 * MIB));
    let [stream] = rig.streams();
    let kept = filled(&stream, 32 * MIB, 7);
    drop(stream.alloc(128 * MIB).unwrap());
    rig.synchronize().unwrap();

    rig.set_budget(64 * MIB).unwrap();
    assert!(rig.stats().reserved_bytes <= 64 * MIB);
    assert!(matches!(stream.alloc(48 * MIB), Err(Error::OutOfMemory(it)) if it.budget_bytes == 64 * MIB));
    assert!(rig.set_budget(16 * MIB).is_err());
    assert_eq!(rig.budget(), 64 * MIB);

    rig.set_budget(u64::MAX).unwrap();
    assert_eq!(rig.budget(), 256 * MIB);
    drop(stream.alloc(200 * MIB).unwrap());
    assert!(holds(&stream, &kept, 7));
}
