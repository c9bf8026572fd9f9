//! One thread's work: the heuristics and several exact searches take turns.
//!
//! A tight capacity prunes more than a loose one and can be easier, so an exact search works from each end of the gap.

use super::board::Board;
use crate::pack::exact::{Decider, Verdict};
use crate::pack::large::Improver;
use crate::pack::meter::{Meter, STEPS_PER_UNIT};

/// Up to about this many pieces, the exact search gets through a packing many times in a second.
const FEW_PIECES: usize = 3000;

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

/// An exact search, and how it picks its next capacity.
struct Probe<'a> {
    aim: Aim,
    /// How far into the gap it aims. This doubles while the gap shrinks from that end, and halves otherwise.
    stride: u64,
    seed: u64,
    decider: Option<Decider<'a>>,
}

#[derive(Clone, Copy)]
enum Aim {
    Capacity(u64),
    FromBound,
    FromBest,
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
        let pieces: usize = board.problem.items.iter().map(|item| item.pieces.len()).sum();
        let turn = TURN * (pieces as u64 + 10);
        let mut seeds = fastrand::Rng::with_seed(seed);
        let aims = match board.options.capacity {
            Some(bytes) => vec![(Aim::Capacity(bytes), 8), (Aim::FromBound, 2), (Aim::FromBest, 1)],
            None => vec![(Aim::FromBound, 3), (Aim::FromBest, 8)],
        };
        let share = if pieces <= FEW_PIECES { 1 } else { (4 * pieces / FEW_PIECES).pow(2) as u64 };
        let improver = Box::new(Improver::new(board.problem, seed));
        let mut tactics = vec![(Tactic::Improve(improver), Account::new(share, 0))];
        for (aim, share) in aims {
            let stride = if matches!(aim, Aim::FromBest) { u64::MAX } else { 0 };
            let probe = Box::new(Probe { aim, stride, seed: seeds.u64(..), decider: None });
            // The heuristics go first, as they are often enough.
            tactics.push((Tactic::Decide(probe), Account::new(share, turn)));
        }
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

impl<'a> Probe<'a> {
    fn take_turn(&mut self, board: &'a Board<'a>, meter: &mut Meter) -> Option<bool> {
        let (model, capacity) = (board.model()?, self.next_capacity(board));
        let decider = self.decider.get_or_insert_with(|| Decider::new(board.problem, model, self.seed));
        let verdict = decider.decide(capacity, meter);
        self.stride = match (self.aim, &verdict) {
            (Aim::FromBest, Verdict::Fits(_)) | (Aim::FromBound, Verdict::NeedsAtLeast(_)) => {
                self.stride.saturating_mul(2).max(1)
            }
            _ => self.stride / 2,
        };
        match verdict {
            Verdict::Fits(offsets) => board.offer(offsets),
            Verdict::NeedsAtLeast(bound) => board.prove(bound),
            Verdict::Undecided => return Some(false),
        }
        Some(true)
    }

    fn next_capacity(&mut self, board: &Board) -> u64 {
        let best = board.best();
        // Another worker may just have closed the gap.
        let (lowest, highest) = (best.proven_bound, best.proven_bound.max(best.height - 1));
        self.stride = self.stride.min((highest - lowest) / 2);
        match self.aim {
            Aim::Capacity(bytes) => bytes,
            Aim::FromBound => lowest + self.stride,
            Aim::FromBest => highest - self.stride,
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
