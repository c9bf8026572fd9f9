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
    let mut fit = FirstFit::new(problem);
    let mut offsets = vec![0; order.len()];
    for (at, item) in order {
        let hint = item.hint.filter(|&hint| hint < stacked && fit.lowest_free(item, hint) == hint);
        offsets[at] = item.fixed.or(hint).unwrap_or_else(|| fit.lowest_free(item, 0));
        fit.insert(item, offsets[at]);
    }
    offsets
}

/// Items that have their place, and the room that they leave.
pub(super) struct FirstFit {
    occupancy: Occupancy,
}

impl FirstFit {
    pub fn new(problem: &Problem) -> Self {
        Self { occupancy: Occupancy::new(problem.loads.len()) }
    }

    pub fn insert(&mut self, item: &Item, offset: u64) {
        item.pieces.iter().for_each(|piece| self.occupancy.insert(piece.sections.clone(), piece.at(offset)));
    }

    /// The lowest offset from `from` on where the item meets nothing.
    pub fn lowest_free(&self, item: &Item, from: u64) -> u64 {
        let mut taken: Vec<_> = (item.pieces.iter())
            .flat_map(|piece| self.occupancy.taken(piece.sections.clone()).map(move |runs| (piece, runs)))
            .collect();
        let mut offset = from.next_multiple_of(item.alignment);
        loop {
            let tried = offset;
            for (piece, runs) in &mut taken {
                *runs = &runs[runs.partition_point(|run| run.end <= piece.at(offset).start)..];
                while let Some(run) = runs.first().filter(|run| run.start < piece.at(offset).end) {
                    offset = offset
                        .max(run.end.saturating_sub(piece.bytes.start))
                        .next_multiple_of(item.alignment);
                    *runs = &runs[1..];
                }
            }
            if offset == tried {
                return offset;
            }
            taken.retain(|(_, runs)| !runs.is_empty());
        }
    }
}
