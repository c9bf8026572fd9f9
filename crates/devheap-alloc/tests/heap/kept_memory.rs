//! Streams that keep their memory, as PyTorch's do, and the wait for the whole device that frees it.

use std::sync::mpsc;
use std::time::Duration;

use devheap::host::HostJobExt;
use devheap::sim::Call;
use devheap::{
    AllocOptions, Cause, Error, LruLimits, PoolOptions, Release, Reservation, Result, Rounding, Strategy,
    Stream, StreamOptions, builder,
};

use crate::rig::*;

const SHORT: Duration = Duration::from_millis(10);

/// Holds up a host stream until the returned function is called, which tells whether that was in time.
fn stall(stream: &Stream) -> impl FnOnce() -> bool + Send + use<> {
    let ((open, gate), (tell, told)) = (mpsc::channel(), mpsc::channel());
    let wait = move || _ = tell.send(gate.recv_timeout(PATIENCE).is_ok());
    stream.submit(&[], &mut [], |job| job.host_launch(move |_, _| wait())).unwrap().unwrap();
    move || open.send(()).is_ok() && told.recv().unwrap()
}

fn lru() -> Strategy {
    Strategy::Lru(LruLimits::blocks(8), Rounding::Exact)
}

fn device_waits(rig: &Rig) -> u64 {
    rig.device.calls_of(Call::SynchronizeUnknownStreams)
}

fn blocking_calls(rig: &Rig) -> u64 {
    device_waits(rig) + rig.device.calls_of(Call::WaitOnHost) + rig.device.calls_of(Call::Synchronize)
}

/// Frees a buffer that a stream which the heap never heard of is still writing.
fn free_in_use(rig: &Rig, keeper: &Stream, len: u64) {
    let buffer = keeper.alloc(len).unwrap();
    rig.device.launch(rig.device.unknown_stream(), &[], buffer.span().as_slice());
}

#[test]
fn a_buffer_that_outlives_its_stream_comes_back() -> Result<()> {
    let heap = builder("sim").unwrap().budget(64 * MIB).build()?;
    let other = heap.stream()?;
    let buffer = heap.stream_with(StreamOptions::new().keeps_its_memory(true))?.alloc(48 * MIB)?;
    heap.synchronize()?;
    heap.trim()?;
    drop(buffer);
    assert_eq!(other.alloc(32 * MIB)?.len(), 32 * MIB);
    heap.check()
}

#[test]
fn a_buffer_that_outlives_its_stream_is_still_kept_from_the_streams_after_it() {
    for virtual_memory in [true, false] {
        let rig = Rig::new(device().capacity(64 * MIB).virtual_memory(virtual_memory));
        let buffer = rig.stream_with(like_pytorch()).unwrap().alloc(48 * MIB).unwrap();
        rig.synchronize().unwrap();
        rig.trim().unwrap();
        let successor = rig.stream_with(like_pytorch()).unwrap();
        rig.device.launch(rig.device.unknown_stream(), &[], buffer.span().as_slice());
        drop(buffer);
        rig.write_raw(&successor, &successor.alloc(32 * MIB).unwrap());
    }
}

#[test]
fn a_new_stream_does_not_inherit_what_a_dropped_one_kept() {
    for strategy in [Strategy::Grow, lru()] {
        for (options, is_pending) in
            [(like_pytorch(), false), (like_pytorch(), true), (StreamOptions::new(), true)]
        {
            let rig = Rig::with(device(), |heap| heap.strategy(strategy));
            let ([reader], keeper) = (rig.streams(), rig.stream_with(like_pytorch()).unwrap());
            let buffer = keeper.alloc(4 * MIB).unwrap();
            rig.device.launch(rig.device.unknown_stream(), &[], buffer.span().as_slice());
            if is_pending {
                buffer.record_use(&reader).unwrap();
            }
            drop((buffer, keeper));
            rig.synchronize().unwrap();
            let successor = rig.stream_with(options).unwrap();
            rig.write_raw(&successor, &successor.alloc(4 * MIB).unwrap());
        }
    }
}

#[test]
fn any_number_of_streams_can_keep_memory_one_after_the_other() {
    let rig = Rig::new(device().contents(false).page_size(4 * KIB));
    let mut others: Vec<_> = std::iter::from_fn(|| rig.stream().ok()).collect();
    others.truncate(others.len() - 4);
    for _ in 0..12 {
        free_in_use(&rig, &rig.stream_with(like_pytorch()).unwrap(), 4 * KIB);
    }
    assert_eq!(device_waits(&rig), 2, "the heap waits only when it has no room for another stream");
}

