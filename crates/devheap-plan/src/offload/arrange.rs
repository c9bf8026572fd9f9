//! Offsets for one op's tensors on an empty device, which is the least that a plan needs.

use std::cmp::Reverse;

use super::PlanError;
use super::problem::Problem;
use crate::occupancy::{ByteSet, Space};

/// Fitting tensors into ranges of limited length is bin packing, which is solved exactly for up to this many.
const EXACT_TENSORS: usize = 10;

/// Refuses a budget in which some op cannot be arranged.
pub(super) fn check_budget(problem: &Problem) -> Result<(), PlanError> {
    let mut largest = (0, Reverse(0));
    for op in 0..problem.ops() {
        let Some(Arrangement { height, .. }) = arrange(problem, op) else {
            return Err(PlanError::Invalid(format!("the tensors of op {op} do not fit in 64-bit offsets")));
        };
        largest = largest.max((height, Reverse(op)));
    }
    let (needed, Reverse(op)) = largest;
    if needed <= problem.limits.budget { Ok(()) } else { Err(PlanError::BudgetTooSmall { op, needed }) }
}

#[derive(Clone, Default)]
pub(super) struct Arrangement {
    /// In the order of the op's operands.
    pub offsets: Vec<u64>,
    height: u64,
}

/// An arrangement within the budget, or else the lowest that was found.
pub(super) fn arrange(problem: &Problem, op: usize) -> Option<Arrangement> {
    let space = Space { end: u64::MAX, ..problem.space() };
    let sizes: Vec<u64> = problem.operands[op].iter().map(|&tensor| problem.sizes[tensor]).collect();
    let greedy = first_fit(space, &sizes);
    let too_high = greedy.as_ref().is_none_or(|it| it.height > problem.limits.budget.max(space.max_range));
    if too_high && sizes.len() <= EXACT_TENSORS { lowest(space, &sizes) } else { greedy }
}

fn first_fit(space: Space, sizes: &[u64]) -> Option<Arrangement> {
    let (mut taken, mut arrangement) = (ByteSet::default(), Arrangement::default());
    for &size in sizes {
        let offset = space.first_fit(size, vec![taken.runs()])?;
        taken.insert(offset..offset + size);
        arrangement.offsets.push(offset);
        arrangement.height = arrangement.height.max(offset + size);
    }
    Some(arrangement)
}

/// The lowest stack of a set is the lowest stack of all but one of its tensors, with that one on top.
fn lowest(space: Space, sizes: &[u64]) -> Option<Arrangement> {
    let mut stacks = vec![Some((0, 0))];
    for set in 1..1usize << sizes.len() {
        let on_top = |top: usize| {
            let (below, _) = stacks[set ^ 1 << top]?;
            Some((space.next_offset(below, sizes[top])? + sizes[top], top))
        };
        stacks.push((0..sizes.len()).filter(|top| set & 1 << top != 0).filter_map(on_top).min());
    }
    let mut set = stacks.len() - 1;
    let mut arrangement = Arrangement { offsets: vec![0; sizes.len()], height: stacks[set]?.0 };
    while set != 0 {
        let (height, top) = stacks[set]?;
        arrangement.offsets[top] = if sizes[top] == 0 { 0 } else { height - sizes[top] };
        set ^= 1 << top;
    }
    Some(arrangement)
}
