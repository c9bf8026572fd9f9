//! Asks the packer for offsets that cut no stay, where first fit found none.

use super::problem::Problem;
use super::stay::Stay;
use crate::pack::{self, Buffer, Options};

/// The packer's effort grows with the step and no faster.
const EFFORT_PER_STAY: u64 = 25;
const MIN_EFFORT: u64 = 10_000;

/// The stays within the budget, with the margins that their copies want or else with none.
pub(super) fn squeeze(problem: &Problem, stays: &[Stay]) -> Option<Vec<Stay>> {
    let has_margins = stays.iter().any(|stay| stay.lead + stay.trail > 0);
    let bare = || stays.iter().map(|&stay| Stay { lead: 0, trail: 0, ..stay }).collect();
    packed(problem, stays.to_vec()).or_else(|| has_margins.then(|| packed(problem, bare()))?)
}

/// The packer counts in units of the alignment, and sees each wall as a fixed buffer of one more unit.
fn packed(problem: &Problem, mut stays: Vec<Stay>) -> Option<Vec<Stay>> {
    let (unit, ops) = (problem.limits.alignment, problem.ops() as i64);
    let (budget, range) = (problem.limits.budget / unit, problem.limits.max_range / unit);
    // There are few: first fit failed, so every range but the last holds a stay.
    let walls = budget.saturating_sub(1) / range;
    let wall = |count: u64| Buffer::new(0..ops, 1).at(count * range + count - 1);
    let buffers = stays.iter().map(|stay| buffer(problem, stay)).chain((1..=walls).map(wall));

    let capacity = budget.checked_add(walls)?;
    let buffers = pack::Problem::new(buffers.collect()).ok().filter(|it| it.lower_bound() <= capacity)?;
    let effort = (EFFORT_PER_STAY * stays.len() as u64).max(MIN_EFFORT);
    let packing = pack::pack(&buffers, &Options::new().capacity(capacity).effort(effort));
    if packing.height > capacity {
        return None;
    }
    for (stay, offset) in stays.iter_mut().zip(packing.offsets) {
        let walls_below = offset / range.saturating_add(1);
        stay.offset = if problem.sizes[stay.tensor] == 0 { 0 } else { (offset - walls_below) * unit };
    }
    Some(stays)
}

/// A stay that crosses the step's boundary lives through the whole step, with a gap.
fn buffer(problem: &Problem, stay: &Stay) -> Buffer {
    let units = problem.sizes[stay.tensor] / problem.limits.alignment;
    let mut runs = problem.with_margins(stay).map(|ops| ops.start as i64..ops.end as i64);
    match (runs.next().unwrap_or_default(), runs.next()) {
        (late, Some(early)) => Buffer::new(early.start..late.end, units).gap(early.end..late.start),
        (only, None) => Buffer::new(only, units),
    }
}
