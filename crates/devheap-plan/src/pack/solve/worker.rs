//! One thread's work: the heuristics and several exact searches take turns.
//!
//! A tight capacity prunes more than a loose one and can be easier, so an exact search works from each end of the gap.

use super::incumbent::Incumbent;
use super::probe::{Probe, Target};
use crate::pack::large::Improver;
use crate::pack::meter::{Meter, STEPS_PER_UNIT};

/// From this many pieces on, the heuristics go first. Their share then grows as the cost of one exact descent does,
/// with the square of the size.
const MANY_PIECES: u64 = 1000;

/// How many turns the heuristics get first, on such a problem.
const HEAD_START: u64 = 10;

/// The length of a turn for each piece.
const TURN: u64 = 5 * STEPS_PER_UNIT;

pub(super) struct Worker<'a> {
    incumbent: &'a Incumbent<'a>,
    strategies: Vec<(Strategy<'a>, TimeShare)>,
    turn: u64,
}

enum Strategy<'a> {
    Improve(Box<Improver<'a>>),
    Decide(Box<Probe<'a>>),
}

/// The strategy that is due first has the next turn.
struct TimeShare {
    share: u64,
    due: u64,
    spent: u64,
    spent_at_success: u64,
}

impl<'a> Worker<'a> {
    pub fn new(incumbent: &'a Incumbent<'a>, seed: u64) -> Self {
        let pieces: u64 = incumbent.problem.items.iter().map(|item| item.pieces.len() as u64).sum();
        let turn = TURN * (pieces + 10);
        let mut seeds = fastrand::Rng::with_seed(seed);
        let targets = match incumbent.options.capacity {
            Some(bytes) => vec![(Target::Capacity(bytes), 8), (Target::FromBound, 2), (Target::FromBest, 1)],
            None => vec![(Target::FromBound, 4), (Target::FromBest, 7)],
        };
        let share = (pieces / MANY_PIECES).clamp(1, 100).pow(2);
        let improver = Strategy::Improve(Box::new(Improver::new(incumbent.problem, seed)));
        let head_start = if pieces < MANY_PIECES { 0 } else { HEAD_START * turn / share };
        let probes = targets.into_iter().map(|(target, share)| {
            (Strategy::Decide(Box::new(Probe::new(target, seeds.fork()))), TimeShare::new(share, head_start))
        });
        let strategies = [(improver, TimeShare::new(share, 0))].into_iter().chain(probes).collect();
        Self { incumbent, strategies, turn }
    }

    pub fn work(mut self) {
        let mut left = self.incumbent.options.effort.saturating_mul(STEPS_PER_UNIT);
        let stop = || self.incumbent.is_over();
        while left > 0 && !stop() {
            let Some((strategy, time_share)) =
                self.strategies.iter_mut().min_by_key(|(_, time_share)| time_share.due)
            else {
                return;
            };
            let mut meter = Meter::new(self.turn.min(left), &stop);
            match strategy.take_turn(self.incumbent, &mut meter) {
                Some(has_succeeded) => time_share.charge(meter.spent().max(1), has_succeeded),
                None => self.strategies.retain(|(strategy, _)| matches!(strategy, Strategy::Improve(_))),
            }
            left = left.saturating_sub(meter.spent().max(STEPS_PER_UNIT));
        }
    }
}

impl<'a> Strategy<'a> {
    /// Returns whether it narrowed the gap, or `None` if the problem is too large for it.
    fn take_turn(&mut self, incumbent: &'a Incumbent<'a>, meter: &mut Meter) -> Option<bool> {
        match self {
            Self::Improve(improver) => {
                let best = incumbent.best().clone();
                let goal = incumbent.options.capacity.unwrap_or(best.proven_bound);
                Some(
                    improver
                        .improve(&best.offsets, goal, meter)
                        .map(|offsets| incumbent.offer(offsets))
                        .is_some(),
                )
            }
            Self::Decide(probe) => probe.take_turn(incumbent, meter),
        }
    }
}

impl TimeShare {
    fn new(share: u64, due: u64) -> Self {
        Self { share, due, spent: 0, spent_at_success: 0 }
    }

    /// Charges a turn. A strategy gets four times its share after a success, until the work that it has done has
    /// doubled.
    fn charge(&mut self, steps: u64, has_succeeded: bool) {
        self.spent += steps;
        if has_succeeded {
            self.spent_at_success = self.spent;
        }
        let boost = if self.spent / 2 < self.spent_at_success { 4 } else { 1 };
        self.due += steps.div_ceil(self.share * boost);
    }
}
