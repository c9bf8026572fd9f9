//! Chooses the search's next move, by scanning the valleys of the skyline.

use std::ops::Range;

use super::branching::Branching;
use super::model::{Model, Slab};
use super::skyline::{Conflict, DONE, Skyline};

/// A run of sections with one floor, lower than the sections on both sides.
pub(super) struct Valley {
    pub sections: Range<usize>,
    pub floor: u64,
    /// The floors before and after it. `DONE` where no block crosses.
    pub walls: [u64; 2],
}

pub(super) enum Move {
    /// Either this block goes where it rests, or it does not.
    Try(usize),
    /// Some blocks were lifted, which needed no choice.
    Lifted,
    /// Nothing is left to place in the span.
    Finished,
}

/// Scratch space, with an entry for each boundary of sections.
pub(super) struct ValleyScan<'a> {
    model: &'a Model,
    /// How the number of candidates, and the load that lies wholly in the valley, change there.
    changes: Vec<(i64, i64)>,
}

impl<'a> ValleyScan<'a> {
    pub fn new(model: &'a Model) -> Self {
        Self { model, changes: vec![(0, 0); model.sections() + 1] }
    }

    pub fn next_move(
        &mut self,
        skyline: &mut Skyline,
        span: &Range<usize>,
        branching: &Branching,
    ) -> Result<Move, Conflict> {
        let mut best: Option<(f32, usize, Valley)> = None;
        let mut from = span.start;
        skyline.steps += 50 + 2 * span.len() as u64;
        while let Some(valley) = next_valley(skyline, from..span.end) {
            from = valley.sections.end;
            match self.most_urgent_section(skyline, &valley, branching)? {
                Some((urgency, section)) if best.as_ref().is_none_or(|best| urgency > best.0) => {
                    best = Some((urgency, section, valley));
                }
                None if self.raise_valley(skyline, &valley, span)? => return Ok(Move::Lifted),
                _ => {}
            }
        }
        let Some((_, section, valley)) = best else { return self.lift_all(skyline, span) };
        let slabs = self.model.slabs_starting_in(&(valley.sections.start..section + 1));
        skyline.steps += 3 * slabs.len() as u64;
        let candidates =
            slabs.iter().filter(|it| section < it.sections().end && self.is_candidate(skyline, it, &valley));
        let best_candidate = candidates
            .map(|slab| (branching.score(slab, &valley), slab.block()))
            .max_by(|a, b| a.0.total_cmp(&b.0));
        Ok(Move::Try(best_candidate.expect("the section was chosen for its candidates").1))
    }

    /// Whether the slab's block rests on the valley's floor, with no room for another beneath it anywhere.
    fn is_candidate(&self, skyline: &Skyline, slab: &Slab, valley: &Valley) -> bool {
        let is_level =
            |slab: &Slab| skyline.floor[slab.sections()].iter().all(|&floor| floor == valley.floor);
        (skyline.low[slab.block()] == valley.floor && !skyline.floats(slab.block()))
            && (slab.is_whole || self.model.blocks[slab.block()].slabs.iter().all(is_level))
    }

    /// Also checks that what reaches out of the valley fits above its lower wall.
    fn most_urgent_section(
        &mut self,
        skyline: &mut Skyline,
        valley: &Valley,
        branching: &Branching,
    ) -> Result<Option<(f32, usize)>, Conflict> {
        let Range { start, end } = valley.sections;
        self.changes[start..=end].fill((0, 0));
        let slabs = self.model.slabs_starting_in(&valley.sections);
        skyline.steps += (20 + 4 * slabs.len() + 5 * (end - start)) as u64;
        for slab in
            slabs.iter().filter(|slab| (slab.sections().end <= end) & (skyline.low[slab.block()] != DONE))
        {
            let (count, height) = (i64::from(self.is_candidate(skyline, slab, valley)), slab.height as i64);
            for (at, sign) in [(slab.sections().start, 1), (slab.sections().end, -1)] {
                self.changes[at].0 += sign * count;
                self.changes[at].1 += sign * height;
            }
        }
        let headroom = skyline.ceiling.saturating_sub(valley.walls[0].min(valley.walls[1]));
        let (mut candidates, mut inside, mut best) = (0, 0, None);
        for section in start..end {
            candidates += self.changes[section].0;
            inside += self.changes[section].1;
            if skyline.load[section] - inside as u64 > headroom {
                return Err(Conflict(section));
            }
            if candidates > 0 {
                let urgency = branching.urgency(section, candidates, skyline.slack(section));
                if best.is_none_or(|(most, _)| urgency > most) {
                    best = Some((urgency, section));
                }
            }
        }
        Ok(best)
    }

