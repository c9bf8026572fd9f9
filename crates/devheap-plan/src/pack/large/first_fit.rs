//! Placing items one by one, each at the lowest offset that is free.

use std::collections::VecDeque;

use crate::occupancy::Occupancy;
use crate::pack::meter::Meter;
use crate::pack::problem::{Item, Piece, Problem};

const STEPS_PER_PIECE: u64 = 2000;
const STEPS_PER_LIST: u64 = 30;
const STEPS_PER_RUN: u64 = 8;

/// Slower than a skyline, but it fills holes, uses every gap and goes around items that are fixed.
pub(in crate::pack) struct FirstFit<'a> {
    items: &'a [Item],
    occupancy: Occupancy,
    queue: VecDeque<usize>,
}

impl<'a> FirstFit<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        Self { items: &problem.items, occupancy: Occupancy::new(problem.loads.len()), queue: VecDeque::new() }
    }

    /// Items that are fixed must come before all others.
    pub fn enqueue(&mut self, order: impl IntoIterator<Item = usize>) {
        self.queue.extend(order);
    }

    /// Places items while the meter allows, and returns whether it has placed them all.
    pub fn run(&mut self, offsets: &mut [u64], meter: &mut Meter) -> bool {
        while let Some(at) = self.queue.pop_front() {
            let item = &self.items[at];
            let mut steps = STEPS_PER_PIECE * item.pieces.len() as u64;
            offsets[at] = item.fixed.unwrap_or_else(|| self.lowest_free(item, &mut steps));
            self.insert(item, offsets[at]);
            if !meter.spend(steps) {
                break;
            }
        }
        self.queue.is_empty()
    }

    pub fn insert(&mut self, item: &Item, offset: u64) {
        item.pieces.iter().for_each(|piece| self.occupancy.insert(piece.sections.clone(), piece.at(offset)));
    }

    pub fn is_free(&self, item: &Item, offset: u64) -> bool {
        let is_clear = |piece: &Piece| {
            let bytes = piece.at(offset);
            self.occupancy.taken(piece.sections.clone()).all(|runs| {
                let next = runs.partition_point(|run| run.end <= bytes.start);
                runs.get(next).is_none_or(|run| bytes.end <= run.start)
            })
        };
        offset.is_multiple_of(item.alignment) && item.pieces.iter().all(is_clear)
    }

    fn lowest_free(&self, item: &Item, steps: &mut u64) -> u64 {
        let mut taken: Vec<_> = (item.pieces.iter())
            .flat_map(|piece| self.occupancy.taken(piece.sections.clone()).map(move |runs| (piece, runs)))
            .collect();
        let mut offset = 0;
        loop {
            let tried = offset;
            *steps += STEPS_PER_LIST * taken.len() as u64;
            for (piece, runs) in &mut taken {
                *runs = &runs[runs.partition_point(|run| run.end <= piece.at(offset).start)..];
                while let Some(run) = runs.first().filter(|run| run.start < piece.at(offset).end) {
                    offset = offset.max(run.end.saturating_sub(piece.bytes.start));
                    offset = offset.next_multiple_of(item.alignment);
                    *runs = &runs[1..];
                    *steps += STEPS_PER_RUN;
                }
            }
            if offset == tried {
                return offset;
            }
            taken.retain(|(_, runs)| !runs.is_empty());
        }
    }
}
