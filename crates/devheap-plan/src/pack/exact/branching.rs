//! The branching heuristic: where the search branches and what it tries first. It affects speed, never correctness.

use fastrand::Rng;

use super::model::{Model, Slab};
use super::skyline::{DONE, Skyline};
use super::valleys::Valley;

/// The share of past conflicts that is remembered at a restart.
const DECAY: f32 = 0.9;

/// No one weighting of length, height and fit suits every problem, so each restart draws new weights. Ranks and
/// bonuses are base-2 logarithms: adding 1 counts as much as doubling a block's lifetime.
pub(super) struct Branching<'a> {
    model: &'a Model,
    rng: Rng,
    mean_height: f32,
    /// For each section, its recent conflicts.
    section_conflicts: Vec<f32>,
    /// For each block, its share of the recent conflicts that left it unplaced.
    block_conflicts: Vec<f32>,
    /// For each block, how early it is tried in this descent.
    rank: Vec<f32>,
    /// For a slab that touches a wall of its valley.
    touch_bonus: f32,
    /// For one whose top is also level with that wall.
    flush_bonus: f32,
}

impl<'a> Branching<'a> {
    pub fn new(model: &'a Model, seed: u64) -> Self {
        let heights: f32 = model.slabs.iter().map(|slab| slab.height as f32).sum();
        Self {
            model,
            rng: Rng::with_seed(seed),
            mean_height: heights / model.slabs.len() as f32,
            section_conflicts: vec![0.0; model.sections()],
            block_conflicts: vec![0.0; model.blocks.len()],
            rank: vec![0.0; model.blocks.len()],
            touch_bonus: 0.0,
            flush_bonus: 0.0,
        }
    }

    pub fn note_conflict(&mut self, section: usize, skyline: &Skyline) {
        self.section_conflicts[section] += 1.0;
        let members = self.model.members[section].iter().map(|&block| block as usize);
        let unplaced = members.filter(|&block| skyline.low[block] != DONE);
        let share = 1.0 / unplaced.clone().count() as f32;
        unplaced.for_each(|block| self.block_conflicts[block] += share);
    }

    pub fn randomize(&mut self) {
        self.section_conflicts
            .iter_mut()
            .chain(&mut self.block_conflicts)
            .for_each(|conflicts| *conflicts *= DECAY);
        let [by_height, by_conflicts, by_chance, touch, flush] =
            [1.0, 4.0, 2.4, 4.0, 3.0].map(|most| most * self.rng.f32());
        (self.touch_bonus, self.flush_bonus) = (touch, flush);
        for slab in &self.model.slabs {
            let block = slab.block();
            self.rank[block] = rough_log2(self.model.blocks[block].hull.len() as f32)
                + by_height * rough_log2(slab.height as f32)
                + by_conflicts * rough_log2(1.0 + self.block_conflicts[block])
                + by_chance * self.rng.f32();
        }
    }

    /// Few ways to go on, little room to waste and many conflicts make a section urgent.
    pub fn urgency(&self, section: usize, candidates: i64, slack: u64) -> f32 {
        (1.0 + self.section_conflicts[section]) / (candidates as f32 + slack as f32 / self.mean_height)
    }

    pub fn score(&self, slab: &Slab, valley: &Valley) -> f32 {
        let (own, whole) = (slab.sections(), &valley.sections);
        let sides = [own.start == whole.start, own.end == whole.end].into_iter().zip(valley.walls);
        let bonus =
            |wall| self.touch_bonus + if wall == valley.floor + slab.height { self.flush_bonus } else { 0.0 };
        self.rank[slab.block()] + sides.filter(|side| side.0).map(|(_, wall)| bonus(wall)).sum::<f32>()
    }
}

/// Within 0.09 of `log2`, and unlike that the same on every platform.
fn rough_log2(value: f32) -> f32 {
    value.to_bits() as f32 / (1 << 23) as f32 - 127.0
}
