//! When to follow a plan, to leave it and to make another.

use super::course::Course;
use super::pilot::Pilot;
use super::running::Uses;
use super::store::{Device, Entry, Slot, Store};
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct State {
    pub store: Store,
    /// What the caller allows.
    budget: u64,
    /// What the heap can hold, in whole pages.
    heap_budget: u64,
    course: Option<Course>,
    pub(super) pilot: Option<Pilot>,
    /// The memory that the course was last planned for, with or without success.
    planned_for: u64,
    /// What the heap's other users need during a step, beyond what they hold between steps.
    headroom: u64,
    /// Set during a step: the most that they have been seen to need in it.
    others_peak: Option<u64>,
    pub(super) is_allocating: bool,
}

fn usable_budget(store: &Store) -> u64 {
    let budget = store.heap.budget();
    budget - budget % store.heap.granularity()
}

impl State {
    pub(super) fn new(store: Store, budget: u64) -> Self {
        let heap_budget = usable_budget(&store);
        Self {
            store,
            budget,
            heap_budget,
            course: None,
            pilot: None,
            planned_for: 0,
            headroom: 0,
            others_peak: None,
            is_allocating: false,
        }
    }

    /// Plans for the whole budget. After an error, nothing has changed.
    pub fn set_course(&mut self, course: Course) -> Result<()> {
        let budget = self.budget.min(self.heap_budget);
        self.pilot = course.plan(&mut self.store, budget)?;
        (self.course, self.planned_for) = (Some(course), budget);
        Ok(())
    }

    pub fn drop_course(&mut self) {
        (self.course, self.pilot) = (None, None);
    }

    /// Plans anew. After an error from that, nothing has changed.
    pub fn set_budget(&mut self, budget: u64) -> Result<()> {
        let usable = budget.min(self.heap_budget);
        if let Some(course) = &self.course {
            (self.pilot, self.planned_for) = (course.plan(&mut self.store, usable)?, usable);
        }
        (self.budget, self.headroom) = (budget, 0);
        self.leave_plan();
        self.store.shrink_to(usable)
    }

    pub fn clear(&mut self) {
        self.drop_course();
        (self.headroom, self.others_peak) = (0, None);
        self.store.clear();
    }

    pub(super) fn start_step(&mut self, follow: bool) {
        (self.heap_budget, self.others_peak) = (usable_budget(&self.store), Some(0));
        if !follow {
            self.leave_plan();
        }
    }

    pub fn end_step(&mut self) {
        if let Some(peak @ 1..) = self.others_peak.take() {
            self.headroom = self.headroom.max(peak.saturating_sub(self.others_bytes()));
        }
        self.store.end_step();
    }

    /// Plans anew if the plan no longer fits beside the heap's other users, or if they have left much more room.
    /// Where there is too little for any plan, the step runs on demand.
    pub(super) fn fit_plan(&mut self) {
        let Some(course) = &self.course else { return };
        let left = self.left_by_others().saturating_sub(self.headroom);
        let room = self.budget.min(left - left % self.store.heap.granularity());
        let is_too_large = match &self.pilot {
            Some(pilot) => pilot.workspaces.is_empty() && pilot.plan.height > room,
            None => room < self.planned_for.min(self.store.stats.planned_bytes),
        };
        if is_too_large || room.saturating_sub(self.planned_for) > self.planned_for / 8 {
            (self.pilot, self.planned_for) = (course.plan(&mut self.store, room).unwrap_or(None), room);
        }
    }

    /// Learns that the heap has no block of `height` bytes, whatever its figures say: its memory is in pieces.
    pub(super) fn shrink_below(&mut self, height: u64) {
        self.headroom = self.left_by_others().saturating_sub(height - height.div_ceil(16));
    }

    pub(super) fn rewind(&mut self) -> Result<()> {
        if !self.pilot.as_mut().map_or(Ok(true), |pilot| pilot.rewind(&mut self.store))? {
            self.leave_plan();
        }
        Ok(())
    }

    /// Follows the plan up to one of its ops, or leaves it.
    pub fn advance(&mut self, op: Option<usize>) -> Result<()> {
        let Some(pilot) = self.pilot.as_mut().filter(|pilot| !pilot.workspaces.is_empty()) else {
            return Ok(());
        };
        if !op.map_or(Ok(false), |op| pilot.advance(&mut self.store, op))? {
            self.leave_plan();
        }
        Ok(())
    }

    /// Gives the heap back the plan's memory that no tensor has. The tensors stay where they are.
    pub fn leave_plan(&mut self) {
        if let Some(pilot) = self.pilot.as_mut().filter(|pilot| !pilot.workspaces.is_empty()) {
            pilot.workspaces.clear();
            pilot.next = 0;
            self.store.stats.plan_interruptions += 1;
        }
    }

    /// Evicts until the budget has room for an op's absent tensors, and lists those with their lengths. The op holds
    /// its other tensors.
    pub(super) fn make_room(
        &mut self,
        uses: Uses<'_>,
        held_bytes: u64,
        absent: &mut Vec<(Slot, u64)>,
    ) -> Result<()> {
        let store = &mut self.store;
        absent.clear();
        for &slot in uses.reads.iter().chain(uses.writes) {
            if let Entry { device: Device::Absent, tensor, .. } = &store.entries[slot] {
                absent.push((slot, tensor.len));
            }
        }
        absent.sort_unstable();
        absent.dedup();
        let lacking = absent.iter().map(|&(slot, _)| store.padded_len(slot)).fold(0, u64::saturating_add);
        let (needed, budget) = (lacking.saturating_add(held_bytes), self.budget.min(self.heap_budget));
        if needed > budget {
            return Err(Error::BudgetTooSmall {
                op: uses.name.into(),
                smallest_budget_bytes: needed,
                budget_bytes: budget,
            });
        }
        store.shrink_to(self.budget - lacking)
    }

    /// Frees about `lacking` bytes for a request that the heap cannot serve, or as many as it can.
    pub(super) fn reclaim(&mut self, lacking: u64) {
        let target = self.own_bytes().saturating_sub(lacking);
        let others_need = self.heap_budget.saturating_sub(target);
        if let Some(peak) = self.others_peak.as_mut().filter(|_| !self.is_allocating) {
            *peak = others_need.max(*peak);
        }
        self.leave_plan();
        // What cannot leave stays intact, and the request fails with the heap's own error.
        _ = self.store.shrink_to(target);
    }

    fn own_bytes(&self) -> u64 {
        let workspaces = self.pilot.iter().flat_map(|pilot| &pilot.workspaces);
        workspaces.map(|workspace| workspace.span().len).sum::<u64>().max(self.store.stats.resident_bytes)
    }

    fn left_by_others(&self) -> u64 {
        self.heap_budget.saturating_sub(self.others_bytes())
    }

    fn others_bytes(&self) -> u64 {
        self.store.heap.stats().live_bytes.saturating_sub(self.own_bytes())
    }
}
