//! The packer, through its public API. Every answer goes through an independent judge.

mod exactness;
mod faults;
mod judge;
mod random;

use std::sync::atomic::{AtomicUsize, Ordering};

use devheap_plan::pack::Options;
use fastrand::Rng;

use crate::judge::{Spec, load, packed, problem};

/// Enough for the searches to take turns, and quick without optimisation.
const SOME_EFFORT: u64 = 10_000;

/// An instance that no search proves soon: odd sizes, with alignments that waste some of the peak.
fn stubborn(seed: u64, count: usize) -> Vec<Spec> {
    let rng = &mut Rng::with_seed(seed);
    let specs = random::plain(rng, count, count as i64, 1000);
    specs.into_iter().map(|spec| Spec { alignment: rng.u64(1..200), ..spec }).collect()
}

#[test]
fn no_buffers_take_no_room() {
    let packing = packed(&[], &Options::new());
    assert_eq!((packing.height, packing.is_optimal(), problem(&[]).peak_time()), (0, true, None));
}

#[test]
fn the_peak_time_is_the_first_moment_of_peak_live_bytes() {
    for seed in 0..200 {
        let specs = random::varied(&mut Rng::with_seed(seed), 8, 10, 4);
        let problem = problem(&specs);
        let first = (0..10).find(|&moment| load(&specs, moment) == problem.peak_live_bytes());
        assert_eq!(problem.peak_time(), first, "{specs:?}");
    }
}

#[test]
fn the_largest_times_and_sizes_do_not_overflow() {
    let half = Spec::new(i64::MIN..i64::MAX, (1 << 62) - 1);
    let specs = [Spec { hint: Some(u64::MAX), ..half.clone() }, half, Spec::new(0..1, 1)];
    for options in [Options::new(), Options::new().capacity(u64::MAX).effort(u64::MAX).threads(2)] {
        assert_eq!(packed(&specs, &options).height, i64::MAX as u64);
    }
}

#[test]
fn the_first_answer_follows_hints_that_are_free() {
    let hinted = |size, hint| Spec { hint: Some(hint), ..Spec::new(0..4, size) };
    let specs = [hinted(10, 5), hinted(3, 0), hinted(2, 3)];
    assert_eq!(packed(&specs, &Options::new().effort(0)).offsets, [5, 0, 3]);
}

#[test]
fn medium_instances_get_valid_answers_that_effort_never_makes_worse() {
    for seed in 0..24 {
        let rng = &mut Rng::with_seed(seed);
        let instance = if seed % 2 == 0 { random::plain } else { random::varied };
        let specs = instance(rng, 20 + 10 * seed as usize, 100, 1 << (4 + seed));
        let first = packed(&specs, &Options::new().effort(0));
        let later = packed(&specs, &Options::new().effort(SOME_EFFORT).threads(1 + seed as usize % 3));
        assert!(later.height <= first.height, "seed {seed}");
    }
}

#[test]
fn the_pieces_of_a_rectangle_are_put_together_again() {
    let mut missed_at_first = 0;
    for seed in 0..30 {
        let specs = random::cut_rectangle(&mut Rng::with_seed(seed), 40, 60, 1000);
        missed_at_first += u64::from(packed(&specs, &Options::new().effort(0)).height > 1000);
        assert_eq!(packed(&specs, &Options::new()).height, 1000, "seed {seed}");
        assert_eq!(packed(&specs, &Options::new().capacity(1000).threads(2)).height, 1000, "seed {seed}");
    }
    assert!(missed_at_first >= 5, "only {missed_at_first} instances need a search");
}

#[test]
fn one_thread_and_one_effort_give_one_answer() {
    for seed in 0..4 {
        let specs = stubborn(seed, 40 << seed);
        let options = Options::new().effort(SOME_EFFORT);
        assert_eq!(packed(&specs, &options), packed(&specs, &options));
    }
}

#[test]
fn a_search_without_an_effort_limit_ends_when_it_is_told_to() {
    for threads in [1, 2] {
        let asked = AtomicUsize::new(0);
        let options = Options::new().effort(u64::MAX).threads(threads);
        let options = options.stop_when(move || asked.fetch_add(1, Ordering::Relaxed) >= 5);
        assert!(!packed(&stubborn(0, 200), &options).is_optimal());
    }
}

#[test]
fn a_capacity_that_the_first_answer_or_the_lower_bound_settles_needs_no_search() {
    let specs = stubborn(0, 200);
    let first = packed(&specs, &Options::new().effort(0));
    for capacity in [first.height, problem(&specs).lower_bound() - 1] {
        assert_eq!(packed(&specs, &Options::new().effort(u64::MAX).capacity(capacity)).height, first.height);
    }
}
