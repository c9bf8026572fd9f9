//! A heap that learns a repeating step.

use devheap::sim::SimDeviceBuilder;
use devheap::{Buffer, Error, Heap, Release, Stats, Strategy, Stream, StreamOptions};
use fastrand::Rng;

use crate::rig::*;

const PAGE: u64 = 64 * KIB;
const REQUESTS: usize = 400;

/// Each request's length, and the variable that it is assigned to. The variable's old buffer is dropped first.
type Step = Vec<(u64, usize)>;

fn step_of(seed: u64) -> Step {
    let mut rng = Rng::with_seed(seed);
    // Sizes grow, so that the holes of earlier blocks are of little use to best fit.
    (0..REQUESTS as u64).map(|at| (rng.u64(MIB..2 * MIB + at * 16 * KIB), rng.usize(..40))).collect()
}

fn paged() -> SimDeviceBuilder {
    device().contents(false).page_size(PAGE)
}

fn learner(device: SimDeviceBuilder) -> Rig {
    Rig::with(device, |heap| heap.learn(true))
}

#[derive(Debug, PartialEq)]
struct Cost {
    driver_calls: u64,
    host_waits: u64,
    misses: u64,
}

const FREE: Cost = Cost { driver_calls: 0, host_waits: 0, misses: 0 };

/// Does the work, and marks a step.
fn cost_of(rig: &Rig, work: impl FnOnce()) -> Cost {
    let (calls, stats) = (rig.backend().usage().driver_calls, rig.stats());
    work();
    rig.device.drain();
    rig.mark_step();
    Cost {
        driver_calls: rig.backend().usage().driver_calls - calls,
        host_waits: rig.stats().host_waits - stats.host_waits,
        misses: rig.stats().plan_misses - stats.plan_misses,
    }
}

fn play(rig: &Rig, stream: &Stream, step: &[(u64, usize)]) {
    let mut variables = [const { None }; 41];
    for &(len, variable) in step {
        rig.device.advance();
        variables[variable] = None;
        rig.write_raw(stream, variables[variable].insert(stream.alloc(len).unwrap()));
    }
}

/// The cost of the last of so many runs.
fn repeat(rig: &Rig, stream: &Stream, step: &[(u64, usize)], times: usize) -> Cost {
    (0..times).fold(FREE, |_, _| cost_of(rig, || play(rig, stream, step)))
}

#[test]
fn a_step_that_moves_pages_under_best_fit_needs_no_driver_call_with_a_plan() {
    let step = step_of(1);
    let last_step = |budget, learns| -> (Cost, Stats) {
        let rig = Rig::with(paged(), |heap| heap.budget(budget).learn(learns));
        let [stream] = rig.streams();
        (repeat(&rig, &stream, &step, 5), rig.stats())
    };
    let peak = last_step(GIB, false).1.peak_live_bytes;
    assert!(last_step(peak + peak / 20, false).0.driver_calls > 0);
    let (cost, stats) = last_step(peak + peak / 20, true);
    assert_eq!((cost, stats.plans, stats.plan_hits), (FREE, 1, 2 * REQUESTS as u64));
    assert!(!stats.planning_time.is_zero());
}

#[test]
fn a_plan_is_followed_on_segments_and_on_a_stream_that_keeps_its_memory() {
    for (virtual_memory, keeps) in [(false, false), (true, true)] {
        let rig = learner(paged().virtual_memory(virtual_memory));
        let stream = rig.stream_with(StreamOptions::new().keeps_its_memory(keeps).may_block(keeps)).unwrap();
        assert_eq!(repeat(&rig, &stream, &step_of(2), 5), FREE);
        assert_eq!(rig.stats().plan_hits, 2 * REQUESTS as u64);
    }
}

#[test]
fn blocks_that_outlive_a_step_stay_where_they_are() {
    let rig = learner(device().page_size(PAGE));
    let [stream] = rig.streams();
    let mut losses: Vec<Buffer> = Vec::new();
    for step in 0..8 {
        cost_of(&rig, || {
            let _scratch = [3, 1, 2].map(|pages| filled(&stream, pages * PAGE, 0xff));
            losses.push(filled(&stream, 1000, step));
        });
    }
    assert_eq!((rig.stats().plan_hits, rig.stats().plan_misses), (15, 5));
    assert!((0..).zip(&losses).all(|(step, loss)| holds(&stream, loss, step)));
}

#[test]
fn a_block_that_is_replaced_in_the_next_step_is_planned_too() {
    for is_dropped_first in [true, false] {
        let rig = learner(paged());
        let [stream] = rig.streams();
        let mut output = None;
        let mut step = || {
            play(&rig, &stream, &step_of(3)[..50]);
            output.take_if(|_| is_dropped_first);
            output = Some(stream.alloc(5 * MIB).unwrap());
        };
        let costs: Vec<_> = (0..8).map(|_| cost_of(&rig, &mut step)).collect();
        assert_eq!(costs[5..], [FREE; 3]);
        assert_eq!(rig.stats().plan_hits, 5 * 51);
    }
}

