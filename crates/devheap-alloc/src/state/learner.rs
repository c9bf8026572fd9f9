//! When a heap watches, plans, follows its plan and gives it up.

use std::sync::Arc;

use devheap_backend::Result;
use devheap_core::ExtentId;

use super::arena::{ArenaId, Tenure};
use super::{Fence, Lease, State};
use crate::Stats;
use crate::driver::DeviceMarker;
use crate::learning::{Lesson, Plan, Watch};

/// A watch that has seen no repeat in this many steps ends.
const STEPS_PER_WATCH: u32 = 5;

/// A step goes badly if more than this fraction of its requests miss, or if a band lacks memory at its end.
const MISS_SHARE: u64 = 8;

/// A plan is dropped after this many bad steps in a row.
const PATIENCE: u32 = 3;

/// A plan that has served this many steps well was worth making, so the next watch starts at once.
const WORTHWHILE: u32 = 32;

/// A plan may make the heap larger by this fraction, or by this many pages for each band.
const SLACK_SHARE: u64 = 256;
const SLACK_PAGES: u64 = 4;

#[derive(Debug)]
pub(super) struct Learner {
    phase: Phase,
    /// The steps to let pass after the next failure. It doubles, so work that never repeats soon pays nothing.
    next_rest: u32,
    at_last_mark: Requests,
    has_seen_too_long_a_step: bool,
}

/// Counts of requests.
#[derive(Clone, Copy, Debug, Default)]
struct Requests {
    served: u64,
    /// Those of streams that have a band.
    looked_up: u64,
}

#[derive(Debug)]
enum Phase {
    Off,
    Resting { steps_left: u32 },
    Watching(Watch),
    Following(Record),
}

/// How a plan is doing.
#[derive(Debug)]
struct Record {
    /// What the heap may hold for the plan's sake.
    ceiling: u64,
    /// The requests in a step.
    lines: u64,
    misses_in_step: u64,
    bad_steps_in_a_row: u32,
    good_steps: u32,
}

type Markers = Vec<(Fence, Arc<DeviceMarker>)>;

/// What is to be done at a mark, without the lock.
#[derive(Debug)]
pub(crate) enum Chore {
    Study(Lesson),
    /// Give the bands the memory that they lack.
    Furnish,
    /// Release the memory of a plan that was dropped.
    Vacate,
}

impl Learner {
    pub fn new(learns: bool) -> Self {
        let phase = if learns { Phase::Resting { steps_left: 0 } } else { Phase::Off };
        Self { phase, next_rest: 0, at_last_mark: Requests::default(), has_seen_too_long_a_step: false }
    }

    pub fn is_watching(&self) -> bool {
        matches!(self.phase, Phase::Watching(_))
    }

    /// `None` without a plan.
    pub fn ceiling(&self) -> Option<u64> {
        if let Phase::Following(record) = &self.phase { Some(record.ceiling) } else { None }
    }

    pub fn note_freed(&mut self, lease: &Lease) {
        if let Phase::Watching(watch) = &mut self.phase {
            watch.note_freed((lease.arena, lease.block.id()));
        }
    }

    /// The block's home stream may use its bytes again.
    pub fn note_vacated(&mut self, arena: ArenaId, block: ExtentId) {
        if let Phase::Watching(watch) = &mut self.phase {
            watch.note_vacated((arena, block));
        }
    }
}

impl State {
    pub fn end_step(&mut self) -> Result<Option<Chore>> {
        if self.learner.is_watching() {
            self.poll_pending()?;
        }
        let step = self.take_requests_of_step();
        Ok(match &mut self.learner.phase {
            Phase::Off => None,
            // Several threads may each mark the end of the same step.
            Phase::Watching(_) | Phase::Following(_) if step.served == 0 => None,
            Phase::Resting { steps_left: 0 } => {
                self.enter(Phase::Watching(Watch::default()));
                None
            }
            Phase::Resting { steps_left } => {
                *steps_left -= 1;
                None
            }
            Phase::Watching(watch) if watch.steps < STEPS_PER_WATCH => Some(Chore::Study(watch.end_step())),
            Phase::Watching(_) => {
                self.rest();
                None
            }
            Phase::Following(_) => self.judge_step(step),
        })
    }

    fn take_requests_of_step(&mut self) -> Requests {
        let Stats { allocations, plan_hits, plan_misses, .. } = self.stats;
        let now = Requests { served: allocations, looked_up: plan_hits + plan_misses };
        let before = std::mem::replace(&mut self.learner.at_last_mark, now);
        Requests { served: now.served - before.served, looked_up: now.looked_up - before.looked_up }
    }