#[test]
fn dropping_the_heap_waits_for_the_device_only_if_a_stream_kept_memory() {
    for (options, waits) in [(like_pytorch(), 1), (StreamOptions::new(), 0)] {
        let rig = Rig::new(device());
        drop(rig.stream_with(options).unwrap().alloc(MIB).unwrap());
        let device = rig.device.clone();
        drop(rig);
        assert_eq!(device.calls_of(Call::SynchronizeUnknownStreams), waits);
    }
}

#[test]
fn a_drop_returns_while_another_thread_waits_for_the_device() -> Result<()> {
    let heap = builder("host").unwrap().budget(64 * MIB).build()?;
    let [first, second, stalled] = [(); 3].map(|()| heap.stream_with(like_pytorch()).unwrap());
    let small = second.alloc(256)?;
    drop(first.alloc(48 * MIB)?);
    let release = stall(&stalled);
    let other = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(200));
        drop(small);
        release()
    });
    second.alloc(48 * MIB)?;
    assert!(other.join().unwrap());
    Ok(())
}

#[test]
fn a_request_far_below_the_budget_waits_for_nothing() -> Result<()> {
    let heap = builder("host").unwrap().budget(1024 * MIB).build()?;
    let (stream, stalled) = (heap.stream()?, heap.stream_with(like_pytorch())?);
    drop(heap.stream_with(like_pytorch())?.alloc(2 * MIB)?);
    let release = stall(&stalled);
    stream.alloc(8 * MIB)?;
    assert!(release());
    Ok(())
}

#[test]
fn the_cache_respects_a_stream_that_keeps_its_memory() -> Result<()> {
    let heap = builder("sim").unwrap().strategy(lru()).build()?;
    let keeper = heap.stream_with(like_pytorch())?;
    let address = keeper.alloc(4 * MIB)?.address();
    keeper.synchronize()?;
    assert_ne!(heap.stream()?.alloc(4 * MIB)?.address(), address);
    Ok(())
}

#[test]
fn one_trim_waits_for_the_device_once_however_many_streams_kept_memory() {
    let at_once = (Strategy::Grow, Release::AtOnce);
    let on_trim = [Strategy::Grow, lru(), Strategy::PassThrough].map(|strategy| (strategy, Release::OnTrim));
    for (strategy, release) in on_trim.into_iter().chain([at_once]) {
        for virtual_memory in [true, false] {
            let case = format!("{strategy:?}, {release:?}, virtual memory: {virtual_memory}");
            let rig = Rig::with(device().virtual_memory(virtual_memory), |heap| {
                heap.strategy(strategy).release(release)
            });
            let mut keepers = Vec::from([(); 6].map(|()| rig.stream_with(like_pytorch()).unwrap()));
            for keeper in &keepers {
                free_in_use(&rig, keeper, 4 * MIB);
                drop(keeper.alloc(512).unwrap());
            }
            keepers.truncate(3);
            rig.synchronize().unwrap();
            assert_eq!(device_waits(&rig), 0, "{case}");

            let reserved = rig.stats().reserved_bytes;
            assert_eq!((rig.trim(), device_waits(&rig)), (Ok(reserved), 1), "{case}");
            assert_eq!((rig.trim(), device_waits(&rig)), (Ok(0), 1), "{case}");
        }
    }
}

#[test]
fn a_trim_that_can_free_nothing_does_not_wait() {
    let fixed = Strategy::Fixed(Reservation::Bytes(16 * MIB));
    for virtual_memory in [true, false] {
        // What was freed shares its page or segment with a live buffer, or is part of a fixed reservation.
        for (strategy, len) in [(Strategy::Grow, 512), (fixed, 4 * MIB)] {
            let rig = Rig::with(device().virtual_memory(virtual_memory), |heap| heap.strategy(strategy));
            let keeper = rig.stream_with(like_pytorch()).unwrap();
            let _live = keeper.alloc(len).unwrap();
            drop(filled(&keeper, len, 1));
            assert_eq!((rig.trim(), blocking_calls(&rig)), (Ok(0), 0), "{strategy:?}, {virtual_memory}");
        }
    }
}

#[test]
fn beginning_a_capture_does_not_wait() {
    for virtual_memory in [true, false] {
        let rig = Rig::new(device().virtual_memory(virtual_memory));
        let [captured, other, dropped] = [(); 3].map(|()| rig.stream_with(like_pytorch()).unwrap());
        [&captured, &other, &dropped].into_iter().for_each(|stream| drop(filled(stream, 4 * MIB, 1)));
        drop(dropped);
        crate::graphs::capture(&rig, &captured, &rig.graph_pool().unwrap(), |_| {
            assert_eq!(blocking_calls(&rig), 0);
        });
    }
}

