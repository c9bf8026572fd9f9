//! The first answer: each item at the lowest offset that is free, largest first.

use std::cmp::Reverse;

use super::problem::{Item, Problem};
use crate::occupancy::Occupancy;

pub(super) fn largest_first(problem: &Problem) -> Vec<u64> {
    let mut order: Vec<_> = problem.items.iter().enumerate().collect();
    order.sort_by_cached_key(|(_, item)| {
        let length: usize = item.pieces.iter().map(|piece| piece.sections.len()).sum();
        let start = item.pieces.first().map(|piece| piece.sections.start);
        (item.fixed.is_none(), item.hint.is_none(), Reverse((item.size, length)), start)
    });
    // A hint above this could only overflow.
    let stacked: u64 = problem.items.iter().map(|item| item.size).sum();
    let mut occupancy = Occupancy::new(problem.loads.len());
    let mut offsets = vec![0; order.len()];
    for (at, item) in order {
        let hint = item.hint.filter(|&hint| hint < stacked && lowest_free(&occupancy, item, hint) == hint);
        offsets[at] = item.fixed.or(hint).unwrap_or_else(|| lowest_free(&occupancy, item, 0));
        item.pieces.iter().for_each(|piece| occupancy.insert(piece.sections.clone(), piece.at(offsets[at])));
    }
    offsets
}

/// The lowest offset from `from` on where the item meets nothing.
fn lowest_free(occupancy: &Occupancy, item: &Item, from: u64) -> u64 {
    let mut taken: Vec<_> = (item.pieces.iter())
        .flat_map(|piece| occupancy.taken(piece.sections.clone()).map(move |runs| (piece, runs)))
        .collect();
    let mut offset = from.next_multiple_of(item.alignment);
    loop {
        let tried = offset;
        for (piece, runs) in &mut taken {
            *runs = &runs[runs.partition_point(|run| run.end <= piece.at(offset).start)..];
            while let Some(run) = runs.first().filter(|run| run.start < piece.at(offset).end) {
                offset =
                    offset.max(run.end.saturating_sub(piece.bytes.start)).next_multiple_of(item.alignment);
                *runs = &runs[1..];
            }
        }
        if offset == tried {
            return offset;
        }
        taken.retain(|(_, runs)| !runs.is_empty());
    }
}
