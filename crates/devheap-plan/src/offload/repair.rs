//! Evicts other tensors for intervals that first fit could not place, so that no plan fails from fragmentation.

use std::ops::Range;

use super::arrange::arrange;
use super::interval::Interval;
use super::problem::Problem;

/// Adds the `unplaced` intervals, each one op long, by cutting those in their way.
pub(super) fn repair(
    problem: &Problem,
    mut intervals: Vec<Interval>,
    mut unplaced: Vec<Interval>,
) -> Vec<Interval> {
    unplaced.sort_by_key(|interval| interval.first);
    intervals.sort_by_key(|interval| if interval.last < problem.ops() { interval.first } else { 0 });
    let mut future = intervals.into_iter().peekable();
    let (mut past, mut current) = (Vec::new(), Vec::new());
    for group in unplaced.chunk_by(|a, b| a.first == b.first) {
        let op = group[0].first;
        while let Some(interval) =
            future.next_if(|interval| interval.first <= op || interval.last >= problem.ops())
        {
            current.push(interval);
        }
        past.extend(current.extract_if(.., |interval| interval.last < op));
        let mut layout = OpLayout { problem, op, intervals: &mut current };
        for &interval in group {
            let Some(offset) = layout.cheapest_offset(problem.sizes[interval.tensor]) else {
                layout.rearrange();
                break;
            };
            layout.insert(Interval { offset, ..interval });
        }
    }
    past.into_iter().chain(current).chain(future).collect()
}

/// The memory during one op. `intervals` has all that are resident then, and may have others.
struct OpLayout<'a> {
    problem: &'a Problem<'a>,
    op: usize,
    intervals: &'a mut Vec<Interval>,
}

impl OpLayout<'_> {
    /// The op's number in the interval's own numbering, if the interval occupies memory during it.
    fn during(&self, interval: &Interval) -> Option<usize> {
        let op = if self.op < interval.first { self.op + self.problem.ops() } else { self.op };
        (op <= interval.last && self.problem.sizes[interval.tensor] > 0).then_some(op)
    }

    fn is_operand(&self, interval: &Interval) -> bool {
        self.problem.uses[interval.tensor].binary_search(&self.op).is_ok()
    }

    /// Where `size` bytes displace the fewest others, and none of the op's own.
    fn cheapest_offset(&self, size: u64) -> Option<u64> {
        let mut residents: Vec<(Range<u64>, bool)> = (self.intervals.iter())
            .filter(|interval| self.during(interval).is_some())
            .map(|interval| (self.problem.bytes(interval), self.is_operand(interval)))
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

    /// Adds an interval, and sends whatever is in its way to the host for this op.
    fn insert(&mut self, added: Interval) {
        let wanted = self.problem.bytes(&added);
        self.evict(|layout, interval| {
            let bytes = layout.problem.bytes(interval);
            bytes.start < wanted.end && wanted.start < bytes.end
        });
        self.intervals.push(added);
    }

    /// Lays all of the op's tensors out afresh, at the price of a round trip before and after it.
    fn rearrange(&mut self) {
        self.evict(Self::is_operand);
        let offsets = arrange(self.problem, self.op).expect("the budget was checked").offsets;
        for (&tensor, offset) in self.problem.operands[self.op].iter().zip(offsets) {
            if self.problem.sizes[tensor] > 0 {
                self.insert(Interval {
                    tensor,
                    first: self.op,
                    last: self.op,
                    offset,
                    ..Interval::default()
                });
            }
        }
    }

    /// Cuts this op out of the chosen intervals. The remaining pieces keep their offsets.
    fn evict(&mut self, chosen: impl Fn(&Self, &Interval) -> bool) {
        for index in (0..self.intervals.len()).rev() {
            let interval = self.intervals[index];
            if self.during(&interval).is_some() && chosen(self, &interval) {
                let borders_op = |gap: &Range<usize>| {
                    [self.op, self.op + self.problem.ops()].iter().any(|op| {
                        gap.contains(op)
                            || (self.is_operand(&interval) && (gap.start == op + 1 || gap.end == *op))
                    })
                };
                let mut pieces = self.problem.cut(interval, self.problem.gaps(&interval).filter(borders_op));
                pieces.retain(|piece| self.during(piece).is_none());
                self.intervals.swap_remove(index);
                self.intervals.extend(pieces);
            }
        }
    }
}
