//! Whether a problem fits in a capacity, decided exactly.
//!
//! In any packing, the blocks can be lowered until each lies on another or at offset 0, so the search builds from
//! the bottom up. It tracks the lowest offset that each block can still take. The least of those in a section is
//! the section's *floor*, and the floors form a *skyline*.
//!
//! Nothing can get beneath a block that rests on the floor of a valley in the skyline. So the search branches two
//! ways: the block goes there, or it *floats*, waiting to lie on a block that is not placed yet. If all blocks in a
//! valley float, its floor is raised. A branch fails when:
//!
//! - a section's remaining load does not fit above its floor;
//! - the load that extends out of a valley does not fit above the valley's lower wall; or
//! - a floating block would have fitted in the space that raising a valley left empty.
//!
//! Blocks with the same lifetime are tried in one order only, and spans of time that no block connects are searched
//! separately. The search branches in the section with the fewest candidates, the least slack and the most recent
//! conflicts. It restarts on Luby's schedule with new random ranks, and keeps its conflict counts. The order of the
//! buffers and the direction of time affect only ties.
//!
//! If a partial gap frees a buffer's first bytes, another buffer can interlock beneath it. The skyline search
//! treats those bytes as held, so its packings are valid but its failures prove nothing. A search over pairs then
//! runs beside it.

mod branching;
mod model;
mod pairs;
mod search;
mod skyline;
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
    /// Only if the model is not exact.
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
            self.skyline.set_capacity(capacity);
            (self.capacity, self.pairs, self.next) = (capacity, None, Next::Skyline);
        }
        if self.model.is_exact {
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
