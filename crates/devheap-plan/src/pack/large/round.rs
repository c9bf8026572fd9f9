//! Passes over the same items, each in an order that has learnt from those before.

use std::cmp::Reverse;

use fastrand::Rng;

use super::priorities::Priorities;
use super::{FirstFit, Skyline};
use crate::pack::meter::Meter;
use crate::pack::problem::{Item, Problem};

/// How many passes the first round waits for a gain. Each later round waits one more.
const PATIENCE: usize = 8;

const SETUP_STEPS_PER_ITEM: u64 = 400;
const UPDATE_STEPS_PER_ITEM: u64 = 180;
const STEPS_PER_SECTION: u64 = 20;
const FIT_STEPS_PER_SECTION: u64 = 100;

/// A core is completed once its passes have placed this many times as many items as that will, so that each
/// takes about half of the time.
const PLACEMENTS_PER_COMPLETED_ITEM: usize = 4;

enum Stage<'a> {
    /// Between passes.
    Ordering,
    Stacking,
    /// Giving the core its real offsets, where the skyline only approximates them.
    Refitting(FirstFit<'a>),
    /// Fitting the rest around the lowest packing of the core.
    Completing(FirstFit<'a>),
}

/// What came of some work on a round.
pub(super) enum Progress<'r> {
    Working,
    /// Valid offsets for all items.
    Packed(&'r [u64]),
    /// More passes are not worth their time.
    Stale,
}

/// Packs the *core*, which is the items that live in a crowded section, again and again.
pub(super) struct Round<'a> {
    problem: &'a Problem,
    core: Vec<usize>,
    rest: Vec<usize>,
    priorities: Priorities<'a>,
    /// Without it, passes are by first fit alone.
    skyline: Option<Skyline<'a>>,
    needs_refit: bool,
    stage: Stage<'a>,
    offsets: Vec<u64>,
    /// The lowest height of the core, and its offsets if they are yet to be completed.
    lowest: u64,
    pending: Option<Vec<u64>>,
    passes: usize,
    last_completion: usize,
    /// The number of passes at which the round is stale.
    deadline: usize,
    patience: usize,
}

impl<'a> Round<'a> {
    /// The core is the items in sections whose load is at least `crowded`. After `earlier` rounds, the priorities
    /// are random and the round waits longer for a gain.
    pub fn new(problem: &'a Problem, crowded: u64, earlier: usize, rng: &mut Rng, meter: &mut Meter) -> Self {
        let Problem { items, loads, .. } = problem;
        let mut before = vec![0; loads.len() + 1];
        for (section, &load) in loads.iter().enumerate() {
            before[section + 1] = before[section] + usize::from(load >= crowded);
        }
        let is_core = |item: &Item| {
            item.fixed.is_some()
                || item.pieces.iter().any(|it| before[it.sections.start] < before[it.sections.end])
        };
        let (core, rest): (Vec<_>, Vec<_>) =
            (0..items.len()).filter(|&at| !items[at].pieces.is_empty()).partition(|&at| is_core(&items[at]));
        let needs_refit = !core.iter().all(|&at| Skyline::is_exact_for(&items[at], problem));
        meter.spend(
            SETUP_STEPS_PER_ITEM * core.len() as u64 + STEPS_PER_SECTION * (loads.len() + items.len()) as u64,
        );
        let patience = PATIENCE + earlier;
        let priorities = if earlier == 0 { Priorities::by_length } else { Priorities::random };
        Self {
            problem,
            priorities: priorities(problem, rng),
            skyline: (!needs_refit || earlier == 0 || rng.u8(0..3) > 0).then(|| Skyline::new(problem, &core)),
            core,
            rest,
            needs_refit,
            stage: Stage::Ordering,
            offsets: items.iter().map(|item| item.fixed.unwrap_or(0)).collect(),
            lowest: u64::MAX,
            pending: None,
            passes: 0,
            last_completion: 0,
            deadline: patience,
            patience,
        }
    }

