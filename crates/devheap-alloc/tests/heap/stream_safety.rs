//! Memory passes between streams as early as is safe, and no earlier.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use devheap::backend::DeviceBackend;
use devheap::sim::Call;
use devheap::{Cause, StreamOptions};

use crate::rig::*;

#[test]
fn a_request_succeeds_once_another_streams_pending_free_can_serve_it() {
    for (virtual_memory, may_block) in [(false, false), (false, true), (true, false), (true, true)] {
        let device = device().capacity(64 * MIB).virtual_memory(virtual_memory);
        let rig = Rig::with(device, |heap| heap.growth_unit(64 * MIB));
        let (a, b) =
            (rig.stream().unwrap(), rig.stream_with(StreamOptions::new().may_block(may_block)).unwrap());
        let _kept = a.alloc(16 * MIB).unwrap();
        let stall = rig.device.stall(b.handle());
        let mut used = a.alloc(48 * MIB).unwrap();
        b.fill(&mut used, 1).unwrap();
        drop(used);
        let again = std::thread::scope(|scope| {
            scope.spawn(|| {
                // Only once the heap has begun to wait, on the device or on the host.
                while rig.stats().stream_waits == 0 && rig.stats().host_waits == 0 {
                    std::thread::yield_now();
                }
                stall.resume();
            });
            filled(&a, 48 * MIB, 2)
        });
        assert!(holds(&a, &again, 2));
        assert_eq!(rig.stats().out_of_memory_errors, 0);
        assert_eq!(rig.stats().host_waits > 0, may_block);
    }
}

#[test]
fn frees_do_not_pile_up_when_the_callers_waits_already_order_them() {
    for by_hand in [false, true] {
        let rig = Rig::new(device());
        let [a, b] = rig.streams();
        let _stalls = [&a, &b].map(|stream| rig.device.stall(stream.handle()));
        for _ in 0..100 {
            let buffer = a.alloc(64 * MIB).unwrap();
            b.wait_for(&a).unwrap();
            if by_hand {
                buffer.record_use(&b).unwrap();
                rig.write_raw(&b, &buffer);
            } else {
                rig.read(&b, &buffer);
            }
            a.wait_for(&b).unwrap();
        }
        assert!(rig.device.usage().peak_reserved_bytes <= 128 * MIB);
        assert_eq!((rig.stats().host_waits, rig.device.calls_of(Call::WaitOnHost)), (0, 0));
    }
}

#[test]
fn a_stream_that_was_used_once_keeps_nothing_from_the_others() {
    for (virtual_memory, idle_queries) in [(true, true), (false, true), (true, false)] {
        let rig = Rig::new(device().virtual_memory(virtual_memory).idle_queries(idle_queries));
        let [a, b] = rig.streams();
        rig.write_raw(&b, &b.alloc(512 * MIB).unwrap());
        if idle_queries {
            rig.device.drain()
        } else {
            b.synchronize().unwrap()
        }
        let before = rig.device.usage();
        rig.write_raw(&a, &a.alloc(512 * MIB).unwrap());
        assert_eq!((rig.device.usage(), before.reserved_bytes), (before, 512 * MIB));
    }
}

#[test]
fn a_dropped_buffer_is_not_reused_while_a_side_stream_copies_it() {
    for (start, capacity) in [(0, GIB), (4 * KIB, GIB), (0, 8 * MIB), (4 * KIB, 8 * MIB)] {
        let rig = Rig::new(device().capacity(capacity));
        let [a, b] = rig.streams();
        let buffer = filled(&a, 8 * MIB, 0x11);
        let stall = rig.device.stall(b.handle());
        let ticket =
            b.download(&buffer.view(start..).unwrap(), rig.pinned(8 * MIB - start).unwrap()).unwrap();
        drop(buffer);
        let next = filled(&a, 8 * MIB, 0x22);
        rig.device.drain();
        stall.resume();
        assert!(ticket.wait().unwrap().iter().all(|&byte| byte == 0x11));
        assert!(holds(&a, &next, 0x22));
    }
}

