//! Heuristics for thousands of buffers.

mod skyline;
mod waiting;

use std::cmp::Reverse;

use self::skyline::Skyline;
use super::greedy::FirstFit;
use super::meter::Meter;
use super::problem::Problem;

/// Looks for lower packings, in turns of any length.
pub(super) struct Improver<'a> {
    problem: &'a Problem,
    rng: fastrand::Rng,
    skyline: Option<Skyline>,
    order: Vec<usize>,
    offsets: Vec<u64>,
}

impl<'a> Improver<'a> {
    pub fn new(problem: &'a Problem, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self { problem, rng, skyline: None, order: Vec::new(), offsets: Vec::new() }
    }

    /// Offsets that are lower than `best`, if it finds some. Returns early at `goal` or below.
    pub fn improve(&mut self, best: &[u64], goal: u64, meter: &mut Meter) -> Option<Vec<u64>> {
        let Problem { items, .. } = self.problem;
        let (mut height, mut found) = (self.problem.height_of(best), None);
        let skyline = self.skyline.get_or_insert_with(|| Skyline::new(self.problem));
        while height > goal && !self.problem.loads.is_empty() && meter.spend(500) {
            if let Some((item, offset)) = skyline.place(items, &self.order, &mut 0) {
                self.offsets[item] = offset;
                continue;
            }
            if !self.offsets.is_empty() {
                let mut order: Vec<_> = (0..items.len()).collect();
                order.sort_by_key(|&at| (items[at].fixed.is_none(), self.offsets[at]));
                let mut fit = FirstFit::new(self.problem);
                for at in order {
                    self.offsets[at] = items[at].fixed.unwrap_or_else(|| fit.lowest_free(&items[at], 0));
                    fit.insert(&items[at], self.offsets[at]);
                }
                meter.spend(3000 * items.len() as u64);
                if self.problem.height_of(&self.offsets) < height {
                    height = self.problem.height_of(&self.offsets);
                    found = Some(self.offsets.clone());
                }
            }
            let exponent = if self.offsets.is_empty() { 1.0 } else { 2.0 * self.rng.f64() };
            self.offsets = vec![0; items.len()];
            self.order = (0..items.len()).filter(|&at| !items[at].pieces.is_empty()).collect();
            self.order.sort_by_cached_key(|&at| {
                let length: usize = items[at].pieces.iter().map(|piece| piece.sections.len()).sum();
                Reverse((length as f64 * (items[at].size as f64).powf(exponent)).to_bits())
            });
            skyline.restart(&self.order);
        }
        found
    }
}
