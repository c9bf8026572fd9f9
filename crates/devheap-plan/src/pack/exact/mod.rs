//! Whether a problem fits in a capacity, decided exactly.
//!
//! Any packing can be let fall until each block lies on another or on 0, so the search builds from the bottom up. It keeps
//! the lowest offset left to each block; the least of those in a section is its floor, and the floors form a skyline.
//! In a valley of the skyline nothing can get beneath a block that rests on the floor, so there are two cases: it goes
//! there, or it waits to lie on a block that is not placed yet. A valley in which all blocks wait is flooded up to its
//! wall. A branch ends when a section's load no longer fits above its floor, when the load that reaches out of a valley
//! does not fit above its wall, or when a block that waits would have fitted in the flooded space. Blocks with the same
//! life are tried in one order only, and spans of time that no block ties together are searched apart. The search
//! branches in the section with the fewest candidates, the least slack and the most recent conflicts, and restarts on
//! Luby's schedule with its ranks drawn anew, keeping its counts of conflicts. Only ties depend on the order of the
//! buffers or the direction of time.
//!
//! A partial gap that leaves a buffer's first bytes free lets another hook in beneath. The skyline search counts those
//! bytes as held, so its packings are valid but its failures prove nothing. A search over pairs then runs beside it.

mod model;
mod pairs;
mod search;
mod skyline;
mod taste;
#[cfg(test)]
mod tests;
mod valleys;

pub(super) use model::Model;
use pairs::PairSearch;
use search::SkylineSearch;

use super::meter::Meter;
use super::problem::Problem;

/// Every problem fits in this, and two offsets below it can be added.
const MAX_HEIGHT: u64 = i64::MAX as u64;

pub(super) enum Verdict {
    /// With these offsets.
    Fits(Vec<u64>),
    /// It does not fit, nor in any capacity below this one.
    NeedsAtLeast(u64),
    /// The meter ran out.
    Undecided,
}

/// Answers for one capacity after another, and goes on where it stopped if it is asked the same again.
pub(super) struct Decider<'a> {
    problem: &'a Problem,
    model: &'a Model,
    capacity: u64,
    skyline: SkylineSearch<'a>,
    /// Only if the model is not faithful.
    pairs: Option<PairSearch<'a>>,
    next: Next,
}

#[derive(Clone, Copy, PartialEq)]
enum Next {
    Skyline,
    Pairs,
    /// The skyline search has failed.
    OnlyPairs,
}

impl<'a> Decider<'a> {
    pub fn new(problem: &'a Problem, model: &'a Model, seed: u64) -> Self {
        let skyline = SkylineSearch::new(model, MAX_HEIGHT, seed);
        Self { problem, model, capacity: MAX_HEIGHT, skyline, pairs: None, next: Next::Skyline }
    }

    /// The capacity is at least the problem's lower bound. It is not asked again once it is decided.
    pub fn decide(&mut self, capacity: u64, meter: &mut Meter) -> Verdict {
        let capacity = capacity.min(MAX_HEIGHT);
        if capacity != self.capacity {
            self.skyline.aim_at(capacity);
            (self.capacity, self.pairs, self.next) = (capacity, None, Next::Skyline);
        }
        if self.model.is_faithful {
            return self.skyline.run(meter);
        }
        match self.next {
            Next::Skyline => match self.skyline.run(meter) {
                Verdict::NeedsAtLeast(_) => self.next = Next::OnlyPairs,
                verdict => {
                    self.next = Next::Pairs;
                    return verdict;
                }
            },
            Next::Pairs => self.next = Next::Skyline,
            Next::OnlyPairs => {}
        }
        self.pairs.get_or_insert_with(|| PairSearch::new(self.problem, capacity)).run(meter)
    }
}
