//! Looking at blocks, holes and totals.

use std::collections::BTreeSet;

use super::node::Link;
use super::size_index::SizeIndex;
use super::{BestFit, Class, Extent, ExtentId};

impl BestFit {
    /// The bytes in blocks.
    pub fn used_bytes(&self) -> u64 {
        self.used
    }

    /// The most that [`Self::used_bytes`] has been.
    pub fn peak_bytes(&self) -> u64 {
        self.peak
    }

    /// The bytes in all ranges.
    pub fn total_bytes(&self) -> u64 {
        self.ranges.total_size
    }

    /// The host memory that this allocator holds.
    pub fn bookkeeping_bytes(&self) -> usize {
        self.nodes.allocated_bytes()
            + self.indexes.0.capacity() * size_of::<SizeIndex>()
            + size_of_val(self.ranges.bounds.as_slice())
    }

    /// The block or hole of that name.
    pub fn extent(&self, id: ExtentId) -> Option<Extent> {
        self.view(id.link())
    }

    /// The stamp that a block inherited or was given last.
    #[inline]
    #[doc(hidden)]
    pub fn stamp(&self, block: ExtentId) -> Option<u64> {
        self.nodes.get(block.link().0 as usize).map(|node| node.stamp)
    }

    /// The neighbour at lower offsets, unless `id` starts its range.
    pub fn before(&self, id: ExtentId) -> Option<Extent> {
        self.view(self.nodes[self.extent(id)?.id.link()].before)
    }

    /// The neighbour at higher offsets, unless `id` ends its range.
    pub fn after(&self, id: ExtentId) -> Option<Extent> {
        self.view(self.nodes[self.extent(id)?.id.link()].after)
    }

    /// Every block and hole, in no particular order.
    pub fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        self.nodes.in_use().filter_map(|link| self.view(link))
    }

    /// No block or hole has this [number](ExtentId::number) or a higher one.
    #[doc(hidden)]
    pub fn number_limit(&self) -> u32 {
        self.nodes.len() as u32
    }

    /// The block or hole with this number, for a caller that goes through them all while they change.
    #[doc(hidden)]
    pub fn numbered(&self, number: u32) -> Option<Extent> {
        self.view(Link(number))
    }

    /// See [`Self::set_indexed`].
    #[doc(hidden)]
    pub fn is_indexed(&self) -> bool {
        self.is_indexed
    }

    /// The holes of a class that have at least `size` bytes, smallest first.
    #[inline]
    pub fn holes(&self, class: Class, size: u64) -> impl Iterator<Item = Extent> + '_ {
        let index = self.indexes.get(class).filter(|index| !index.is_empty());
        let mut indexed = index.map(|index| index.ascending(&self.nodes, size));
        let mut scanned = if self.is_indexed { Vec::new() } else { self.scan_holes(class, size) }.into_iter();
        // Chained adapters would cost more than the few steps that most callers take.
        std::iter::from_fn(move || match &mut indexed {
            Some(links) => self.view(links.next()?),
            None => scanned.next(),
        })
    }

    fn scan_holes(&self, class: Class, size: u64) -> Vec<Extent> {
        let mut holes: Vec<_> =
            self.unindexed_holes().filter(|hole| hole.class == Some(class) && hole.size >= size).collect();
        holes.sort_by_key(|hole| hole.size);
        holes
    }

    /// The largest hole of a class.
    pub fn largest_hole(&self, class: Class) -> Option<Extent> {
        match self.indexes.get(class) {
            Some(index) => self.view(index.largest(&self.nodes)),
            None => self.holes(class, 0).last(),
        }
    }

    /// The classes that have holes.
    pub fn classes(&self) -> impl Iterator<Item = Class> + '_ {
        let scanned: BTreeSet<_> = self.unindexed_holes().filter_map(|hole| hole.class).collect();
        (0..)
            .zip(&self.indexes.0)
            .filter(|(_, index)| !index.is_empty())
            .filter_map(|(class, _)| Class::new(class))
            .chain(scanned)
    }

    fn unindexed_holes(&self) -> impl Iterator<Item = Extent> + '_ {
        (!self.is_indexed).then(|| self.extents().filter(|it| it.class.is_some())).into_iter().flatten()
    }

    #[inline]
    pub(super) fn view(&self, link: Link) -> Option<Extent> {
        Extent::new(link, self.nodes.get(link.0 as usize)?)
    }
}