    /// Raises the floor of a valley that has no candidate, since a block that floats inside it cannot start below
    /// all the other blocks. Returns whether the floor rose.
    ///
    /// It is enough to search the packings with the lowest centre of mass, and swapping two blocks with the same
    /// lifetime keeps a packing among those. In such a packing a floating block lies on one that is not placed yet.
    /// So the lowest block that floats inside the valley lies on one of the others, and nothing still to be placed
    /// here is below `level`. If a block fitted between where it rests and `level`, moving it there would lower the
    /// centre of mass, so that is a conflict.
    fn raise_valley(
        &self,
        skyline: &mut Skyline,
        valley: &Valley,
        span: &Range<usize>,
    ) -> Result<bool, Conflict> {
        let Range { start, end } = valley.sections;
        let floats_inside = |skyline: &Skyline, slab: &Slab| {
            let is_inside = start <= slab.sections().start && slab.sections().end <= end;
            is_inside && slab.is_whole && skyline.floats(slab.block()) && skyline.low[slab.block()] != DONE
        };
        let others = skyline.slabs_over(start..end, span).filter(|slab| !floats_inside(skyline, slab));
        let level = others.map(|slab| skyline.low[slab.block()]).min().ok_or(Conflict(start))?;
        skyline.steps += 3 * self.model.slabs_starting_in(&(span.start..end)).len() as u64;
        for slab in self.model.slabs_starting_in(&valley.sections) {
            if floats_inside(skyline, slab) {
                // It would fit in the space that stays empty, so the packing would not be fully lowered.
                if skyline.rest[slab.block()] + slab.height <= level {
                    return Err(Conflict(slab.sections().start));
                }
                skyline.lift(slab.block(), level)?;
            }
        }
        Ok(level > valley.floor)
    }

    /// Blocks with gaps can make each valley wait for another. Still, none can be below the lowest that rests.
    fn lift_all(&self, skyline: &mut Skyline, span: &Range<usize>) -> Result<Move, Conflict> {
        let Some(section) = span.clone().find(|&section| skyline.load[section] > 0) else {
            return Ok(Move::Finished);
        };
        let blocks = self.model.slabs_starting_in(span).iter().map(Slab::block);
        skyline.steps += 4 * blocks.len() as u64;
        let resting = blocks.clone().filter(|&block| !skyline.floats(block));
        let level = resting.map(|block| skyline.low[block]).min().ok_or(Conflict(section))?;
        blocks.into_iter().try_for_each(|block| skyline.lift(block, level))?;
        Ok(Move::Lifted)
    }
}

fn next_valley(skyline: &Skyline, within: Range<usize>) -> Option<Valley> {
    let mut start = within.start;
    while start < within.end {
        let floor = skyline.floor[start];
        let mut end = start + 1;
        while skyline.crossing[end] > 0 && skyline.floor[end] == floor {
            end += 1;
        }
        let before = if skyline.crossing[start] > 0 { skyline.floor[start - 1] } else { DONE };
        let after = if skyline.crossing[end] > 0 { skyline.floor[end] } else { DONE };
        if floor < before.min(after) {
            return Some(Valley { sections: start..end, floor, walls: [before, after] });
        }
        start = end;
    }
    None
}
