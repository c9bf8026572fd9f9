//! Depth-first search over a skyline, with restarts.

use std::ops::Range;

use super::Verdict;
use super::branching::Branching;
use super::model::Model;
use super::skyline::{Conflict, Skyline};
use super::valleys::{Move, ValleyScan};
use crate::pack::meter::Meter;

/// The conflicts between two restarts are this times a term of Luby's sequence.
const CONFLICTS_PER_DESCENT: u64 = 100;

/// What the skyline counts as a step costs about this many of the meter's.
const STEP_COST: u64 = 2;

/// A block that was placed, and has yet to be tried higher up.
struct Choice {
    block: usize,
    /// The sections on which the choice has any effect. They lie within those of the choice before.
    span: Range<usize>,
    mark: usize,
}

pub(super) struct SkylineSearch<'a> {
    model: &'a Model,
    capacity: u64,
    skyline: Skyline<'a>,
    scan: ValleyScan<'a>,
    branching: Branching<'a>,
    choices: Vec<Choice>,
    /// The span that is finished before any other is looked at.
    span: Range<usize>,
    restarts: u64,
    conflicts_left: u64,
}

impl<'a> SkylineSearch<'a> {
    pub fn new(model: &'a Model, capacity: u64, seed: u64) -> Self {
        Self {
            model,
            capacity,
            skyline: Skyline::new(model, capacity),
            scan: ValleyScan::new(model),
            branching: Branching::new(model, seed),
            choices: Vec::new(),
            span: 0..model.sections(),
            restarts: 0,
            conflicts_left: 0,
        }
    }

    /// Starts again for another capacity, with what it has learnt.
    pub fn set_capacity(&mut self, capacity: u64) {
        (self.capacity, self.skyline) = (capacity, Skyline::new(self.model, capacity));
        self.choices.clear();
        (self.restarts, self.conflicts_left) = (0, 0);
    }

    pub fn run(&mut self, meter: &mut Meter) -> Verdict {
        while meter.spend(STEP_COST * std::mem::take(&mut self.skyline.steps)) {
            if self.conflicts_left == 0 {
                self.restart();
            }
            match self.advance() {
                Ok(false) => {}
                Ok(true) => {
                    return Verdict::Fits(self.skyline.rest.iter().map(|it| it * self.model.unit).collect());
                }
                Err(conflict) => {
                    if self.backtrack(conflict).is_none() {
                        return Verdict::NeedsAtLeast(self.model.capacity_after(self.capacity));
                    }
                }
            }
        }
        Verdict::Undecided
    }

    /// Makes one move. Returns whether all blocks are placed.
    fn advance(&mut self) -> Result<bool, Conflict> {
        self.skyline.propagate()?;
        match self.scan.next_move(&mut self.skyline, &self.span, &self.branching)? {
            Move::Try(block) => {
                self.span = self.skyline.span_around(self.model.blocks[block].hull.start);
                self.choices.push(Choice { block, span: self.span.clone(), mark: self.skyline.mark() });
                self.skyline.place(block, &self.span)?;
            }
            Move::Lifted => {}
            Move::Finished if self.span.len() == self.model.sections() => return Ok(true),
            Move::Finished => self.widen(),
        }
        Ok(false)
    }

    /// Leaves a finished span. Changing it cannot resolve a conflict elsewhere, so its choices are never revisited.
    /// If no other choice came before them, they also survive restarts.
    fn widen(&mut self) {
        while self.choices.pop_if(|choice| choice.span == self.span).is_some() {}
        self.span = self.choices.last().map_or(0..self.model.sections(), |choice| choice.span.clone());
    }

    /// Reverses the last choice. `None` if there is none left.
    fn backtrack(&mut self, Conflict(section): Conflict) -> Option<()> {
        self.branching.note_conflict(section, &self.skyline);
        self.conflicts_left -= 1;
        loop {
            let Choice { block, span, mark } = self.choices.pop()?;
            self.skyline.undo_to(mark);
            self.span = span;
            if self.skyline.refuse(block, &self.span).is_ok() {
                return Some(());
            }
        }
    }

    fn restart(&mut self) {
        if let Some(first) = self.choices.first() {
            self.skyline.undo_to(first.mark);
        }
        self.choices.clear();
        self.span = 0..self.model.sections();
        self.restarts += 1;
        self.conflicts_left = CONFLICTS_PER_DESCENT * luby(self.restarts);
        self.branching.randomize();
        self.skyline.steps += 30 * self.model.slabs.len() as u64;
    }
}

/// 1, 1, 2, 1, 1, 2, 4, 1, … from term 1 on. It has no limit, so some descent runs to its end.
fn luby(mut term: u64) -> u64 {
    while !(term + 1).is_power_of_two() {
        term -= (1 << term.ilog2()) - 1;
    }
    term.div_ceil(2)
}