    fn judge_step(&mut self, step: Requests) -> Option<Chore> {
        let is_furnished = self.is_furnished();
        let Phase::Following(record) = &mut self.learner.phase else { return None };
        // Requests that are missing from the bands while others pass them by have moved to a stream that has none.
        let moved = record.lines.min(step.served).saturating_sub(step.looked_up);
        if (std::mem::take(&mut record.misses_in_step) + moved) * MISS_SHARE <= record.lines && is_furnished {
            (record.bad_steps_in_a_row, record.good_steps) = (0, record.good_steps.saturating_add(1));
        } else {
            record.bad_steps_in_a_row += 1;
        }
        if record.good_steps >= WORTHWHILE {
            self.learner.next_rest = 0;
        }
        if record.bad_steps_in_a_row == PATIENCE {
            self.rest();
            return Some(Chore::Vacate);
        }
        self.bands.iter_mut().flatten().for_each(|band| band.start_next_lap());
        self.arenas[ArenaId::PLANNED.index()].fit.set_indexed(false);
        (!is_furnished).then_some(Chore::Furnish)
    }

    /// Takes up a plan, unless it needs more memory than best fit did.
    pub fn adopt(&mut self, plan: Plan) -> bool {
        let Phase::Watching(watch) = &self.learner.phase else { return false };
        let (settings, bands) = (&self.settings, || plan.bands.iter().flatten());
        let held = watch.peak_reserved.max(self.stats.reserved_bytes);
        let slack = (held / SLACK_SHARE).max(SLACK_PAGES * settings.granularity * bands().count() as u64);
        let ceiling = settings.budget.min(held + slack);
        let largest = settings.largest_region.min(ceiling);
        let needed = bands()
            .try_fold(self.immovable_bytes().saturating_sub(plan.carried_bytes), |needed, band| {
                (band.height <= largest).then(|| needed.saturating_add(self.size_of(band)))
            });
        let lines = bands().map(|band| band.lines() as u64).sum();
        if lines == 0 || needed.is_none_or(|needed| needed > ceiling) {
            return false;
        }
        let record = Record { ceiling, lines, misses_in_step: 0, bad_steps_in_a_row: 0, good_steps: 0 };
        self.enter(Phase::Following(record));
        self.bands = plan.bands;
        self.stats.plans += 1;
        true
    }

    pub fn give_up_watching(&mut self) {
        if self.learner.is_watching() {
            self.rest();
        }
    }

    pub fn has_seen_too_long_a_step(&self) -> bool {
        self.learner.has_seen_too_long_a_step
    }

    pub(super) fn watch_alloc(&mut self, lease: &Lease, size: u64) {
        let Phase::Watching(watch) = &mut self.learner.phase else { return };
        watch.peak_reserved = watch.peak_reserved.max(self.stats.reserved_bytes);
        if !watch.note_alloc((lease.arena, lease.block.id()), lease.home, size) {
            self.learner.has_seen_too_long_a_step = true;
            self.rest();
        }
    }

    pub(super) fn count_miss(&mut self) {
        let Phase::Following(record) = &mut self.learner.phase else { return };
        self.stats.plan_misses += 1;
        record.misses_in_step += 1;
        // The caller has gone on to other work, and may never mark a step again.
        if record.misses_in_step > (u64::from(PATIENCE) * record.lines).max(1 << 16) {
            self.rest();
        }
    }

    fn rest(&mut self) {
        let steps_left = self.learner.next_rest;
        self.learner.next_rest = steps_left.saturating_mul(2).max(2 * STEPS_PER_WATCH);
        self.enter(Phase::Resting { steps_left });
    }

    fn enter(&mut self, phase: Phase) {
        let has_plan = matches!(phase, Phase::Following(_));
        let arena = &mut self.arenas[ArenaId::PLANNED.index()];
        arena.tenure = if has_plan { Tenure::Shared } else { Tenure::Draining };
        arena.fit.set_indexed(!has_plan);
        self.bands.clear();
        self.learner.phase = phase;
        self.refresh_timelines();
    }

    /// What to wait for until all freed memory is idle. `None` during a capture, when that cannot be.
    pub fn markers_to_settle(&mut self) -> Result<Option<Markers>> {
        if self.is_capturing() {
            return Ok(None);
        }
        let mut markers = Vec::new();
        for slot in self.streams_holding_memory() {
            let timeline = &mut self.timelines[slot];
            timeline.poll()?;
            markers.extend(
                timeline.marker_after(usize::MAX).map(|(tick, marker)| (Fence { slot, tick }, marker)),
            );
        }
        Ok(Some(markers))
    }
}