#[test]
fn recording_a_view_protects_its_owner_for_work_queued_after_the_call_too() {
    let rig = Rig::new(device());
    let [a, b] = rig.streams();
    let _stall = rig.device.stall(b.handle());
    let buffer = a.alloc(8 * MIB).unwrap();
    let address = buffer.address();
    buffer.view(4 * KIB..).unwrap().record_use(&b).unwrap();
    a.wait_for(&b).unwrap();
    rig.write_raw(&b, &buffer);
    drop(buffer);
    assert!(!overlap(&filled(&a, 8 * MIB, 0), address, 8 * MIB));
}

#[test]
fn a_stream_may_be_gone_before_a_buffer_that_it_used() {
    for (allocated_on_b, capacity) in [(false, GIB), (true, GIB), (false, 4 * MIB), (true, 4 * MIB)] {
        let rig = Rig::new(device().capacity(capacity));
        let [a, b] = rig.streams();
        let _stall = rig.device.stall(b.handle());
        let buffer = if allocated_on_b { &b } else { &a }.alloc(4 * MIB).unwrap();
        buffer.record_use(&b).unwrap();
        rig.write_raw(&b, &buffer);
        let handle = b.handle();
        drop(b);
        let c = rig.stream().unwrap();
        assert_eq!(c.handle(), handle);
        drop(buffer);
        filled(&c, 4 * MIB, 2);
    }
}

#[test]
fn the_first_use_on_another_stream_waits_for_the_bytes_former_owner() {
    let rig = Rig::new(device());
    let [a, b] = rig.streams();
    let stall = rig.device.stall(a.handle());
    let former = filled(&a, 4 * MIB, 1).address();
    let mut buffer = a.alloc(4 * MIB).unwrap();
    assert_eq!(buffer.address(), former);
    b.fill(&mut buffer, 2).unwrap();
    rig.device.drain();
    stall.resume();
    assert!(holds(&a, &buffer, 2));
}

#[test]
fn readers_wait_once_for_the_writer_and_the_next_writer_waits_for_them_all() {
    let rig = Rig::new(device());
    let [a, b, c] = rig.streams();
    let _stall = rig.device.stall(a.handle());
    let mut buffer = filled(&a, MIB, 1);
    for reader in [&a, &b, &c, &b, &c] {
        rig.read(reader, &buffer);
    }
    assert_eq!(rig.stats().stream_waits, 2);
    a.fill(&mut buffer, 2).unwrap();
    assert_eq!(rig.stats().stream_waits, 4);
}

#[test]
fn work_that_was_queued_before_a_panic_in_submit_is_protected() {
    let rig = Rig::new(device());
    let [a, b] = rig.streams();
    let buffer = a.alloc(4 * MIB).unwrap();
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        b.submit(&[&buffer], &mut [], |job| {
            rig.device.launch(job.stream(), job.reads(), &[]);
            std::panic::resume_unwind(Box::new(()));
        })
    }));
    assert!(panicked.is_err());
    drop(buffer);
    filled(&a, 4 * MIB, 0);
}

#[test]
fn a_marker_recorded_during_submit_does_not_cover_its_work() {
    let rig = Rig::new(device());
    let [a, b] = rig.streams();
    let buffer = a.alloc(4 * MIB).unwrap();
    let queue = |job: &devheap::Job<'_>| {
        a.wait_for(&b).unwrap();
        rig.device.launch(job.stream(), job.reads(), &[]);
    };
    b.submit(&[&buffer], &mut [], queue).unwrap();
    drop(buffer);
    filled(&a, 4 * MIB, 0);
}

