//! Where the search branches and what it tries first. Nothing here bears on whether its answers are right.

use fastrand::Rng;

use super::model::{Model, Slab};
use super::valleys::Valley;

pub(super) struct Taste {
    rng: Rng,
    /// For each section, how often it has lately been the one to overflow.
    trouble: Vec<f32>,
    /// For each block, how early it is tried in this descent.
    rank: Vec<f32>,
    mean_height: f32,
}

impl Taste {
    pub fn new(model: &Model, seed: u64) -> Self {
        let heights: f32 = model.slabs.iter().map(|slab| slab.height as f32).sum();
        Self {
            rng: Rng::with_seed(seed),
            trouble: vec![0.0; model.sections()],
            rank: vec![0.0; model.blocks.len()],
            mean_height: heights / model.slabs.len() as f32,
        }
    }

    pub fn blame(&mut self, section: usize) {
        self.trouble[section] += 1.0;
    }

    pub fn shuffle(&mut self, model: &Model) {
        self.trouble.iter_mut().for_each(|it| *it *= 0.9);
        let (height, noise) = (self.rng.f32(), 2.4 * self.rng.f32());
        for slab in &model.slabs {
            let length = model.blocks[slab.block()].hull.len() as f32;
            self.rank[slab.block()] =
                length.log2() + height * (slab.height as f32).log2() + noise * self.rng.f32();
        }
    }

    pub fn urgency(&self, section: usize, candidates: i64, slack: u64, _valley: &Valley) -> f32 {
        (1.0 + self.trouble[section]) / (candidates as f32 + slack as f32 / self.mean_height)
    }

    pub fn appeal(&self, slab: &Slab, valley: &Valley) -> f32 {
        let touches =
            [slab.sections().start == valley.sections.start, slab.sections().end == valley.sections.end];
        let walls = touches.into_iter().zip(valley.walls).filter(|(touches, _)| *touches);
        let bonus = |(_, wall)| if wall == valley.floor + slab.height { 2.0 } else { 1.0 };
        self.rank[slab.block()] + walls.map(bonus).sum::<f32>()
    }
}
