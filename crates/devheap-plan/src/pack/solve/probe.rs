//! An exact search, and how it picks the capacities to try.

use fastrand::Rng;

use super::incumbent::Incumbent;
use crate::pack::exact::{Decider, Verdict};
use crate::pack::meter::Meter;

/// Where a probe works in the gap between the bound and the best height.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// At the caller's capacity, until that is decided.
    Capacity(u64),
    /// At the lower bound, where pruning is strongest and the optimum often lies. Each capacity that is decided
    /// doubles the stride.
    FromBound,
    /// Below the best height. Each capacity that is decided doubles the stride, and a random stride is drawn when
    /// the patience runs out.
    FromBest,
}

pub(super) struct Probe<'a> {
    target: Target,
    /// How far into the gap it aims.
    stride: u64,
    /// The turns that it gives to one capacity. This grows each time they are not enough.
    patience: u64,
    waited: u64,
    rng: Rng,
    decider: Option<Decider<'a>>,
}

impl<'a> Probe<'a> {
    pub fn new(target: Target, rng: Rng) -> Self {
        let stride = if matches!(target, Target::FromBest) { u64::MAX } else { 0 };
        Self { target, stride, patience: 16, waited: 0, rng, decider: None }
    }

    /// Returns whether it narrowed the gap, or `None` if there is no gap or the problem is too large.
    pub fn take_turn(&mut self, incumbent: &'a Incumbent<'a>, meter: &mut Meter) -> Option<bool> {
        let model = incumbent.model()?;
        let (lowest, highest) = incumbent.open_capacities()?;
        let reach = (highest - lowest) / 2;
        self.stride = self.stride.min(reach);
        let capacity = match self.target {
            Target::Capacity(bytes) => bytes,
            Target::FromBound => lowest + self.stride,
            Target::FromBest => highest - self.stride,
        };
        let decider =
            self.decider.get_or_insert_with(|| Decider::new(incumbent.problem, model, self.rng.u64(..)));
        match decider.decide(capacity, meter) {
            Verdict::Fits(offsets) => incumbent.offer(offsets),
            Verdict::NeedsAtLeast(bound) => incumbent.prove(bound),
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
        if matches!(self.target, Target::FromBest) {
            self.stride = self.rng.u64(..=reach) >> self.rng.u32(..4);
            // The conflict counts that it has learnt did not help, so start afresh.
            self.decider = None;
        }
    }
}
