//! Heuristics for thousands of buffers.
//!
//! A *pass* builds a packing from the bottom up: each valley of the [`Skyline`] gets the item of highest priority
//! that lies inside it. Priority is mostly the length of an item's lifetime. After each pass, the sections that
//! came out too high count as longer, so the items that cross them are stacked sooner and with less waste. A
//! *round* repeats passes until they stop improving, and the next round draws new settings.
//!
//! Half of the time goes to rounds over all items. The other half goes to rounds over the *core*, the few items
//! that are live near the peak load. Those passes are much quicker, and the remaining items are put into the holes
//! afterwards, largest first.
//!
//! The skyline handles alignments, and lifetimes that wrap around the end of time. With other gaps or with fixed
//! offsets it only proposes an order, and [`FirstFit`] finds the offsets.

mod first_fit;
mod priorities;
mod round;
mod skyline;
#[cfg(test)]
mod tests;
mod waiting;

use fastrand::Rng;

pub(super) use self::first_fit::FirstFit;
use self::round::{Progress, Round};
pub(super) use self::skyline::Skyline;
use super::meter::Meter;
use super::problem::Problem;

/// Each of the two series of rounds works for at most this many steps before the other may.
const SLICE: u64 = 500_000;

/// One round after another.
#[derive(Default)]
struct Rounds<'a> {
    round: Option<Round<'a>>,
    rounds: usize,
    spent: u64,
}

/// Looks for lower packings, in turns of any length.
pub(super) struct Improver<'a> {
    problem: &'a Problem,
    rng: Rng,
    core: Rounds<'a>,
    whole: Rounds<'a>,
}

impl<'a> Improver<'a> {
    pub fn new(problem: &'a Problem, seed: u64) -> Self {
        Self { problem, rng: Rng::with_seed(seed), core: Rounds::default(), whole: Rounds::default() }
    }

    /// Offsets that are lower than `best`, if it finds some. It returns early once they reach the goal.
    pub fn improve(&mut self, best: &[u64], goal: u64, meter: &mut Meter) -> Option<Vec<u64>> {
        let Self { problem, rng, core, whole } = self;
        let goal = goal.max(problem.lower_bound());
        let (mut height, mut found) = (problem.height_of(best), None);
        meter.spend(4 * best.len() as u64);
        // Even the shortest turn gets somewhere.
        while height > goal {
            let is_core = core.spent <= whole.spent;
            let series = if is_core { &mut *core } else { &mut *whole };
            let mut slice = Meter::new(SLICE, &|| false);
            let round = series.round.get_or_insert_with(|| {
                let crowded = if is_core { crowded_load(problem, rng) } else { 0 };
                Round::new(problem, crowded, series.rounds, rng, &mut slice)
            });
            match round.advance(height, goal, rng, &mut slice) {
                Progress::Packed(offsets) if problem.height_of(offsets) < height => {
                    (height, found) = (problem.height_of(offsets), Some(offsets.to_vec()));
                }
                Progress::Packed(_) | Progress::Working => {}
                Progress::Stale => (series.round, series.rounds) = (None, series.rounds + 1),
            }
            series.spent += slice.spent();
            if !meter.spend(slice.spent()) {
                break;
            }
        }
        found
    }
}

/// A load from 2% to 32% below the peak.
fn crowded_load(problem: &Problem, rng: &mut Rng) -> u64 {
    let peak = problem.peak_live_bytes();
    peak - peak / 1000 * (rng.u64(20..40) << rng.u32(0..4))
}
