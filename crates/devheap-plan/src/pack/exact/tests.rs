//! The two searches share no reasoning, so each can judge the other on problems too large for brute force.

use fastrand::Rng;

use super::{Model, PairSearch, SkylineSearch, Verdict};
use crate::pack::meter::Meter;
use crate::pack::{Buffer, Problem};

/// Few distinct lives and sizes, so that twins and level floors are common.
fn crowded_buffer(rng: &mut Rng, oddness: f32, scale: u64) -> Buffer {
    let (start, length, size) = (2 * rng.i64(0..6), 2 * rng.i64(1..5), rng.u64(1..6));
    let buffer = Buffer::new(start..start + length, scale * size);
    let gap = start + 1..start + length - 1;
    match (rng.f32() < oddness).then(|| rng.u8(..5)) {
        None => buffer,
        Some(0) => buffer.at(rng.u64(..12)),
        Some(1) => buffer.gap(gap),
        Some(2) => buffer.partial_gap(gap, 0..rng.u64(..=scale * size)),
        Some(_) => buffer.alignment(rng.u64(2..7)),
    }
}

#[test]
fn the_skyline_search_refutes_no_capacity_that_the_pair_search_fills() {
    let mut refuted = 0;
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let (oddness, scale) = ([0.0, 0.3, 0.8][rng.usize(..3)], rng.u64(1..4));
        let buffers = (0..rng.usize(6..13)).map(|_| crowded_buffer(&mut rng, oddness, scale)).collect();
        let Ok(problem) = Problem::new(buffers) else { continue };
        let model = Model::new(&problem).unwrap();
        let meter = || Meter::new(300_000, &|| false);
        let mut capacity = problem.lower_bound();
        while let Verdict::NeedsAtLeast(bound) = SkylineSearch::new(&model, capacity, seed).run(&mut meter())
        {
            let second_opinion = PairSearch::new(&problem, bound - 1).run(&mut meter());
            assert!(!matches!(second_opinion, Verdict::Fits(_)), "seed {seed}: it fits below {bound}");
            refuted += u32::from(matches!(second_opinion, Verdict::NeedsAtLeast(_)));
            capacity = bound;
        }
    }
    assert!(refuted > 300, "only {refuted} proofs were confirmed");
}
