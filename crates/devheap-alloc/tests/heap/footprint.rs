//! How much the heap reserves, and that it does not run out of memory falsely.

use devheap::backend::{BackendError, DeviceBackend};
use devheap::sim::Call;
use devheap::{Buffer, Cause, RecoveryStep, Stream};

use crate::rig::*;

/// Four blocks of 16 MiB, of which the second and fourth survive, holding 1 and 3.
fn two_stranded_holes(stream: &Stream) -> [Buffer; 2] {
    let [_, second, _, fourth] = [0, 1, 2, 3].map(|byte| filled(stream, 16 * MIB, byte));
    [second, fourth]
}

#[test]
fn the_order_of_sizes_does_not_double_the_footprint() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    drop(allocate(&stream, 8, 16 * MIB));
    drop(allocate(&stream, 4, 32 * MIB));
    assert_eq!(rig.device.usage().peak_reserved_bytes, 128 * MIB);
}

#[test]
fn pages_move_out_of_stranded_holes_and_live_blocks_stay() {
    let rig = Rig::new(device().capacity(64 * MIB));
    let [stream] = rig.streams();
    let [second, fourth] = two_stranded_holes(&stream);
    let spans = (second.span(), fourth.span());
    let large = filled(&stream, 32 * MIB, 9);
    assert_eq!((second.span(), fourth.span()), spans);
    assert!(holds(&stream, &second, 1) && holds(&stream, &fourth, 3) && holds(&stream, &large, 9));
    assert_eq!(rig.device.usage().remapped_bytes, 32 * MIB);
}

#[test]
fn pages_stay_where_they_are_without_pressure() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let _survivors = two_stranded_holes(&stream);
    stream.synchronize().unwrap();
    let _large = stream.alloc(32 * MIB).unwrap();
    assert_eq!(rig.device.calls_of(Call::Unmap), 0);
}

#[test]
fn holes_in_one_segment_are_reported_and_separate_segments_are_released() {
    let rig = Rig::with(device().capacity(64 * MIB).virtual_memory(false), |heap| heap.growth_unit(64 * MIB));
    let [stream] = rig.streams();
    let _survivors = two_stranded_holes(&stream);
    let error = figures(stream.alloc(32 * MIB));
    assert_eq!((error.cause, error.free_bytes, error.largest_hole_bytes), (Cause::Full, 32 * MIB, 16 * MIB));
    assert!(error.to_string().contains("largest hole has 16.0 MiB"), "{error}");

    let rig = Rig::with(device().capacity(64 * MIB).virtual_memory(false), |heap| heap.growth_unit(16 * MIB));
    let [stream] = rig.streams();
    let [second, fourth] = two_stranded_holes(&stream);
    let _large = filled(&stream, 32 * MIB, 9);
    assert!(holds(&stream, &second, 1) && holds(&stream, &fourth, 3));
}

#[test]
fn an_initial_reservation_does_not_make_the_budget_unreachable() {
    for virtual_memory in [true, false] {
        let device = device().virtual_memory(virtual_memory);
        let rig = Rig::with(device, |heap| heap.budget(64 * MIB).initial_reservation(16 * MIB));
        assert_eq!(rig.device.usage().reserved_bytes, 16 * MIB);
        rig.stream().unwrap().alloc(64 * MIB).unwrap();
    }
}

#[test]
fn an_initial_reservation_serves_all_sizes_as_one_best_fit() {
    for virtual_memory in [true, false] {
        let rig =
            Rig::with(device().virtual_memory(virtual_memory), |heap| heap.initial_reservation(64 * MIB));
        let [stream] = rig.streams();
        let calls = rig.device.calls();
        let small = stream.alloc(4 * KIB).unwrap();
        for mib in [8, 16, 24, 63] {
            assert_eq!(stream.alloc(mib * MIB).unwrap().address(), small.address() + 4 * KIB);
        }
        assert_eq!(rig.device.calls(), calls);
    }
}

#[test]
fn small_programs_reserve_little_and_growth_takes_few_segments() {
    for virtual_memory in [true, false] {
        let rigs: Vec<_> = (0..20).map(|_| Rig::new(device().virtual_memory(virtual_memory))).collect();
        for rig in &rigs {
            let [stream] = rig.streams();
            assert_eq!(rig.device.usage().reserved_bytes, 0);
            let _buffer = stream.alloc(4 * KIB).unwrap();
            assert_eq!(rig.device.usage().reserved_bytes, 2 * MIB);
        }
        let _gib = allocate(&rigs[0].stream().unwrap(), 1024, MIB);
        assert!(rigs[0].device.calls_of(Call::AllocateSegment) < 100);
        assert!(rigs[0].device.usage().reserved_bytes < GIB + GIB / 10);
    }
}