    /// Works until the end of a stage or of the meter. `goal` is at least the peak load.
    pub fn advance(&mut self, to_beat: u64, goal: u64, rng: &mut Rng, meter: &mut Meter) -> Progress<'_> {
        match &mut self.stage {
            Stage::Ordering => return self.choose_next_stage(to_beat, goal, meter),
            Stage::Stacking => {
                if self.skyline.as_mut().is_some_and(|skyline| skyline.run(&mut self.offsets, meter)) {
                    if self.needs_refit {
                        self.stage = Stage::Refitting(self.first_fit(self.core_from_the_bottom(), meter));
                    } else {
                        self.end_pass(to_beat, goal, rng);
                    }
                }
            }
            Stage::Refitting(fit) => {
                if fit.run(&mut self.offsets, meter) {
                    self.end_pass(to_beat, goal, rng);
                }
            }
            Stage::Completing(fit) => {
                if fit.run(&mut self.offsets, meter) {
                    self.stage = Stage::Ordering;
                    if self.problem.height_of(&self.offsets) > self.lowest.max(goal) {
                        // The core is too small to decide the height.
                        self.deadline = 0;
                    }
                    return Progress::Packed(&self.offsets);
                }
            }
        }
        Progress::Working
    }

    fn choose_next_stage(&mut self, to_beat: u64, goal: u64, meter: &mut Meter) -> Progress<'_> {
        let is_stale = self.passes >= self.deadline || self.lowest <= goal;
        let placements = (self.passes - self.last_completion) * self.core.len();
        let is_due = is_stale || placements >= PLACEMENTS_PER_COMPLETED_ITEM * self.rest.len();
        if let Some(offsets) = self.pending.take_if(|_| is_due && self.lowest < to_beat) {
            (self.offsets, self.last_completion) = (offsets, self.passes);
            if self.rest.is_empty() {
                return Progress::Packed(&self.offsets);
            }
            self.start_completing(meter);
        } else if is_stale {
            return Progress::Stale;
        } else {
            self.start_pass(meter);
        }
        Progress::Working
    }

    fn start_pass(&mut self, meter: &mut Meter) {
        let sections = self.problem.loads.len() as u64;
        meter.spend(UPDATE_STEPS_PER_ITEM * self.core.len() as u64 + STEPS_PER_SECTION * sections);
        let mut order = self.priorities.order(&self.core);
        self.stage = match &mut self.skyline {
            Some(skyline) => {
                order.retain(|&at| self.problem.items[at].fixed.is_none());
                skyline.restart(order, 0);
                Stage::Stacking
            }
            None => Stage::Refitting(self.first_fit(order, meter)),
        };
    }

    fn end_pass(&mut self, to_beat: u64, goal: u64, rng: &mut Rng) {
        let top = |&at: &usize| self.offsets[at] + self.problem.items[at].size;
        let height = self.core.iter().map(top).max().unwrap_or(0);
        self.passes += 1;
        if height < self.lowest {
            (self.lowest, self.pending) = (height, Some(self.offsets.clone()));
            // Gains come ever more slowly, and a round in the lead has earned the time.
            let earned = if height < to_beat { self.passes } else { self.passes / 4 };
            self.deadline = self.deadline.max(self.passes + self.patience + earned);
        }
        self.priorities.update(&self.core, &self.offsets, goal, rng);
        self.stage = Stage::Ordering;
    }

    fn start_completing(&mut self, meter: &mut Meter) {
        let items = &self.problem.items;
        self.rest.sort_by_cached_key(|&at| {
            let length: usize = items[at].pieces.iter().map(|piece| piece.sections.len()).sum();
            Reverse((items[at].size, length))
        });
        let mut fit = self.first_fit(self.core_from_the_bottom(), meter);
        fit.enqueue(self.rest.iter().copied());
        self.stage = Stage::Completing(fit);
    }

    fn core_from_the_bottom(&self) -> Vec<usize> {
        let mut order = self.core.clone();
        order.sort_by_cached_key(|&at| self.offsets[at]);
        order
    }

    fn first_fit(&self, order: Vec<usize>, meter: &mut Meter) -> FirstFit<'a> {
        meter.spend(FIT_STEPS_PER_SECTION * self.problem.loads.len() as u64);
        let (fixed, loose): (Vec<_>, Vec<_>) =
            order.into_iter().partition(|&at| self.problem.items[at].fixed.is_some());
        let mut fit = FirstFit::new(self.problem);
        fit.enqueue(fixed.into_iter().chain(loose));
        fit
    }
}
