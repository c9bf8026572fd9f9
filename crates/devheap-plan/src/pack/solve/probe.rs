//! An exact search, and how it picks the capacities to try.

use fastrand::Rng;

use super::board::Board;
use crate::pack::exact::{Decider, Verdict};
use crate::pack::meter::Meter;

/// Where a probe works in the gap between the bound and the best height.
#[derive(Clone, Copy)]
pub(super) enum Aim {
    /// At the caller's capacity, until that is decided.
    Capacity(u64),
    /// At the bound, which prunes the most and is often reached. Each proof doubles its stride.
    FromBound,
    /// Below the best height. Each fit doubles its stride, and it draws a new one when its patience ends.
    FromBest,
}

pub(super) struct Probe<'a> {
    aim: Aim,
    /// How far into the gap it aims.
    stride: u64,
    /// The turns that it gives to one capacity. This grows each time they are not enough.
    patience: u64,
    waited: u64,
    rng: Rng,
    decider: Option<Decider<'a>>,
}

impl<'a> Probe<'a> {
    pub fn new(aim: Aim, rng: Rng) -> Self {
        let stride = if matches!(aim, Aim::FromBest) { u64::MAX } else { 0 };
        Self { aim, stride, patience: 16, waited: 0, rng, decider: None }
    }

    /// Returns whether it narrowed the gap, or `None` if there is no gap or the problem is too large.
    pub fn take_turn(&mut self, board: &'a Board<'a>, meter: &mut Meter) -> Option<bool> {
        let model = board.model()?;
        let (lowest, highest) = board.open_capacities()?;
        let reach = (highest - lowest) / 2;
        self.stride = self.stride.min(reach);
        let capacity = match self.aim {
            Aim::Capacity(bytes) => bytes,
            Aim::FromBound => lowest + self.stride,
            Aim::FromBest => highest - self.stride,
        };
        let decider =
            self.decider.get_or_insert_with(|| Decider::new(board.problem, model, self.rng.u64(..)));
        match decider.decide(capacity, meter) {
            Verdict::Fits(offsets) => board.offer(offsets),
            Verdict::NeedsAtLeast(bound) => board.prove(bound),
            Verdict::Undecided => {
                self.wait(reach);
                return Some(false);
            }
        }
        (self.stride, self.waited) = (2 * self.stride + 1, 0);
        Some(true)
    }

    fn wait(&mut self, reach: u64) {
        self.waited += 1;
        if self.waited < self.patience {
            return;
        }
        (self.stride, self.waited) = (0, 0);
        self.patience += self.patience / 8;
        if matches!(self.aim, Aim::FromBest) {
            self.stride = self.rng.u64(..=reach) >> self.rng.u32(..4);
            // Its counts of conflicts have led nowhere.
            self.decider = None;
        }
    }
}
