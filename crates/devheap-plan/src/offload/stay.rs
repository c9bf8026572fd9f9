//! The unit of planning: one visit of a tensor to the device.

use std::ops::Range;

use super::Kind;
use super::problem::Problem;

/// A tensor is resident, at one offset, from op `first` through op `last`.
///
/// `first` is a use within the step. `last` lies in the next step if the stay crosses the boundary, and
/// exactly one step after `first` if the tensor never leaves.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stay {
    pub tensor: usize,
    pub first: usize,
    pub last: usize,
    /// The ops before `first` during which its upload would like to have the bytes already.
    pub lead: usize,
    /// The ops after `last` during which its download would like to have them still.
    pub trail: usize,
    pub offset: u64,
}

impl Stay {
    pub fn ops(&self) -> usize {
        self.last - self.first + 1
    }
}

impl Problem<'_> {
    /// The stay of a tensor that is resident for all its life, if it is used.
    pub fn whole_life(&self, tensor: usize) -> Option<Stay> {
        let (&first, &last_use) = self.uses[tensor].first().zip(self.uses[tensor].last())?;
        let last = match self.kind(tensor) {
            Kind::Persistent => first + self.ops(),
            _ => last_use.max(self.step.tensors[tensor].kept_through.unwrap_or(0)),
        };
        Some(Stay { tensor, first, last, ..Stay::default() })
    }

    pub fn bytes(&self, stay: &Stay) -> Range<u64> {
        stay.offset..stay.offset + self.sizes[stay.tensor]
    }

    pub fn is_whole(&self, stay: &Stay) -> bool {
        self.whole_life(stay.tensor).is_some_and(|life| life.ops() == stay.ops())
    }

    pub fn is_permanent(&self, stay: &Stay) -> bool {
        stay.last == stay.first + self.ops()
    }

    pub fn begins_with_upload(&self, stay: &Stay) -> bool {
        let is_born = self.kind(stay.tensor) == Kind::Temporary && stay.first == self.uses[stay.tensor][0];
        !is_born && !self.is_permanent(stay)
    }

    /// The stay's last write, if what it wrote is needed after the stay.
    pub fn download_after(&self, stay: &Stay) -> Option<usize> {
        let lives_on = match self.kind(stay.tensor) {
            Kind::Persistent => !self.is_permanent(stay),
            _ => stay.last < self.whole_life(stay.tensor)?.last,
        };
        let writes = &self.writes[stay.tensor];
        let &write = writes[..writes.partition_point(|&op| op <= stay.last)].last()?;
        (lives_on && write >= stay.first).then_some(write)
    }

    /// The ops, perhaps none, that the tensor sits idle after each use that does not end the stay.
    pub fn gaps(&self, stay: &Stay) -> impl Iterator<Item = Range<usize>> {
        let (uses, last) = (&self.uses[stay.tensor], stay.last);
        (uses.partition_point(|&op| op < stay.first)..uses.partition_point(|&op| op < last))
            .map(move |index| uses[index] + 1..uses.get(index + 1).copied().unwrap_or(last + 1))
    }

    /// What is left of a stay when the tensor leaves during some of its gaps, given in order.
    pub fn cut(&self, stay: Stay, gaps: impl IntoIterator<Item = Range<usize>>) -> Vec<Stay> {
        let (mut pieces, mut rest) = (Vec::new(), stay);
        for gap in gaps {
            pieces.push(Stay { last: gap.start - 1, trail: 0, ..rest });
            rest = Stay { first: gap.end, lead: 0, ..rest };
        }
        if self.is_permanent(&stay) && !pieces.is_empty() {
            rest.last = pieces.remove(0).last + self.ops();
        }
        pieces.extend((rest.first <= rest.last).then_some(rest));
        for piece in pieces.iter_mut().filter(|piece| piece.first >= self.ops()) {
            piece.first -= self.ops();
            piece.last -= self.ops();
        }
        pieces
    }

    /// The ops of a stay, with those of its lead and its trail.
    pub fn with_margins(&self, stay: &Stay) -> impl Iterator<Item = Range<usize>> + use<> {
        self.wrap(stay.first + self.ops() - stay.lead, stay.lead + stay.ops() + stay.trail)
    }

    /// A run of ops that may cross the boundary, as one or two runs within the step.
    pub fn wrap(&self, start: usize, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let ops = self.ops();
        let (start, end) = if len >= ops { (0, ops) } else { (start % ops, start % ops + len) };
        [start..end.min(ops), 0..end.saturating_sub(ops)].into_iter().filter(|run| !run.is_empty())
    }
}
