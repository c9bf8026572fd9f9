//! Adding and removing ranges.

use super::node::{Node, State};
use super::{BestFit, Extent, ExtentId, FitError, RangeId, Tag};

#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub start: u64,
    pub size: u64,
}

#[derive(Debug, Default)]
pub(super) struct Ranges {
    pub bounds: Vec<Option<Bounds>>,
    unused_ids: Vec<RangeId>,
    pub total_size: u64,
}

impl BestFit {
    /// Adds `size` offsets from `start` as one hole of the default class. Each range is a space of its
    /// own: ranges never merge, and may have offsets in common.
    pub fn add_range(&mut self, start: u64, size: u64) -> Result<RangeId, FitError> {
        self.add_range_as(start, size, Tag::default()).map(|(range, _)| range)
    }

    /// As [`Self::add_range`], with a tag. Also names the hole.
    pub fn add_range_as(&mut self, start: u64, size: u64, tag: Tag) -> Result<(RangeId, ExtentId), FitError> {
        if size == 0 {
            return Err(FitError::Empty);
        }
        start.checked_add(size).ok_or(FitError::Overflow)?;
        let ranges = &mut self.ranges;
        ranges.total_size = ranges.total_size.checked_add(size).ok_or(FitError::Overflow)?;
        let range = ranges.unused_ids.pop().unwrap_or_else(|| {
            ranges.bounds.push(None);
            // There are fewer ranges than nodes, and those are numbered in 32 bits.
            RangeId(ranges.bounds.len() as u32 - 1)
        });
        ranges.bounds[range.index()] = Some(Bounds { start, size });
        let link = self.nodes.insert(Node { offset: start, size, range, state: State::BLOCK, ..Node::SPARE });
        self.make_hole(link, tag);
        Ok((range, ExtentId::of(link)))
    }

    /// Removes a range that is one hole, of any class.
    pub fn remove_range(&mut self, range: RangeId) -> Result<(), FitError> {
        let bounds = self.ranges.bounds.get(range.index()).copied().flatten().ok_or(FitError::Unknown)?;
        let whole = (self.classes())
            .flat_map(|class| self.holes(class, bounds.size).take_while(|hole| hole.size == bounds.size))
            .find(|hole| hole.range == range);
        self.remove_range_of(whole.ok_or(FitError::NotFree)?.id)
    }

    /// Removes the range that this hole fills, in constant time.
    pub fn remove_range_of(&mut self, hole: ExtentId) -> Result<(), FitError> {
        let Extent { class, range, size, .. } = self.extent(hole).ok_or(FitError::Unknown)?;
        class.ok_or(FitError::NotFree)?;
        self.ranges.bounds[range.index()].take_if(|bounds| bounds.size == size).ok_or(FitError::NotFree)?;
        self.unindex(hole.link());
        self.nodes.remove(hole.link());
        self.ranges.unused_ids.push(range);
        self.ranges.total_size -= size;
        Ok(())
    }
}