#[test]
fn a_spot_is_not_lent_while_another_stream_may_use_it() {
    let rig = learner(paged());
    let [home, other] = rig.streams();
    let step = |other_is_late: bool| {
        let first = home.alloc(4 * MIB).unwrap();
        let address = first.address();
        rig.read(&other, &first);
        drop(first);
        if !other_is_late {
            rig.device.drain();
        }
        let second = home.alloc(4 * MIB).unwrap();
        rig.write_raw(&home, &second);
        overlap(&second, address, 4 * MIB)
    };
    for _ in 0..4 {
        cost_of(&rig, || _ = step(false));
    }
    assert_eq!(cost_of(&rig, || assert!(step(false))), FREE);
    let stall = rig.device.stall(other.handle());
    assert!(!step(true));
    assert_eq!(rig.stats().plan_misses, 1);
    stall.resume();
}

#[test]
fn the_heap_finds_its_place_after_requests_that_depart_from_the_plan() {
    let rig = learner(paged());
    let [stream] = rig.streams();
    let step = step_of(4);
    repeat(&rig, &stream, &step, 4);
    let changes: [fn(&mut Step); 4] = [
        |step| step.insert(100, (777, 40)),
        |step| step[100].0 = 777,
        |step| step.swap(0, 1),
        |step| _ = step.drain(..200),
    ];
    for change in changes {
        let mut changed = step.clone();
        change(&mut changed);
        assert!((1..=3).contains(&repeat(&rig, &stream, &changed, 1).misses));
        assert_eq!(repeat(&rig, &stream, &step, 1), FREE);
    }
    assert_eq!(rig.stats().plans, 1);
}

#[test]
fn a_new_step_is_learnt_anew_in_the_memory_of_the_old_one() {
    let peak_with = |learns| {
        let rig = Rig::with(paged(), |heap| heap.learn(learns));
        let [stream] = rig.streams();
        repeat(&rig, &stream, &step_of(5), 4);
        assert_eq!(repeat(&rig, &stream, &step_of(6), 8), FREE);
        assert_eq!(rig.stats().plans, 2 * u64::from(learns));
        rig.stats().peak_reserved_bytes
    };
    let (learning, plain) = (peak_with(true), peak_with(false));
    assert!(learning <= plain + plain / 10, "{learning} against {plain}");
}

#[test]
fn work_that_never_repeats_is_placed_as_without_learning() {
    let run = |learns| {
        let rig = Rig::with(paged(), |heap| heap.learn(learns));
        let [stream] = rig.streams();
        let costs: Vec<_> = (0..12).map(|seed| repeat(&rig, &stream, &step_of(seed), 1)).collect();
        (costs, rig.stats().peak_reserved_bytes, rig.stats().planning_time)
    };
    assert_eq!(run(true), run(false));
}

#[test]
fn a_trim_takes_a_plans_memory_and_the_plan_gets_it_back() {
    let rig = learner(paged());
    let [stream] = rig.streams();
    repeat(&rig, &stream, &step_of(7), 4);
    rig.trim().unwrap();
    assert_eq!(rig.stats().reserved_bytes, 0);
    assert_eq!(repeat(&rig, &stream, &step_of(7), 2), FREE);
    assert_eq!(rig.stats().plans, 1);
}

#[test]
fn a_plans_memory_serves_a_request_that_needs_the_whole_budget() {
    for virtual_memory in [true, false] {
        let rig = Rig::with(paged().virtual_memory(virtual_memory), |heap| heap.budget(GIB).learn(true));
        let [stream] = rig.streams();
        repeat(&rig, &stream, &step_of(8), 4);
        assert!(rig.stats().plan_hits > 0);
        stream.alloc(GIB).unwrap();
    }
}

#[test]
fn other_threads_allocate_while_a_mark_takes_up_a_plan() {
    let rig = learner(paged());
    let [stream, other] = rig.streams();
    let step = step_of(9);
    repeat(&rig, &stream, &step, 2);
    let stall = rig.device.stall(stream.handle());
    play(&rig, &stream, &step);
    std::thread::scope(|threads| {
        let marking = threads.spawn(|| rig.mark_step());
        while rig.stats().plans == 0 && !marking.is_finished() {
            std::thread::yield_now();
        }
        other.alloc(1).unwrap();
        stall.resume();
    });
    // Had the mark held the lock until it gave up waiting, the plan would have no memory yet.
    assert_eq!(repeat(&rig, &stream, &step, 1), FREE);
    assert_eq!(rig.stats().plan_hits, REQUESTS as u64);
}

#[test]
fn a_heap_that_gives_memory_back_by_itself_cannot_learn() {
    let builder = || Heap::builder(paged().build()).learn(true);
    for refused in [builder().strategy(Strategy::PassThrough), builder().release(Release::AtOnce)] {
        assert!(matches!(refused.build(), Err(Error::InvalidRequest(_))));
    }
}