#[test]
fn no_stream_is_tied_to_one_that_may_block_not_even_through_a_third() {
    for through_a_third in [false, true] {
        let rig = Rig::with(device().capacity(8 * MIB), |heap| heap.wait_limit(Duration::from_millis(5)));
        let [a, third] = rig.streams();
        let collective = rig.stream_with(StreamOptions::new().may_block(true)).unwrap();
        let _stall = rig.device.stall(collective.handle());
        rig.device.launch(collective.handle(), &[], &[]);
        third.wait_for(&collective).unwrap();
        let holder = if through_a_third { &third } else { &collective };
        filled(holder, 8 * MIB, 1);
        let error = figures(a.alloc(8 * MIB));
        assert_eq!((error.cause, error.pending[0].stream), (Cause::PendingWork, holder.id()));
        assert_eq!((error.pending_bytes, rig.stats().stream_waits), (8 * MIB, 1));
    }
}

#[test]
fn a_stalled_stream_does_not_hold_up_a_wait_that_another_can_end() {
    let rig = Rig::new(device().capacity(16 * MIB));
    let may_block = || rig.stream_with(StreamOptions::new().may_block(true)).unwrap();
    let (stalled, busy, a) = (may_block(), may_block(), rig.stream().unwrap());
    let _stall = rig.device.stall(stalled.handle());
    drop((filled(&stalled, 8 * MIB, 1), filled(&busy, 8 * MIB, 2)));
    filled(&a, 8 * MIB, 3);
}

#[test]
fn a_marker_at_every_free_keeps_later_work_from_holding_the_memory() {
    let rig = Rig::new(device());
    let (a, b) =
        (rig.stream().unwrap(), rig.stream_with(StreamOptions::new().marker_at_every_free(true)).unwrap());
    let address = filled(&b, 8 * MIB, 1).address();
    rig.device.drain();
    let _stall = rig.device.stall(b.handle());
    rig.device.launch(b.handle(), &[], &[]);
    assert_eq!(filled(&a, 8 * MIB, 2).address(), address);
}

#[test]
fn streams_may_come_and_go_without_limit() {
    let rig = Rig::new(device());
    for _ in 0..5000 {
        filled(&rig.stream().unwrap(), KIB, 1);
        rig.device.advance();
    }
    // Work takes 64 ticks, and each stream that is still busy may hold a page.
    assert!(rig.stats().peak_reserved_bytes <= 65 * 2 * MIB);
}

#[test]
fn a_busy_stream_cannot_keep_its_holes_pending_for_ever() {
    let device = devheap::host::HostDevice::builder().capacity(256 * MIB).build().unwrap();
    let heap = devheap::Heap::builder(device.clone()).wait_limit(Duration::from_secs(20)).build().unwrap();
    let (busy, other) = (heap.stream().unwrap(), heap.stream().unwrap());
    let [low, _divider, high] = [126, 2, 128].map(|mib| busy.alloc(mib * MIB).unwrap());
    let mut holds = vec![device.hold(busy.handle()).unwrap()];
    drop((low, high));
    std::thread::scope(|scope| {
        let request = scope.spawn(|| other.alloc(200 * MIB));
        // The stream always has newer work, and keeps freeing next to both holes.
        while !request.is_finished() {
            holds.push(device.hold(busy.handle()).unwrap());
            drop([20, 20].map(|mib| busy.alloc(mib * MIB)));
            holds.remove(0).release();
            std::thread::sleep(Duration::from_millis(5));
        }
        holds.clear();
        request.join().unwrap().unwrap();
    });
}

#[test]
fn a_small_free_on_a_blocked_stream_does_not_take_idle_memory_with_it() {
    let rig =
        Rig::with(device().capacity(GIB), |heap| heap.initial_reservation(GIB).wait_limit(Duration::ZERO));
    let (a, collective) =
        (rig.stream().unwrap(), rig.stream_with(StreamOptions::new().may_block(true)).unwrap());
    let _stall = rig.device.stall(collective.handle());
    filled(&collective, 256, 1);
    a.alloc(GIB / 2).unwrap();
}

