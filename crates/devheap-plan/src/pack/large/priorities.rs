//! Which items go first, and how that is learnt from a packing that came out too high.

use std::cmp::Reverse;

use fastrand::Rng;

use crate::occupancy::tiles;
use crate::pack::problem::{Item, Problem};

/// The share of all weight that stays evenly spread, so that a longer life always counts for more.
const EVEN_SHARE: f64 = 1e-6;

/// An item's priority is its lifetime times a power of its size. The lifetime is a sum of weights, and sections
/// that came out too high weigh more.
pub(super) struct Priorities<'a> {
    problem: &'a Problem,
    /// How long each section counts. They add up to about 1.
    weights: Vec<f64>,
    /// The logarithm of each item's factor: that power of its size, and the boosts that it has had.
    factors: Vec<f64>,
    /// The share of all weight that one update moves.
    rate: f64,
    /// The most that one update adds to the factor of an item that ends above the goal.
    boost: f64,
}

impl<'a> Priorities<'a> {
    /// By length alone, which is the best setting on most problems.
    pub fn by_length(problem: &'a Problem, rng: &mut Rng) -> Self {
        let sections = problem.loads.len();
        let (weights, factors) = (vec![1.0 / sections as f64; sections], vec![0.0; problem.items.len()]);
        Self { problem, weights, factors, rate: 0.05 + 0.35 * rng.f64(), boost: 0.0 }
    }

    pub fn random(problem: &'a Problem, rng: &mut Rng) -> Self {
        let mut zero_or_up_to = |most: f64| if rng.bool() { 0.0 } else { most * rng.f64() * rng.f64() };
        let (power, boost) = (zero_or_up_to(1.0), zero_or_up_to(2.0));
        Self {
            factors: problem.items.iter().map(|item| power * rough_log2(item.size as f64)).collect(),
            boost,
            ..Self::by_length(problem, rng)
        }
    }

    /// These items, highest priority first.
    pub fn order(&self, items: &[usize]) -> Vec<usize> {
        let mut before = vec![0.0; self.weights.len() + 1];
        for (section, weight) in self.weights.iter().enumerate() {
            before[section + 1] = before[section] + weight;
        }
        let mut order = items.to_vec();
        order.sort_by_cached_key(|&at| {
            let Item { pieces, size, .. } = &self.problem.items[at];
            let length = pieces.iter().map(|it| before[it.sections.end] - before[it.sections.start]).sum();
            Reverse(((rough_log2(length) + self.factors[at]).to_bits(), *size))
        });
        order
    }

    /// Adds weight to the sections where these items end above the goal, most to those that have the least slack.
    pub fn update(&mut self, items: &[usize], offsets: &[u64], goal: u64, rng: &mut Rng) {
        let sections = self.weights.len();
        // A segment tree, whose nodes hand their tops down to the leaves at the end.
        let mut tops = vec![goal; 2 * sections];
        for &at in items {
            let item = &self.problem.items[at];
            let top = offsets[at] + item.size;
            if top > goal {
                self.factors[at] += self.boost * rng.f64();
                for piece in &item.pieces {
                    let leaves = sections + piece.sections.start..sections + piece.sections.end;
                    tiles(leaves, usize::MAX).for_each(|node| tops[node] = tops[node].max(top));
                }
            }
        }
        (2..tops.len()).for_each(|node| tops[node] = tops[node].max(tops[node / 2]));
        let penalty = |(&top, &load): (&u64, &u64)| {
            let share_of_waste = (top - goal) as f64 / (top - load).max(1) as f64;
            share_of_waste * share_of_waste
        };
        let penalties: Vec<_> = tops[sections..].iter().zip(&self.problem.loads).map(penalty).collect();
        let scale = self.rate / penalties.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        for (weight, penalty) in self.weights.iter_mut().zip(penalties) {
            *weight = (*weight * (1.0 - self.rate) + penalty * scale).max(EVEN_SHARE / sections as f64);
        }
    }
}

/// The logarithm plus 1023, within 0.09. Unlike `f64::log2`, it is the same on every platform.
fn rough_log2(value: f64) -> f64 {
    value.to_bits() as f64 / (1u64 << 52) as f64
}
