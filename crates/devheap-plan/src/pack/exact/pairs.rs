//! A slow search that assumes nothing about shapes, for items that can interlock.
//!
//! Each item lies as low as the orders decided so far allow. Two pieces that collide there get one order, then the other.

use std::ops::Range;

use super::Verdict;
use crate::pack::meter::Meter;
use crate::pack::problem::{Piece, Problem};

/// A piece of the item `below` ends where one of `above` may start.
#[derive(Clone, Copy)]
struct Order {
    below: usize,
    end: u64,
    above: usize,
    start: u64,
}

struct Choice {
    order: Order,
    untried: Option<Order>,
    /// The offset of `order.below` when the order was chosen.
    base: u64,
    mark: usize,
}

pub(super) struct PairSearch<'a> {
    problem: &'a Problem,
    capacity: u64,
    /// With their items, in the order of their first sections.
    pieces: Vec<(usize, &'a Piece)>,
    /// A common multiple of the alignments.
    period: u64,
    offsets: Vec<u64>,
    /// For each item, the orders in which it is below.
    orders: Vec<Vec<Order>>,
    /// Items that have risen, and may have to push others up.
    risen: Vec<usize>,
    choices: Vec<Choice>,
    /// Items and their former offsets: one entry for each item and choice at most.
    trail: Vec<(usize, u64)>,
}

impl<'a> PairSearch<'a> {
    pub fn new(problem: &'a Problem, capacity: u64) -> Self {
        let items = &problem.items;
        let mut pieces: Vec<_> = items
            .iter()
            .enumerate()
            .flat_map(|(at, item)| item.pieces.iter().map(move |it| (at, it)))
            .collect();
        pieces.sort_by_key(|(_, piece)| piece.sections.start);
        let multiple = |a: u64, b: u64| if a.is_multiple_of(b) { a } else { a.saturating_mul(b) };
        Self {
            problem,
            capacity,
            pieces,
            period: items.iter().map(|item| item.alignment).fold(1, multiple),
            offsets: items.iter().map(|item| item.fixed.unwrap_or(0)).collect(),
            orders: vec![Vec::new(); items.len()],
            risen: Vec::new(),
            choices: Vec::new(),
            trail: Vec::new(),
        }
    }

    pub fn run(&mut self, meter: &mut Meter) -> Verdict {
        let mut steps = 0;
        while meter.spend(std::mem::take(&mut steps)) {
            if let Some(item) = self.risen.pop() {
                steps = 10 * (1 + self.orders[item].len() as u64);
                if !self.push_up_from(item) && self.backtrack().is_none() {
                    return Verdict::NeedsAtLeast(self.capacity + 1);
                }
            } else if let Some([first, second]) = self.worst_collision(&mut steps) {
                self.choose(first, Some(second));
            } else {
                return Verdict::Fits(self.offsets.clone());
            }
        }
        Verdict::Undecided
    }

    /// Finds the colliding pair that needs the most height to separate, and returns its two orders, the lower
    /// first.
    fn worst_collision(&self, steps: &mut u64) -> Option<[Order; 2]> {
        let mut worst: Option<(u64, [Order; 2])> = None;
        for (at, &(a, one)) in self.pieces.iter().enumerate() {
            let Range { start, end } = one.at(self.offsets[a]);
            for &(b, other) in
                self.pieces[at + 1..].iter().take_while(|it| it.1.sections.start < one.sections.end)
            {
                *steps += 3;
                let bytes = other.at(self.offsets[b]);
                if start < bytes.end && bytes.start < end {
                    let mut ways = [
                        Order { below: a, end: one.bytes.end, above: b, start: other.bytes.start },
                        Order { below: b, end: other.bytes.end, above: a, start: one.bytes.start },
                    ];
                    let top =
                        |it: &Order| self.offset_under(it).saturating_add(self.problem.items[it.above].size);
                    ways.sort_by_key(top);
                    if worst.is_none_or(|(most, _)| top(&ways[0]) > most) {
                        worst = Some((top(&ways[0]), ways));
                    }
                    *steps += 20;
                }
            }
        }
        *steps += 2 * self.pieces.len() as u64;
        worst.map(|(_, ways)| ways)
    }

    /// The lowest offset that an order leaves to its upper item.
    fn offset_under(&self, order: &Order) -> u64 {
        let unaligned = (self.offsets[order.below] + order.end).saturating_sub(order.start);
        unaligned.next_multiple_of(self.problem.items[order.above].alignment)
    }

    fn choose(&mut self, order: Order, untried: Option<Order>) {
        self.choices.push(Choice { order, untried, base: self.offsets[order.below], mark: self.trail.len() });
        self.orders[order.below].push(order);
        self.risen.push(order.below);
    }

    /// Returns whether the items above this one still fit.
    fn push_up_from(&mut self, item: usize) -> bool {
        let Some(choice) = self.choices.last() else { return true };
        for order in &self.orders[item] {
            let (offset, above) = (self.offset_under(order), &self.problem.items[order.above]);
            if offset > self.offsets[order.above] {
                // A ring of orders that lifts its own start by a whole period would do so for ever.
                let never_ends = order.above == choice.order.below && offset - choice.base >= self.period;
                if never_ends || above.fixed.is_some() || offset > self.capacity - above.size {
                    return false;
                }
                if self.trail[choice.mark..].iter().all(|&(logged, _)| logged != order.above) {
                    self.trail.push((order.above, self.offsets[order.above]));
                }
                self.offsets[order.above] = offset;
                if !self.risen.contains(&order.above) {
                    self.risen.push(order.above);
                }
            }
        }
        true
    }

    /// Takes the other way at the last choice that has one left.
    fn backtrack(&mut self) -> Option<()> {
        self.risen.clear();
        loop {
            let Choice { order, untried, mark, .. } = self.choices.pop()?;
            self.orders[order.below].pop();
            self.trail.drain(mark..).for_each(|(item, offset)| self.offsets[item] = offset);
            if let Some(order) = untried {
                self.choose(order, None);
                return Some(());
            }
        }
    }
}
