//! A packing that is built from the bottom up, with bounds on what is left and a trail for undoing changes.

use std::ops::Range;

use super::model::{Model, Slab};

/// The `low` of a block that is placed, and the floor of a section that is finished.
pub(super) const DONE: u64 = u64::MAX;

/// The section in which a branch turned out to have no packing.
pub(super) struct Conflict(pub usize);

enum Change {
    Block { block: u32, low: u64, rest: u64 },
    Floor { section: u32, floor: u64 },
    Placed { block: u32 },
}

pub(super) struct Skyline<'a> {
    model: &'a Model,
    /// For each block, where it would come to rest on those that are placed: its offset, once it is placed itself.
    pub rest: Vec<u64>,
    /// For each block, the lowest offset left to it. If that is above `rest` it *floats*: it has to wait for a
    /// block to lie on.
    pub low: Vec<u64>,
    /// For each block, the highest offset at which it fits.
    high: Vec<u64>,
    /// For each section, the least `low` in it.
    pub floor: Vec<u64>,
    /// For each section, the heights still to place.
    pub load: Vec<u64>,
    /// For each boundary of sections, the blocks still to place that are on both sides.
    pub crossing: Vec<u32>,
    /// No slab may reach higher.
    pub ceiling: u64,
    /// For each section, a block that was on its floor. While it stays there, the floor need not be sought.
    witness: Vec<u32>,
    /// The sections whose floors may be out of date.
    stale: Range<usize>,
    trail: Vec<Change>,
    /// Work that is not yet on a meter.
    pub steps: u64,
}

impl<'a> Skyline<'a> {
    /// The capacity is at least the problem's lower bound. The floors need [`Self::propagate`] before use.
    pub fn new(model: &'a Model, capacity: u64) -> Self {
        let (blocks, sections) = (&model.blocks, model.sections());
        let rest: Vec<_> = blocks.iter().map(|block| block.fixed.unwrap_or(0)).collect();
        let high: Vec<_> =
            blocks.iter().map(|block| block.fixed.unwrap_or((capacity - block.bytes) / model.unit)).collect();
        let mut skyline = Self {
            model,
            low: blocks.iter().zip(&rest).map(|(block, &rest)| block.clear_from(rest)).collect(),
            rest,
            ceiling: model.slabs.iter().map(|slab| high[slab.block()] + slab.height).max().unwrap_or(0),
            high,
            floor: vec![0; sections],
            load: vec![0; sections],
            crossing: vec![0; sections + 1],
            witness: model.members.iter().map(|members| members[0]).collect(),
            stale: 0..sections,
            trail: Vec::new(),
            steps: 20 * blocks.len() as u64,
        };
        (0..blocks.len()).for_each(|block| skyline.unplace(block));
        skyline
    }

    pub fn floats(&self, block: usize) -> bool {
        self.low[block] > self.rest[block]
    }

    /// The room that a section can still waste.
    pub fn slack(&self, section: usize) -> u64 {
        self.ceiling - self.floor[section] - self.load[section]
    }

    /// The sections around this one that blocks still to place tie together.
    pub fn span_around(&self, section: usize) -> Range<usize> {
        let tied = |crossing: &&u32| **crossing > 0;
        let before = self.crossing[..=section].iter().rev().take_while(tied).count();
        section - before..section + 1 + self.crossing[section + 1..].iter().take_while(tied).count()
    }

    /// The slabs still to place that meet some sections of a span.
    pub fn slabs_over(&self, sections: Range<usize>, span: &Range<usize>) -> impl Iterator<Item = &Slab> {
        let slabs = self.model.slabs_starting_in(&(span.start..sections.end));
        slabs.iter().filter(move |slab| slab.meets(&sections) & (self.low[slab.block()] != DONE))
    }

    /// Places a block that is on the floor of all its sections.
    pub fn place(&mut self, block: usize, span: &Range<usize>) -> Result<(), Conflict> {
        let (model, offset) = (self.model, self.low[block]);
        self.set(block, DONE, offset);
        self.trail.push(Change::Placed { block: block as u32 });
        let hull = &model.blocks[block].hull;
        self.crossing[hull.start + 1..hull.end].iter_mut().for_each(|crossing| *crossing -= 1);
        for slab in &model.blocks[block].slabs {
            self.load[slab.sections()].iter_mut().for_each(|load| *load -= slab.height);
        }
        for slab in &model.blocks[block].slabs {
            let (sections, top) = (slab.sections(), offset + slab.height);
            let others = model.slabs_starting_in(&(span.start..sections.end));
            self.steps += 2 * others.len() as u64;
            for other in others {
                let above = other.block();
                if other.meets(&sections) & (self.low[above] != DONE) & (self.rest[above] < top) {
                    let alignment = model.blocks[above].alignment;
                    let rest = if alignment == 1 { top } else { top.next_multiple_of(alignment) };
                    // Directly on top of this block, it could swap with it and reach the offset that it was
                    // refused.
                    let refused =
                        self.floats(above) && self.rest[above] == offset && self.can_swap(slab, other);
                    self.lift_to(above, self.low[above].max(rest + u64::from(refused)), rest)?;
                }
            }
        }
        Ok(())
    }

