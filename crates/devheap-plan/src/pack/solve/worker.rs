//! One thread's work: the heuristics and several exact searches take turns.
//!
//! A tight capacity prunes more than a loose one and can be easier, so an exact search works from each end of the gap.

use super::board::Board;
use super::probe::{Aim, Probe};
use crate::pack::large::Improver;
use crate::pack::meter::{Meter, STEPS_PER_UNIT};

/// From this many pieces on, the heuristics go first. Their share then grows as the cost of one exact descent does,
/// with the square of the size.
const MANY_PIECES: u64 = 1000;

/// In turns.
const HEAD_START: u64 = 10;

/// The length of a turn for each piece.
const TURN: u64 = 5 * STEPS_PER_UNIT;

pub(super) struct Worker<'a> {
    board: &'a Board<'a>,
    tactics: Vec<(Tactic<'a>, Account)>,
    turn: u64,
}

enum Tactic<'a> {
    Improve(Box<Improver<'a>>),
    Decide(Box<Probe<'a>>),
}

/// The tactic that is due first has the next turn.
struct Account {
    share: u64,
    due: u64,
    spent: u64,
    spent_at_success: u64,
}

impl<'a> Worker<'a> {
    pub fn new(board: &'a Board<'a>, seed: u64) -> Self {
        let pieces: u64 = board.problem.items.iter().map(|item| item.pieces.len() as u64).sum();
        let turn = TURN * (pieces + 10);
        let mut seeds = fastrand::Rng::with_seed(seed);
        let aims = match board.options.capacity {
            Some(bytes) => vec![(Aim::Capacity(bytes), 8), (Aim::FromBound, 2), (Aim::FromBest, 1)],
            None => vec![(Aim::FromBound, 4), (Aim::FromBest, 7)],
        };
        let share = (pieces / MANY_PIECES).clamp(1, 100).pow(2);
        let improver = Tactic::Improve(Box::new(Improver::new(board.problem, seed)));
        let head_start = if pieces < MANY_PIECES { 0 } else { HEAD_START * turn / share };
        let probes = aims.into_iter().map(|(aim, share)| {
            (Tactic::Decide(Box::new(Probe::new(aim, seeds.fork()))), Account::new(share, head_start))
        });
        let tactics = [(improver, Account::new(share, 0))].into_iter().chain(probes).collect();
        Self { board, tactics, turn }
    }

    pub fn work(mut self) {
        let mut left = self.board.options.effort.saturating_mul(STEPS_PER_UNIT);
        let stop = || self.board.is_over();
        while left > 0 && !stop() {
            let Some((tactic, account)) = self.tactics.iter_mut().min_by_key(|(_, account)| account.due)
            else {
                return;
            };
            let mut meter = Meter::new(self.turn.min(left), &stop);
            match tactic.take_turn(self.board, &mut meter) {
                Some(has_succeeded) => account.charge(meter.spent().max(1), has_succeeded),
                None => self.tactics.retain(|(tactic, _)| matches!(tactic, Tactic::Improve(_))),
            }
            left = left.saturating_sub(meter.spent().max(STEPS_PER_UNIT));
        }
    }
}

impl<'a> Tactic<'a> {
    /// Returns whether it narrowed the gap, or `None` if the problem is too large for it.
    fn take_turn(&mut self, board: &'a Board<'a>, meter: &mut Meter) -> Option<bool> {
        match self {
            Self::Improve(improver) => {
                let best = board.best().clone();
                let goal = board.options.capacity.unwrap_or(best.proven_bound);
                Some(
                    improver
                        .improve(&best.offsets, goal, meter)
                        .map(|offsets| board.offer(offsets))
                        .is_some(),
                )
            }
            Self::Decide(probe) => probe.take_turn(board, meter),
        }
    }
}

impl Account {
    fn new(share: u64, due: u64) -> Self {
        Self { share, due, spent: 0, spent_at_success: 0 }
    }

    /// A tactic has four times its share until it has gone as long without success as it took to get there.
    fn charge(&mut self, steps: u64, has_succeeded: bool) {
        self.spent += steps;
        if has_succeeded {
            self.spent_at_success = self.spent;
        }
        let boost = if self.spent / 2 < self.spent_at_success { 4 } else { 1 };
        self.due += steps.div_ceil(self.share * boost);
    }
}
