//! Changes at places that the caller chooses.

use super::node::{Link, NONE, State};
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
        let first = self.hole_with(from.0.get(), offset)?;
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
        Ok(self.occupy(first))
    }

    /// Gives a hole another tag, and merges it with the holes of that class beside it. It keeps its name.
    pub fn retag(&mut self, hole: ExtentId, tag: Tag) -> Result<(), FitError> {
        self.extent(hole).ok_or(FitError::Unknown)?.class.ok_or(FitError::NotFree)?;
        self.unindex(hole.0.get());
        self.make_hole(hole.0.get(), tag);
        Ok(())
    }

    /// Cuts the first `size` bytes off a block, as a block of their own. Neither part may be empty.
    pub fn split(&mut self, block: &mut Block, size: u64) -> Result<Block, FitError> {
        let link = self.link_of(block)?;
        if size == 0 || size >= block.size {
            return Err(FitError::Empty);
        }
        let front = self.nodes.split_front(link, size);
        *block = Block::new(link, &self.nodes[link]);
        Ok(Block::new(front, &self.nodes[front]))
    }

    /// Walks over holes from `link` to the one that contains `offset`.
    fn hole_with(&self, mut link: Link, offset: u64) -> Result<Link, FitError> {
        while link != NONE && matches!(self.nodes[link].state, State::Hole(_)) {
            let hole = &self.nodes[link];
            if (hole.offset..hole.end()).contains(&offset) {
                return Ok(link);
            }
            link = hole.after;
        }
        Err(FitError::NotFree)
    }

    fn unindex(&mut self, hole: Link) {
        if let State::Hole(class) = self.nodes[hole].state {
            self.indexes.get_or_make(class).remove(&mut self.nodes, hole);
        }
    }

    fn reindex(&mut self, hole: Link) {
        if let State::Hole(class) = self.nodes[hole].state {
            self.indexes.get_or_make(class).insert(&mut self.nodes, hole);
        }
    }
}
