//! Makes room by force where packing found none, so that no plan fails from fragmentation.

use std::ops::Range;

use super::arrange::arrange;
use super::problem::Problem;
use super::stay::Stay;

/// Adds the `homeless` stays, each one op long, by cutting those in their way.
pub(super) fn repair(problem: &Problem, mut stays: Vec<Stay>, mut homeless: Vec<Stay>) -> Vec<Stay> {
    homeless.sort_by_key(|stay| stay.first);
    stays.sort_by_key(|stay| if stay.last < problem.ops() { stay.first } else { 0 });
    let mut future = stays.into_iter().peekable();
    let (mut past, mut current) = (Vec::new(), Vec::new());
    for group in homeless.chunk_by(|a, b| a.first == b.first) {
        let op = group[0].first;
        while let Some(stay) = future.next_if(|stay| stay.first <= op || stay.last >= problem.ops()) {
            current.push(stay);
        }
        past.extend(current.extract_if(.., |stay| stay.last < op));
        let mut site = Site { problem, op, stays: &mut current };
        for &stay in group {
            let Some(offset) = site.cheapest_offset(problem.sizes[stay.tensor]) else {
                site.rearrange();
                break;
            };
            site.settle(Stay { offset, ..stay });
        }
    }
    past.into_iter().chain(current).chain(future).collect()
}

/// One op, with stays that include all that are resident during it.
struct Site<'a> {
    problem: &'a Problem<'a>,
    op: usize,
    stays: &'a mut Vec<Stay>,
}

impl Site<'_> {
    /// The op as the stay counts it, if the stay takes room then.
    fn during(&self, stay: &Stay) -> Option<usize> {
        let op = if self.op < stay.first { self.op + self.problem.ops() } else { self.op };
        (op <= stay.last && self.problem.sizes[stay.tensor] > 0).then_some(op)
    }

    fn is_operand(&self, stay: &Stay) -> bool {
        self.problem.uses[stay.tensor].binary_search(&self.op).is_ok()
    }

    /// Where `size` bytes displace the fewest others, and none of the op's own.
    fn cheapest_offset(&self, size: u64) -> Option<u64> {
        let mut residents: Vec<(Range<u64>, bool)> = (self.stays.iter())
            .filter(|stay| self.during(stay).is_some())
            .map(|stay| (self.problem.bytes(stay), self.is_operand(stay)))
            .collect();
        residents.sort_unstable_by_key(|(bytes, _)| bytes.start);
        let displaced = |offset: u64| {
            (residents[residents.partition_point(|(bytes, _)| bytes.end <= offset)..].iter())
                .take_while(|(bytes, _)| bytes.start < offset + size)
                .map(|(bytes, is_operand)| (!is_operand).then_some(bytes.end - bytes.start))
                .sum::<Option<u64>>()
        };
        (std::iter::once(0).chain(residents.iter().map(|(bytes, _)| bytes.end)))
            .filter_map(|end| self.problem.space().next_offset(end, size))
            .filter_map(|offset| Some((displaced(offset)?, offset)))
            .min()
            .map(|(_, offset)| offset)
    }

    /// Adds a stay, and sends whatever is in its way to the host for this op.
    fn settle(&mut self, newcomer: Stay) {
        let wanted = self.problem.bytes(&newcomer);
        self.vacate(|site, stay| {
            let bytes = site.problem.bytes(stay);
            bytes.start < wanted.end && wanted.start < bytes.end
        });
        self.stays.push(newcomer);
    }

    /// Lays all of the op's tensors out afresh, at the price of a round trip before and after it.
    fn rearrange(&mut self) {
        self.vacate(Self::is_operand);
        let offsets = arrange(self.problem, self.op).expect("the budget was checked").offsets;
        for (&tensor, offset) in self.problem.operands[self.op].iter().zip(offsets) {
            if self.problem.sizes[tensor] > 0 {
                self.settle(Stay { tensor, first: self.op, last: self.op, offset, ..Stay::default() });
            }
        }
    }

    /// Takes this op out of the chosen stays. What is left of them keeps its offset.
    fn vacate(&mut self, chosen: impl Fn(&Self, &Stay) -> bool) {
        for index in (0..self.stays.len()).rev() {
            let stay = self.stays[index];
            if self.during(&stay).is_some() && chosen(self, &stay) {
                let borders_op = |gap: &Range<usize>| {
                    [self.op, self.op + self.problem.ops()].iter().any(|op| {
                        gap.contains(op)
                            || (self.is_operand(&stay) && (gap.start == op + 1 || gap.end == *op))
                    })
                };
                let mut pieces = self.problem.cut(stay, self.problem.gaps(&stay).filter(borders_op));
                pieces.retain(|piece| self.during(piece).is_none());
                self.stays.swap_remove(index);
                self.stays.extend(pieces);
            }
        }
    }
}