#[test]
fn a_use_waits_for_earlier_work_and_not_for_blocking_work_queued_after_it() {
    for writer_may_block in [false, true] {
        let rig = Rig::new(device());
        let collective = rig.stream_with(StreamOptions::new().may_block(true)).unwrap();
        let [ordinary, reader] = rig.streams();
        let writer = if writer_may_block { &collective } else { &ordinary };
        let (written, fresh) = (filled(writer, MIB, 1), writer.alloc(4 * MIB).unwrap());
        rig.device.drain();
        let _stall = rig.device.stall(collective.handle());
        collective.submit(&[], &mut [], |job| rig.device.launch(job.stream(), &[], &[])).unwrap();
        ordinary.wait_for(&collective).unwrap();
        rig.read(&reader, &fresh);
        let ticket = reader.download(&written, rig.pinned(MIB).unwrap()).unwrap();
        rig.device.drain();
        assert_eq!(ticket.is_done(), Ok(true));
    }
}

#[test]
fn the_host_waits_a_few_times_for_many_markers() {
    let rig = Rig::new(device().capacity(8 * MIB));
    let (a, b) = (rig.stream().unwrap(), rig.stream_with(StreamOptions::new().may_block(true)).unwrap());
    drop(
        (0..2048)
            .map(|_| a.alloc(4 * KIB).unwrap())
            .inspect(|buffer| rig.read(&b, buffer))
            .collect::<Vec<_>>(),
    );
    a.alloc(8 * MIB).unwrap();
    assert!((1..20).contains(&rig.stats().host_waits));
}

#[test]
fn a_stream_that_keeps_its_memory_gives_it_up_only_behind_all_work() {
    for virtual_memory in [false, true] {
        let rig = Rig::with(device().virtual_memory(virtual_memory), |heap| heap.budget(64 * MIB));
        let [home, user, other] =
            [(); 3].map(|()| rig.stream_with(StreamOptions::new().keeps_its_memory(true)).unwrap());
        let buffer = home.alloc(32 * MIB).unwrap();
        let address = buffer.address();
        rig.write_raw(&user, &buffer);
        drop(buffer);

        let beside = filled(&other, 32 * MIB, 1);
        assert!(!overlap(&beside, address, 32 * MIB));
        assert_eq!(rig.stats().host_waits, 0);
        // The simulator reports a hazard if this is not behind the use that the heap never heard of.
        assert!(holds(&other, &filled(&other, 32 * MIB, 2), 2));
    }
}

#[test]
fn no_drop_waits_for_the_device_on_a_stream_that_keeps_its_memory() {
    use devheap::{Release, Strategy};
    for (strategy, release) in [(Strategy::PassThrough, Release::OnTrim), (Strategy::Grow, Release::AtOnce)] {
        let rig = Rig::with(device(), |heap| heap.strategy(strategy).release(release));
        let stream = rig.stream_with(devheap::StreamOptions::new().keeps_its_memory(true)).unwrap();
        for _ in 0..3 {
            drop(stream.alloc(4 * MIB).unwrap());
            rig.device.drain();
        }
        assert_eq!(rig.stats().host_waits, 0);
        rig.trim().unwrap();
        assert_eq!((rig.stats().host_waits, rig.stats().reserved_bytes), (1, 0));
    }
}

#[test]
fn the_cache_of_a_stream_that_keeps_its_memory_makes_room_at_the_budget() {
    use devheap::{LruLimits, Rounding, Strategy};
    let strategy = Strategy::Lru(LruLimits::blocks(4), Rounding::Exact);
    let rig = Rig::with(device(), |heap| heap.strategy(strategy).budget(64 * MIB));
    let stream = rig.stream_with(devheap::StreamOptions::new().keeps_its_memory(true)).unwrap();
    drop(stream.alloc(48 * MIB).unwrap());
    rig.device.drain();
    assert_eq!(stream.alloc(32 * MIB).unwrap().len(), 32 * MIB);
}