#[test]
fn every_request_that_waits_for_the_device_keeps_the_wait_limit() {
    type Request = fn(&Stream) -> Result<()>;
    let requests: [(&str, Request); 6] = [
        ("a buffer", |stream| stream.alloc(48 * MIB).map(drop)),
        ("a group", |stream| stream.alloc_group(&[24 * MIB; 2]).map(drop)),
        ("an export", |stream| stream.alloc_with(48 * MIB, &AllocOptions::new().exportable(true)).map(drop)),
        ("a growable buffer", |stream| stream.alloc_growable(MIB, 48 * MIB)?.grow(48 * MIB)),
        ("a pool", |stream| stream.heap().pool(PoolOptions::new("cache").reserve(48 * MIB)).map(drop)),
        ("a graph pool", |stream| stream.heap().graph_pool()?.reserve(48 * MIB)),
    ];
    for (name, request) in requests {
        for is_known in [true, false] {
            let rig = Rig::with(device().capacity(64 * MIB), |heap| heap.wait_limit(SHORT));
            let [keeper, stream, bystander] = [(); 3].map(|()| rig.stream_with(like_pytorch()).unwrap());
            let stalled = if is_known { bystander.handle() } else { rig.device.unknown_stream() };
            let stall = rig.device.stall(stalled);
            rig.device.launch(stalled, &[], keeper.alloc(48 * MIB).unwrap().span().as_slice());
            let error = figures(returns_despite(stall, || request(&stream)));
            assert_eq!(error.cause, Cause::PendingWork, "{name}, on a known stream: {is_known}");
            assert!(error.pending_bytes >= 48 * MIB, "{name}: {error}");
            once_work_has_ended(|| request(&stream));
        }
    }
}

#[test]
fn a_trim_and_a_lower_budget_keep_the_wait_limit() {
    let rig = Rig::with(device(), |heap| heap.wait_limit(SHORT).budget(64 * MIB));
    let keeper = rig.stream_with(like_pytorch()).unwrap();
    let stall = rig.device.stall(rig.device.unknown_stream());
    free_in_use(&rig, &keeper, 48 * MIB);
    let (trimmed, lowered) = returns_despite(stall, || (rig.trim(), rig.set_budget(16 * MIB)));
    assert_eq!(trimmed, Ok(0));
    assert!(lowered.is_err());
    assert_eq!((rig.budget(), rig.stats().reserved_bytes), (64 * MIB, 48 * MIB));
}

#[test]
fn a_mark_that_takes_up_a_plan_keeps_the_wait_limit() {
    let rig = Rig::with(device(), |heap| heap.wait_limit(SHORT).learn(true));
    let keeper = rig.stream_with(like_pytorch()).unwrap();
    let stall = rig.device.stall(rig.device.unknown_stream());
    rig.device.launch(rig.device.unknown_stream(), &[], &[]);
    returns_despite(stall, || {
        for _ in 0..8 {
            drop([4, 12, 8].map(|mib| keeper.alloc(mib * MIB).unwrap()));
            rig.mark_step();
        }
    });
    assert!(device_waits(&rig) > 0);
}

#[test]
fn a_wait_that_ran_out_of_time_does_not_cover_what_is_freed_later() {
    let rig = Rig::with(device().capacity(64 * MIB), |heap| heap.wait_limit(SHORT));
    let [first, second, stream] = [(); 3].map(|()| rig.stream_with(like_pytorch()).unwrap());
    let (late, stall) = (second.alloc(32 * MIB).unwrap(), rig.device.stall(rig.device.unknown_stream()));
    free_in_use(&rig, &first, 32 * MIB);
    returns_despite(stall, || {
        assert_eq!(figures(stream.alloc(32 * MIB)).cause, Cause::PendingWork);
        rig.device.launch(rig.device.unknown_stream(), &[], late.span().as_slice());
        drop(late);
    });
    rig.write_raw(&stream, &once_work_has_ended(|| stream.alloc(64 * MIB)));
}

#[test]
fn a_wait_for_the_device_does_not_cover_what_is_freed_during_it() {
    let rig = Rig::new(device());
    let [keeper, user] = [(); 2].map(|()| rig.stream_with(like_pytorch()).unwrap());
    let [early, late] = [(); 2].map(|()| keeper.alloc(8 * MIB).unwrap());
    drop(early);
    let trimmed = rig.while_held(
        Call::SynchronizeUnknownStreams,
        || rig.trim(),
        || {
            rig.write_raw(&user, &late);
            drop(late);
        },
    );
    assert!(trimmed.unwrap() >= 8 * MIB);
    rig.write_raw(&user, &user.alloc(16 * MIB).unwrap());
}

/// Repeats a request that a busy machine may keep from meeting its short wait limit.
fn once_work_has_ended<T>(request: impl Fn() -> Result<T>) -> T {
    let is_pending =
        |result: &Result<T>| matches!(result, Err(Error::OutOfMemory(it)) if it.cause == Cause::PendingWork);
    (0..1000).map(|_| request()).find(|result| !is_pending(result)).expect("the work has ended").unwrap()
}