#[test]
fn small_blocks_that_live_long_do_not_pin_large_holes() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let mut losses = Vec::new();
    for step in 0..40 {
        let _activations = allocate(&stream, 3, (100 + 5 * step) * MIB);
        losses.push(stream.alloc(4).unwrap());
    }
    assert!(rig.device.usage().peak_reserved_bytes <= rig.stats().peak_live_bytes + 4 * MIB);
}

#[test]
fn streams_that_grow_side_by_side_do_not_cut_up_each_others_holes() {
    let rig = Rig::new(device());
    let streams = rig.streams::<3>();
    let _stalls = streams.each_ref().map(|stream| rig.device.stall(stream.handle()));
    streams.iter().for_each(|stream| rig.device.launch(stream.handle(), &[], &[]));
    for mib in (16..=160).step_by(16) {
        let _batch = [(); 2].map(|()| streams.each_ref().map(|stream| stream.alloc(mib * MIB).unwrap()));
    }
    assert_eq!(rig.device.usage().peak_reserved_bytes, rig.stats().peak_live_bytes);
}

#[test]
fn a_stream_extends_the_memory_that_another_has_finished_with() {
    let rig = Rig::new(device());
    let [warm_up, main] = rig.streams();
    drop(warm_up.alloc(100 * MIB));
    drop(main.alloc(120 * MIB));
    assert_eq!(rig.device.usage().peak_reserved_bytes, 120 * MIB);
}

#[test]
fn trim_gives_back_all_but_the_memory_under_live_blocks() {
    for virtual_memory in [true, false] {
        let rig = Rig::new(device().virtual_memory(virtual_memory));
        let [stream] = rig.streams();
        let stall = rig.device.stall(stream.handle());
        let [second, fourth] = two_stranded_holes(&stream);
        assert_eq!(rig.trim(), Ok(0));
        stall.resume();
        rig.synchronize().unwrap();
        assert_eq!(rig.trim(), Ok(32 * MIB));
        assert!(holds(&stream, &second, 1));
        drop((second, fourth));
        rig.synchronize().unwrap();
        assert_eq!(rig.trim(), Ok(32 * MIB));
        let outstanding = rig.device.outstanding();
        assert_eq!((outstanding.pages, outstanding.ranges, outstanding.segments), (0, 0, 0));
    }
}

#[test]
fn more_ranges_are_added_when_the_device_limits_their_size() {
    let rig = Rig::new(device().capacity(64 * MIB).max_range_size(16 * MIB).max_segment_size(16 * MIB));
    let [stream] = rig.streams();
    let _blocks = allocate(&stream, 5, 12 * MIB);
    assert_eq!(rig.device.outstanding().ranges, 5);
    assert_eq!(figures(stream.alloc(18 * MIB)).cause, Cause::NeverFits);
}

#[test]
fn a_limit_on_the_count_of_segments_does_not_make_the_budget_unreachable() {
    let rig = Rig::new(device().capacity(GIB).virtual_memory(false).max_segments(8));
    allocate(&rig.stream().unwrap(), 1024, MIB);
}

#[test]
fn a_full_heap_says_where_its_memory_is_and_goes_on_working() {
    let rig = Rig::new(device().capacity(64 * MIB));
    let [stream] = rig.streams();
    let _live = stream.alloc(39 * MIB - 1).unwrap();
    let error = figures(stream.alloc(48 * MIB));
    assert_eq!((error.cause, error.requested_bytes, error.live_bytes), (Cause::Full, 48 * MIB, 39 * MIB - 1));
    assert_eq!((error.padding_bytes, error.stranded_bytes, error.free_bytes), (1, MIB, 24 * MIB));
    assert!(error.steps_tried.contains(&RecoveryStep::MoveIdle));
    stream.alloc(25 * MIB).unwrap();
}

#[test]
fn the_same_calls_give_the_same_addresses() {
    let addresses = || {
        let rig = Rig::new(device().capacity(64 * MIB).reorder(5));
        let (streams, mut rng) = (rig.streams::<3>(), fastrand::Rng::with_seed(1));
        let mut live = std::collections::VecDeque::new();
        let addresses = (0..500).map(|_| {
            let buffer = streams[rng.usize(..3)].alloc(rng.u64(1..6 * MIB)).unwrap();
            rig.read(&streams[rng.usize(..3)], &buffer);
            rig.device.advance();
            live.push_front(buffer);
            live.truncate(6);
            live[0].address()
        });
        addresses.collect::<Vec<_>>()
    };
    assert_eq!(addresses(), addresses());
}

#[test]
fn a_driver_with_no_memory_for_a_mapping_is_out_of_memory_with_figures() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    (0..8).for_each(|_| rig.device.fail_next(Call::Map, BackendError::OutOfMemory));
    assert_eq!(figures(stream.alloc(64 * MIB)).cause, Cause::DriverRefused);
    assert_eq!(rig.device.usage().reserved_bytes, 0);
}
