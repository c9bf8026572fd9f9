//! For a caller that knows where each block goes, and so has no use for the size index.

use super::node::{Link, NONE, Node, SizeLinks, State};
use super::{BestFit, Block, Class, Extent, ExtentId, Indexes, RangeId};

impl BestFit {
    /// Whether holes are indexed by size, as they are at first. Changing it takes linear time.
    ///
    /// Without the index, [`Self::allocate_near`] and frees are faster. Listing holes then takes linear time, and
    /// [`Self::allocate`] and [`Self::allocate_from`] find none.
    #[doc(hidden)]
    pub fn set_indexed(&mut self, is_indexed: bool) {
        if std::mem::replace(&mut self.is_indexed, is_indexed) == is_indexed {
            return;
        }
        self.indexes = Indexes::default();
        for link in self.nodes.in_use().collect::<Vec<_>>() {
            self.nodes[link].by_size = SizeLinks::default();
            self.reindex(link);
        }
    }

    /// Allocates exactly these offsets, if they lie in one hole of either class. It walks there from `near`, and
    /// gives up if that names nothing in the range.
    #[inline(always)]
    #[doc(hidden)]
    pub fn allocate_near(
        &mut self,
        near: ExtentId,
        range: RangeId,
        offset: u64,
        size: u64,
        classes: [Class; 2],
    ) -> Option<Block> {
        let link = self.walk(near.link(), range, offset)?;
        let (state, end) = (self.nodes.state(link), self.nodes[link].end());
        if size == 0
            || size > end - offset
            || (state != State::hole(classes[0]) && state != State::hole(classes[1]))
        {
            return None;
        }
        if self.is_indexed {
            return self.allocate_at(ExtentId::of(link), offset, size, self.nodes[link].stamp).ok();
        }
        let node = &mut self.nodes[link];
        let Node { offset: start, stamp, before, after, .. } = *node;
        (node.offset, node.size, node.state) = (offset, size, State::BLOCK);
        let part = Node { stamp, range, state, ..Node::SPARE };
        if offset + size < end {
            let back = Node { offset: offset + size, size: end - offset - size, before: link, after, ..part };
            self.nodes.insert_between(back);
        }
        if start < offset {
            self.nodes.insert_between(Node {
                offset: start,
                size: offset - start,
                before,
                after: link,
                ..part
            });
        }
        self.count_used(size);
        Some(Block { offset, id: ExtentId::of(link) })
    }

    /// The block or hole that has this offset of a range. It takes linear time unless `near` is close to it.
    #[doc(hidden)]
    pub fn extent_near(&self, near: ExtentId, range: RangeId, offset: u64) -> Option<Extent> {
        let is_in_range = |&link: &Link| self.is_in(link, range);
        let from = Some(near.link()).filter(is_in_range).or_else(|| self.nodes.in_use().find(is_in_range))?;
        self.view(self.walk(from, range, offset)?)
    }

    #[inline(always)]
    fn is_in(&self, link: Link, range: RangeId) -> bool {
        self.nodes.state(link) != State::SPARE && self.nodes[link].range == range
    }

    #[inline(always)]
    fn walk(&self, mut link: Link, range: RangeId, offset: u64) -> Option<Link> {
        if !self.is_in(link, range) {
            return None;
        }
        while link != NONE {
            let node = &self.nodes[link];
            if offset >= node.end() {
                link = node.after;
            } else if offset < node.offset {
                link = node.before;
            } else {
                return Some(link);
            }
        }
        None
    }
}
