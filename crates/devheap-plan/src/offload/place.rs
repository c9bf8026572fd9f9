//! Gives every stay an offset.

use std::cmp::Reverse;
use std::ops::Range;

use super::problem::Problem;
use super::repair::repair;
use super::stay::Stay;
use crate::occupancy::Occupancy;

/// Copies that were not paced get one in this many of their gap's ops as a margin.
const GAP_PER_MARGIN: usize = 10;

/// Packs the stays by first fit: the permanent ones, then the largest, and among equals the longest.
/// One that finds no room is cut at its longest gap.
pub(super) fn place(problem: &Problem, mut stays: Vec<Stay>) -> Vec<Stay> {
    stays.sort_by_cached_key(|stay| {
        (problem.is_permanent(stay), problem.sizes[stay.tensor], stay.lead + stay.ops() + stay.trail)
    });
    // Ops need their bytes. Copies only want theirs, and an overlap there costs time.
    let mut needed = Occupancy::new(problem.ops());
    let mut wanted = Occupancy::new(problem.ops());
    let (mut placed, mut homeless) = (Vec::with_capacity(stays.len()), Vec::new());
    while let Some(mut stay) = stays.pop() {
        let size = problem.sizes[stay.tensor];
        if size == 0 {
            placed.push(stay);
            continue;
        }
        let with_margins = move |halves: usize| {
            let (lead, trail) = (stay.lead * halves / 2, stay.trail * halves / 2);
            problem.with_margins(&Stay { lead, trail, ..stay })
        };
        let fit = |(occupancy, halves): (&Occupancy, usize)| {
            let taken = with_margins(halves).flat_map(|ops| occupancy.taken(ops));
            problem.space().first_fit(size, taken.collect())
        };
        let attempts = [(&wanted, 2), (&wanted, 1), (&needed, 2), (&needed, 1), (&needed, 0)];
        let is_distinct = |&(_, halves): &(_, usize)| halves == 2 || stay.lead + stay.trail > 0;
        let found = attempts.into_iter().filter(is_distinct).find_map(fit);
        if let Some(offset) = found {
            stay.offset = offset;
            with_margins(0).for_each(|ops| needed.insert(ops, problem.bytes(&stay)));
            with_margins(2).for_each(|ops| wanted.insert(ops, problem.bytes(&stay)));
            placed.push(stay);
        } else if let Some(gap) = longest_gap(problem, &stay) {
            stays.extend(cut_with_margins(problem, stay, gap));
        } else {
            homeless.push(stay);
        }
    }
    repair(problem, placed, homeless)
}

/// Among equals the most central, so that cutting again and again halves the stay.
fn longest_gap(problem: &Problem, stay: &Stay) -> Option<Range<usize>> {
    let centre = stay.first.midpoint(stay.last);
    problem.gaps(stay).max_by_key(|gap| (gap.len(), Reverse(gap.start.abs_diff(centre))))
}

fn cut_with_margins(problem: &Problem, stay: Stay, gap: Range<usize>) -> Vec<Stay> {
    let (ops, margin) = (problem.ops(), gap.len() / GAP_PER_MARGIN);
    let mut pieces = problem.cut(stay, [gap.clone()]);
    for piece in &mut pieces {
        if piece.first == gap.end % ops {
            piece.lead = margin;
        }
        if (piece.last + 1) % ops == gap.start % ops && problem.download_after(piece).is_some() {
            piece.trail = margin;
        }
    }
    pieces
}
