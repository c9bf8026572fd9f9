//! Every verdict on a small instance, against brute force.

use devheap_plan::pack::Options;
use fastrand::Rng;

use crate::judge::{Spec, optimum, packed, problem};
use crate::random;

/// Checks each instance, and that enough of them need a proof beyond the lower bound.
fn agree_with_brute_force(seeds: u64, options: &Options, instance: impl Fn(&mut Rng) -> Vec<Spec>) {
    let mut above_the_bound = 0;
    for seed in 0..seeds {
        let specs = instance(&mut Rng::with_seed(seed));
        let optimum = optimum(&specs);
        let context = format!("seed {seed}, optimum {optimum}: {specs:?}");
        above_the_bound += u64::from(optimum > problem(&specs).lower_bound());

        let best = packed(&specs, options);
        assert_eq!(
            (best.height, best.proven_bound, best.is_optimal()),
            (optimum, optimum, true),
            "{context}"
        );
        let within = |capacity| packed(&specs, &options.clone().capacity(capacity));
        for capacity in [optimum, optimum + 1] {
            let fit = within(capacity);
            assert!(fit.height <= capacity && fit.proven_bound <= optimum, "{fit:?}, {context}");
        }
        if optimum > 0 {
            assert_eq!(within(optimum - 1).proven_bound, optimum, "{context}");
        }
        for effort in [0, 1, 5] {
            let hasty = packed(&specs, &options.clone().effort(effort));
            assert!(hasty.proven_bound <= optimum, "{hasty:?}, {context}");
        }
    }
    assert!(above_the_bound >= 3, "only {above_the_bound} instances are above their lower bound");
}

fn varied(rng: &mut Rng) -> Vec<Spec> {
    let count = rng.usize(1..=7);
    random::varied(rng, count, 6, 4)
}

#[test]
fn plain_instances_are_solved_and_proved() {
    agree_with_brute_force(400, &Options::new(), |rng| random::always_full(rng, 12, 8));
}

#[test]
fn aligned_instances_are_solved_and_proved() {
    agree_with_brute_force(300, &Options::new(), |rng| {
        let specs = random::plain(rng, 6, 5, 4);
        specs.into_iter().map(|spec| Spec { alignment: rng.u64(1..=4), ..spec }).collect()
    });
}

#[test]
fn instances_with_fixed_offsets_gaps_hints_and_empty_buffers_are_solved_and_proved() {
    agree_with_brute_force(1000, &Options::new(), varied);
}

#[test]
fn two_threads_reach_the_same_verdicts() {
    agree_with_brute_force(150, &Options::new().threads(2), varied);
}

#[test]
fn a_common_factor_and_the_direction_of_time_leave_the_optimum_as_it_is() {
    const FACTOR: u64 = 1_000_003;
    let time = |time: &std::ops::Range<i64>| -1000 * time.end..-1000 * time.start;
    let stretched = |spec: &Spec| Spec {
        life: time(&spec.life),
        size: FACTOR * spec.size,
        alignment: FACTOR * spec.alignment,
        fixed: spec.fixed.map(|offset| FACTOR * offset),
        hint: spec.hint,
        gaps: spec
            .gaps
            .iter()
            .map(|(at, bytes)| (time(at), FACTOR * bytes.start..FACTOR * bytes.end))
            .collect(),
    };
    for seed in 0..200 {
        let specs = varied(&mut Rng::with_seed(seed));
        let best = packed(&specs.iter().map(stretched).collect::<Vec<_>>(), &Options::new());
        assert_eq!((best.height, best.is_optimal()), (FACTOR * optimum(&specs), true), "{specs:?}");
    }
}
