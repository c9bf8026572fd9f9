use fastrand::Rng;

use super::Improver;
use crate::pack::greedy::largest_first;
use crate::pack::meter::Meter;
use crate::pack::{Buffer, Problem};

const END: i64 = 40;

/// `features` is how many of these may occur: alignment, wrapping, gaps, partial gaps, hints, fixed offsets.
fn random_buffer(rng: &mut Rng, features: u32) -> Buffer {
    let start = rng.i64(0..END);
    let end = rng.i64(start..=END.min(start + 15));
    let size = rng.u64(0..50);
    let gap = rng.i64(start..=start.midpoint(end))..rng.i64(start.midpoint(end)..=end);
    let buffer = Buffer::new(start..end, size);
    match rng.u32(0..12) {
        feature if feature >= features => buffer,
        0 => buffer.alignment(rng.u64(1..12)),
        1 => Buffer::new(0..END, size).gap(start..end),
        2 => buffer.gap(gap),
        3 => buffer.partial_gap(gap, rng.u64(0..=size / 2)..rng.u64(size / 2..=size)),
        4 => buffer.hint(rng.u64(0..400)),
        _ => buffer.at(rng.u64(0..200)),
    }
}

fn random_problem(rng: &mut Rng, features: u32) -> Problem {
    loop {
        if let Ok(problem) =
            Problem::new((0..rng.usize(0..50)).map(|_| random_buffer(rng, features)).collect())
        {
            return problem;
        }
    }
}

fn assert_valid(problem: &Problem, offsets: &[u64]) {
    let mut held = std::collections::HashSet::new();
    for (item, &offset) in problem.items.iter().zip(offsets) {
        assert_eq!((offset % item.alignment, item.fixed.unwrap_or(offset)), (0, offset));
        for piece in &item.pieces {
            for section in piece.sections.clone() {
                assert!(piece.at(offset).all(|byte| held.insert((section, byte))), "{problem:?} {offsets:?}");
            }
        }
    }
}

#[test]
fn every_answer_is_valid_and_lower_in_turns_of_any_length() {
    for features in 0..=6 {
        let (mut above_bound, mut improved) = (0, 0);
        for seed in 0..30 {
            let mut rng = Rng::with_seed(seed);
            let problem = random_problem(&mut rng, features);
            let mut best = largest_first(&problem, &|| false);
            assert_valid(&problem, &best);
            let first = problem.height_of(&best);
            let mut improver = Improver::new(&problem, seed);
            for _ in 0..60 {
                let mut meter = Meter::new(1 << rng.u32(0..20), &|| false);
                if let Some(offsets) = improver.improve(&best, 0, &mut meter) {
                    assert_valid(&problem, &offsets);
                    assert!(problem.height_of(&offsets) < problem.height_of(&best));
                    best = offsets;
                }
            }
            above_bound += usize::from(first > problem.lower_bound());
            improved += usize::from(problem.height_of(&best) < first);
        }
        assert!(2 * improved > above_bound, "{improved} of {above_bound} with {features} features");
    }
}

#[test]
fn passes_that_span_many_turns_reach_the_goal() {
    let mut rng = Rng::with_seed(1);
    let buffers = (0..3000).map(|start| Buffer::new(start..start + rng.i64(1..200), rng.u64(1..1000)));
    let problem = Problem::new(buffers.collect()).unwrap();
    let goal = problem.lower_bound() * 103 / 100;
    let mut best = largest_first(&problem, &|| false);
    assert!(problem.height_of(&best) > goal);
    let mut improver = Improver::new(&problem, 0);
    for _ in 0..5000 {
        best = improver.improve(&best, goal, &mut Meter::new(1, &|| false)).unwrap_or(best);
    }
    assert!(problem.height_of(&best) <= goal);
}
