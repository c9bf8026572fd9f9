//! Changes at places that the caller chooses.

use super::node::{Link, State};
use super::{BestFit, Block, ExtentId, FitError, Tag};

impl BestFit {
    /// Allocates exactly these offsets, which lie in the hole `from` or the holes that follow it without
    /// a break, of any classes. The block gets the given stamp.
    pub fn allocate_at(
        &mut self,
        from: ExtentId,
        offset: u64,
        size: u64,
        stamp: u64,
    ) -> Result<Block, FitError> {
        if size == 0 {
            return Err(FitError::Empty);
        }
        let end = offset.checked_add(size).ok_or(FitError::Overflow)?;
        self.extent(from).ok_or(FitError::Unknown)?;
        let first = self.hole_with(from.link(), offset)?;
        let last = self.hole_with(first, end - 1)?;

        self.unindex(last);
        if self.nodes[last].end() > end {
            let back = self.nodes.split_back(last, end - self.nodes[last].offset);
            self.reindex(back);
        }
        if first != last {
            self.unindex(first);
        }
        if self.nodes[first].offset < offset {
            let front = self.nodes.split_front(first, offset - self.nodes[first].offset);
            self.reindex(front);
        }
        while self.nodes[first].size < size {
            let next = self.nodes[first].after;
            if next != last {
                self.unindex(next);
            }
            self.nodes[first].size += self.nodes[next].size;
            self.nodes.remove(next);
        }
        self.nodes[first].stamp = stamp;
        self.nodes[first].state = State::BLOCK;
        self.count_used(size);
        Ok(Block { offset, id: ExtentId::of(first) })
    }

    /// Gives a hole another tag, and merges it with the holes of that class beside it. It keeps its name.
    pub fn retag(&mut self, hole: ExtentId, tag: Tag) -> Result<(), FitError> {
        self.extent(hole).ok_or(FitError::Unknown)?.class.ok_or(FitError::NotFree)?;
        self.move_hole(hole.link(), tag);
        Ok(())
    }

    pub(super) fn move_hole(&mut self, hole: Link, tag: Tag) {
        self.unindex(hole);
        self.make_hole(hole, tag);
    }

    /// Cuts the first `size` bytes off a block, as a block of their own. Neither part may be empty.
    pub fn split(&mut self, block: &mut Block, size: u64) -> Result<Block, FitError> {
        let link = self.link_of(block)?;
        if size == 0 || size >= self.nodes[link].size {
            return Err(FitError::Empty);
        }
        let front = self.nodes.split_front(link, size);
        block.offset = self.nodes[link].offset;
        Ok(Block { offset: self.nodes[front].offset, id: ExtentId::of(front) })
    }

    /// Makes a block take in the one right after it.
    pub fn join(&mut self, block: &Block, next: Block) -> Result<(), FitError> {
        let (link, next) = (self.link_of(block)?, self.link_of(&next)?);
        if self.nodes[link].after != next {
            return Err(FitError::Unknown);
        }
        self.nodes[link].size += self.nodes[next].size;
        self.nodes.remove(next);
        Ok(())
    }

    /// Gives a block another stamp.
    #[doc(hidden)]
    pub fn restamp(&mut self, block: &Block, stamp: u64) -> Result<(), FitError> {
        let link = self.link_of(block)?;
        self.nodes[link].stamp = stamp;
        Ok(())
    }

    /// Walks over holes from `link` to the one that contains `offset`.
    fn hole_with(&self, mut link: Link, offset: u64) -> Result<Link, FitError> {
        while self.nodes.state(link).class().is_some() {
            let hole = &self.nodes[link];
            if (hole.offset..hole.end()).contains(&offset) {
                return Ok(link);
            }
            link = hole.after;
        }
        Err(FitError::NotFree)
    }

    #[inline]
    pub(super) fn unindex(&mut self, hole: Link) {
        if self.is_indexed
            && let Some(class) = self.nodes.state(hole).class()
        {
            self.indexes.get_or_make(class).remove(&mut self.nodes, hole);
        }
    }

    #[inline]
    pub(super) fn reindex(&mut self, hole: Link) {
        if self.is_indexed
            && let Some(class) = self.nodes.state(hole).class()
        {
            self.indexes.get_or_make(class).insert(&mut self.nodes, hole);
        }
    }
}
