//! Asks the packer for offsets that cut no interval, where first fit found none.

use super::interval::Interval;
use super::problem::Problem;
use crate::pack::{self, Buffer, Options};

/// The packer's effort grows with the step and no faster.
const EFFORT_PER_INTERVAL: u64 = 25;
const MIN_EFFORT: u64 = 10_000;

/// Packs the intervals within the budget: with their margins if possible, or else without.
pub(super) fn repack(problem: &Problem, intervals: &[Interval]) -> Option<Vec<Interval>> {
    let has_margins = intervals.iter().any(|interval| interval.prefetch_ops + interval.writeback_ops > 0);
    let bare = || {
        intervals.iter().map(|&interval| Interval { prefetch_ops: 0, writeback_ops: 0, ..interval }).collect()
    };
    packed(problem, intervals.to_vec()).or_else(|| has_margins.then(|| packed(problem, bare()))?)
}

/// The packer counts in units of the alignment and knows nothing of ranges. A fixed buffer of one extra unit
/// between each two ranges keeps buffers from straddling them.
fn packed(problem: &Problem, mut intervals: Vec<Interval>) -> Option<Vec<Interval>> {
    let (unit, ops) = (problem.limits.alignment, problem.ops() as i64);
    let (budget, range) = (problem.limits.budget / unit, problem.limits.max_range / unit);
    // There cannot be many separators: first fit failed, so every range but the last holds an interval.
    let separators = budget.saturating_sub(1) / range;
    let separator = |count: u64| Buffer::new(0..ops, 1).at(count * range + count - 1);
    let buffers =
        intervals.iter().map(|interval| buffer(problem, interval)).chain((1..=separators).map(separator));

    let capacity = budget.checked_add(separators)?;
    let buffers = pack::Problem::new(buffers.collect()).ok().filter(|it| it.lower_bound() <= capacity)?;
    let effort = (EFFORT_PER_INTERVAL * intervals.len() as u64).max(MIN_EFFORT);
    let packing = pack::pack(&buffers, &Options::new().capacity(capacity).effort(effort));
    if packing.height > capacity {
        return None;
    }
    for (interval, offset) in intervals.iter_mut().zip(packing.offsets) {
        let separators_below = offset / range.saturating_add(1);
        interval.offset =
            if problem.sizes[interval.tensor] == 0 { 0 } else { (offset - separators_below) * unit };
    }
    Some(intervals)
}

/// An interval that crosses the step's boundary lives through the whole step, with a gap.
fn buffer(problem: &Problem, interval: &Interval) -> Buffer {
    let units = problem.sizes[interval.tensor] / problem.limits.alignment;
    let mut runs = problem.with_margins(interval).map(|ops| ops.start as i64..ops.end as i64);
    match (runs.next().unwrap_or_default(), runs.next()) {
        (late, Some(early)) => Buffer::new(early.start..late.end, units).gap(early.end..late.start),
        (only, None) => Buffer::new(only, units),
    }
}