    /// Forbids a block, and any identical one, the offset where it rests. It must then lie on a block not yet
    /// placed.
    pub fn refuse(&mut self, block: usize, span: &Range<usize>) -> Result<(), Conflict> {
        let (slabs, offset) = (&self.model.blocks[block].slabs, self.low[block]);
        let others = slabs.iter().flat_map(|slab| self.slabs_over(slab.sections(), span));
        let tops = others.filter(|it| it.block() != block).map(|it| self.low[it.block()] + it.height);
        let low = tops.min().ok_or(Conflict(span.start))?;
        self.steps += (2 * slabs.len() * self.model.slabs_starting_in(span).len()) as u64;
        let (slab, start) = (&slabs[0], slabs[0].sections().start);
        for twin in self.model.slabs_starting_in(&(start..start + 1)) {
            if twin.height == slab.height && self.low[twin.block()] == offset && self.can_swap(slab, twin) {
                self.lift(twin.block(), low)?;
            }
        }
        self.lift(block, low)
    }

    /// Whether two blocks can change places when one is right on top of the other.
    fn can_swap(&self, a: &Slab, b: &Slab) -> bool {
        let is_free = |slab: &Slab| {
            let block = &self.model.blocks[slab.block()];
            slab.is_whole && block.alignment == 1 && block.fixed.is_none()
        };
        let reach = |slab: &Slab| self.high[slab.block()] + slab.height;
        a.sections() == b.sections() && is_free(a) && is_free(b) && reach(a) == reach(b)
    }

    /// Notes that a block can be no lower than this.
    pub fn lift(&mut self, block: usize, low: u64) -> Result<(), Conflict> {
        if self.low[block] < low { self.lift_to(block, low, self.rest[block]) } else { Ok(()) }
    }

    fn lift_to(&mut self, block: usize, low: u64, rest: u64) -> Result<(), Conflict> {
        let low = self.model.blocks[block].clear_from(low);
        self.steps += self.model.blocks[block].forbidden.len() as u64;
        if low > self.high[block] {
            let sections = self.model.blocks[block].slabs[0].sections();
            return Err(Conflict(sections.max_by_key(|&section| self.load[section]).unwrap_or(0)));
        }
        self.set(block, low, rest);
        Ok(())
    }

    fn set(&mut self, block: usize, low: u64, rest: u64) {
        self.trail.push(Change::Block { block: block as u32, low: self.low[block], rest: self.rest[block] });
        (self.low[block], self.rest[block]) = (low, rest);
        let hull = &self.model.blocks[block].hull;
        self.stale = self.stale.start.min(hull.start)..self.stale.end.max(hull.end);
        self.steps += 10;
    }

    /// Brings the floors up to date, and checks that each section's load fits above its floor.
    pub fn propagate(&mut self) -> Result<(), Conflict> {
        let stale = std::mem::replace(&mut self.stale, self.model.sections()..0);
        self.steps += 2 * stale.len() as u64;
        for section in stale {
            let old = self.floor[section];
            if old != DONE && self.low[self.witness[section] as usize] != old {
                let members = &self.model.members[section];
                let lows = members.iter().map(|&block| (self.low[block as usize], block));
                (self.floor[section], self.witness[section]) =
                    lows.min_by_key(|it| it.0).unwrap_or((DONE, 0));
                self.trail.push(Change::Floor { section: section as u32, floor: old });
                self.steps += 10 + members.len() as u64;
            }
            if self.load[section] > 0 && self.floor[section] + self.load[section] > self.ceiling {
                return Err(Conflict(section));
            }
        }
        Ok(())
    }

    /// A point to come back to. The floors must be up to date.
    pub fn mark(&self) -> usize {
        self.trail.len()
    }

    pub fn undo_to(&mut self, mark: usize) {
        while let Some(change) = (self.trail.len() > mark).then(|| self.trail.pop()).flatten() {
            match change {
                Change::Block { block, low, rest } => {
                    (self.low[block as usize], self.rest[block as usize]) = (low, rest);
                }
                Change::Floor { section, floor } => self.floor[section as usize] = floor,
                Change::Placed { block } => self.unplace(block as usize),
            }
        }
    }

    fn unplace(&mut self, block: usize) {
        let block = &self.model.blocks[block];
        self.crossing[block.hull.clone()].iter_mut().skip(1).for_each(|crossing| *crossing += 1);
        for slab in &block.slabs {
            self.load[slab.sections()].iter_mut().for_each(|load| *load += slab.height);
        }
        self.steps += block.hull.len() as u64;
    }
}
