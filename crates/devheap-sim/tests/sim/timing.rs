use std::thread;
use std::time::Duration;

use devheap_backend::{BackendError, DeviceBackend};
use devheap_sim::{Call, SimDevice};

use crate::rig::Rig;

#[test]
fn work_ends_64_ticks_after_it_was_queued() {
    let rig = Rig::new();
    rig.tick(10);
    rig.write(rig.a, rig.block());
    rig.tick(5);
    let marker = rig.mark(rig.b);
    let ended = || (unsafe { rig.is_idle(rig.a) }.unwrap(), rig.passed(marker));
    for (ticks, expected) in [(58, (false, false)), (1, (true, false)), (4, (true, false)), (1, (true, true))]
    {
        rig.tick(ticks);
        assert_eq!(ended(), expected);
    }
}

#[test]
fn polling_ends_only_where_queries_advance_the_clock() {
    for (advances, polls) in [(true, Some(64)), (false, None)] {
        let rig = Rig::on(SimDevice::builder().queries_advance_clock(advances));
        let marker = rig.mark(rig.a);
        assert_eq!((1..1000).find(|_| rig.passed(marker)), polls);
    }
}

#[test]
fn a_host_wait_ends_what_it_depends_on_and_no_more() {
    let rig = Rig::new();
    let (unrelated, needed) = (rig.mark(rig.stream()), rig.mark(rig.a));
    rig.order(rig.a, rig.b);
    let (later, awaited, behind) = (rig.mark(rig.a), rig.mark(rig.b), rig.mark(rig.b));
    assert!(unsafe { rig.wait_on_host(awaited, None) }.unwrap());
    assert_eq!(
        [needed, unrelated, later, behind].map(|marker| rig.passed(marker)),
        [true, false, false, false]
    );
}

#[test]
fn a_stall_holds_unfinished_work_and_whatever_waits_for_it() {
    let rig = Rig::new();
    let finished = rig.mark(rig.a);
    rig.tick(64);
    let earlier = rig.mark(rig.a);
    let stalls = [rig.stall(rig.a), rig.stall(rig.a)];
    rig.order(rig.a, rig.b);
    let markers = [finished, earlier, rig.mark(rig.b), rig.mark(rig.stream())];
    for stall in stalls {
        rig.tick(1000);
        rig.drain();
        assert_eq!(markers.map(|marker| rig.passed(marker)), [true, false, false, true]);
        assert!(!unsafe { rig.wait_on_host(markers[2], Some(Duration::from_millis(1))) }.unwrap());
        stall.resume();
    }
    assert_eq!(markers.map(|marker| rig.passed(marker)), [true; 4]);
}

#[test]
fn a_stall_stays_with_its_stream_when_the_handle_is_reissued() {
    let rig = Rig::new();
    let (stall, held) = (rig.stall(rig.b), rig.mark(rig.b));
    unsafe { rig.release_stream(rig.b) }.unwrap();
    assert_eq!(rig.stream(), rig.b);
    let successor = rig.mark(rig.b);
    rig.tick(64);
    assert_eq!([held, successor].map(|marker| rig.passed(marker)), [false, true]);
    let (_second_stall, successor) = (rig.stall(rig.b), rig.mark(rig.b));
    drop(stall);
    rig.drain();
    assert_eq!([held, successor].map(|marker| rig.passed(marker)), [true, false]);
}

#[test]
fn a_blocked_host_wait_ends_with_a_resume_or_a_lost_device() {
    for lost in [false, true] {
        let rig = Rig::new();
        let stall = rig.stall(rig.a);
        rig.write(rig.a, rig.block());
        let result = thread::scope(|scope| {
            let waiter = scope.spawn(|| unsafe { rig.synchronize(rig.a) });
            while rig.calls_of(Call::Synchronize) == 0 {
                thread::yield_now();
            }
            assert!(!waiter.is_finished());
            if lost {
                rig.lose_device()
            } else {
                stall.resume()
            }
            waiter.join().unwrap()
        });
        assert_eq!(
            result.map_err(|error| matches!(error, BackendError::Lost(_))),
            if lost { Err(true) } else { Ok(()) }
        );
    }
}

#[test]
fn racing_ticks_never_take_a_completion_back() {
    let rig = Rig::new();
    thread::scope(|scope| {
        let tickers = [(); 2].map(|()| scope.spawn(|| rig.tick(2_000_000)));
        while !tickers.iter().all(|ticker| ticker.is_finished()) {
            let marker = rig.mark(rig.a);
            assert!([(); 8].map(|()| rig.passed(marker)).is_sorted());
        }
    });
    let marker = rig.mark(rig.a);
    rig.tick(64);
    assert!(rig.passed(marker));
}

/// The tick at which each of eight markers passes, recorded on two streams in turn.
fn passing_ticks(seed: u64) -> [u32; 8] {
    let rig = Rig::on(SimDevice::builder().reorder(seed));
    let markers: [_; 8] = std::array::from_fn(|index| rig.mark([rig.a, rig.b][index % 2]));
    let mut ticks = [0; 8];
    for _ in 0..256 {
        ticks.iter_mut().zip(markers).for_each(|(tick, marker)| *tick += u32::from(!rig.passed(marker)));
        rig.advance();
    }
    assert!(markers.iter().all(|&marker| rig.passed(marker)));
    ticks
}

#[test]
fn reordering_follows_the_seed_and_keeps_each_stream_in_order() {
    let runs: Vec<_> = (0..20).map(passing_ticks).collect();
    assert_eq!(runs, (0..20).map(passing_ticks).collect::<Vec<_>>());
    assert!(runs.iter().all(|ticks| (2..8).all(|index| ticks[index - 2] <= ticks[index])));
    assert!(runs.iter().any(|ticks| ticks[7] < ticks[0]), "the second stream never overtook the first");
    assert!(runs.iter().any(|ticks| ticks[6] < ticks[1]), "the first stream never overtook the second");
}
