//! Exact best fit over 64-bit offsets.

mod bin;
mod check;
mod extent;
mod inspect;
mod near;
mod node;
mod ranges;
mod reshape;
mod size_index;

pub use check::Inconsistency;
pub use extent::{Block, Class, Extent, ExtentId, FitError, RangeId, Tag};

use node::{Link, NONE, Node, Nodes, OpenNodes, State};
use ranges::Ranges;
use size_index::SizeIndex;

/// Places blocks in ranges of offsets, each in the smallest hole that holds it.
///
/// Blocks and holes tile each range and are linked to their neighbours. Holes are also indexed by
/// size, one index for each [`Class`]; a caller with one kind of hole can ignore classes.
///
/// ```text
/// range 0   | block | hole 3 | block | block | hole 8          |
/// range 1   | hole 3 | block | hole 5 |
///
/// by size   3 ── 3     5     8
/// ```
///
/// Allocating and freeing take constant time, whatever the number of blocks and holes. Each block or
/// hole costs 58 bytes. Of holes with one size, the one freed last is taken first, so the same calls
/// always give the same offsets.
///
/// ```
/// # mod devheap { pub use devheap_core as placement; }
/// use devheap::placement::BestFit;
///
/// let mut fit = BestFit::new();
/// fit.add_range(0, 1024)?;
/// let (a, b) = (fit.allocate(100)?, fit.allocate_aligned(100, 256)?);
/// assert_eq!((a.offset(), b.offset()), (0, 256));
/// fit.free(a)?;
/// fit.free(b)?;
/// assert_eq!(fit.allocate(1024)?.offset(), 0);
/// # Ok::<(), devheap_core::FitError>(())
/// ```
#[derive(Debug)]
pub struct BestFit {
    nodes: Nodes,
    indexes: Indexes,
    /// See [`Self::set_indexed`].
    is_indexed: bool,
    ranges: Ranges,
    used: u64,
    peak: u64,
}

/// The size index of each class, up to the highest that has had a hole.
#[derive(Debug, Default)]
struct Indexes(Vec<SizeIndex>);

impl Indexes {
    #[inline(always)]
    fn get(&self, class: Class) -> Option<&SizeIndex> {
        self.0.get(usize::from(class.number()))
    }

    #[inline(always)]
    fn get_mut(&mut self, class: Class) -> Option<&mut SizeIndex> {
        self.0.get_mut(usize::from(class.number()))
    }

    #[inline(always)]
    fn get_or_make(&mut self, class: Class) -> &mut SizeIndex {
        let at = usize::from(class.number());
        if at < self.0.len() { &mut self.0[at] } else { self.make(at) }
    }

    #[cold]
    fn make(&mut self, at: usize) -> &mut SizeIndex {
        self.0.reserve_exact(at + at / 4 + 1 - self.0.len());
        self.0.resize_with(at + 1, SizeIndex::new);
        &mut self.0[at]
    }
}

impl Default for BestFit {
    fn default() -> Self {
        Self::new()
    }
}

impl BestFit {
    /// How many holes that might be too misaligned are tried before one that is surely large enough.
    const ALIGNMENT_PROBES: usize = 64;

    /// An allocator with no ranges.
    pub fn new() -> Self {
        Self {
            nodes: Nodes::new(),
            indexes: Indexes::default(),
            is_indexed: true,
            ranges: Ranges::default(),
            used: 0,
            peak: 0,
        }
    }

    /// Takes the front of the smallest hole of the default class that holds `size`.
    pub fn allocate(&mut self, size: u64) -> Result<Block, FitError> {
        if size == 0 {
            return Err(FitError::Empty);
        }
        self.allocate_in(Class::default(), None, size).ok_or_else(|| self.no_hole(size))
    }

    /// Takes the front of the smallest hole that holds `size` in either class, the first on a tie. `None`
    /// if there is no such hole or `size` is 0.
    ///
    /// A hole that a hole of the class `growth` follows can be extended, which makes it the most useful of
    /// all. It is passed over if its class has a larger one.
    #[inline(always)]
    #[doc(hidden)]
    pub fn allocate_from(&mut self, classes: [Class; 2], growth: Class, size: u64) -> Option<Block> {
        if size == 0 {
            return None;
        }
        let class =
            if self.has_holes(classes[1]) { self.class_with_best_fit(classes, size) } else { classes[0] };
        self.allocate_in(class, Some(growth), size)
    }

    #[inline(always)]
    fn has_holes(&self, class: Class) -> bool {
        self.indexes.get(class).is_some_and(|index| !index.is_empty())
    }

    #[cold]
    fn class_with_best_fit(&self, classes: [Class; 2], size: u64) -> Class {
        let [first, second] = classes.map(|class| {
            let head =
                self.indexes.get(class).map_or(NONE, |index| index.smallest_holding(&self.nodes, size));
            (head == NONE, self.nodes[head].size)
        });
        if second < first { classes[1] } else { classes[0] }
    }

    #[inline(always)]
    fn allocate_in(&mut self, class: Class, growth: Option<Class>, size: u64) -> Option<Block> {
        let index = self.indexes.get_mut(class)?;
        let mut all = self.nodes.open();
        let mut link = index.smallest_holding(all.nodes, size);
        if link == NONE {
            return None;
        }
        let Node { after, by_size, .. } = all.nodes[link];
        if by_size.next != NONE {
            // The hole behind the head was freed last, and taking it leaves the trie as it is.
            link = by_size.next;
        } else if Some(*all.state(after)) == growth.map(State::hole) {
            let larger = index.next_larger(all.nodes, link);
            link = if larger == NONE { link } else { larger };
        }
        index.remove(all.nodes, link);
        *all.state(link) = State::BLOCK;
        let node = &mut all.nodes[link];
        let Node { offset, size: whole, stamp, range, after, .. } = *node;
        if whole > size {
            node.size = size;
            let rest = Node {
                offset: offset + size,
                size: whole - size,
                stamp,
                range,
                before: link,
                after,
                ..Node::SPARE
            };
            let rest = all.take_spare(rest, State::hole(class));
            all.nodes[link].after = rest;
            all.nodes[after].before = rest;
            index.insert(all.nodes, rest, whole - size);
            self.nodes.restock();
        }
        self.count_used(size);
        Some(Block { offset, id: ExtentId::of(link) })
    }

    /// As [`Self::allocate`], at a multiple of `alignment`.
    ///
    /// The fit is exact unless more than 64 holes are large enough but misaligned. Then it takes the
    /// smallest hole that fits at any offset, and looks at the rest only if there is none.
    pub fn allocate_aligned(&mut self, size: u64, alignment: u64) -> Result<Block, FitError> {
        if !alignment.is_power_of_two() {
            return Err(FitError::Alignment(alignment));
        }
        let hole = self.find_aligned(Class::default(), size, alignment).ok_or_else(|| self.no_hole(size))?;
        self.allocate_at(hole.id, hole.offset.next_multiple_of(alignment), size, hole.stamp)
    }

    /// The hole of one class that [`Self::allocate_aligned`] would choose.
    pub fn find_aligned(&self, class: Class, size: u64, alignment: u64) -> Option<Extent> {
        let fits = |hole: &Extent| {
            let start = hole.offset.checked_next_multiple_of(alignment);
            start.and_then(|start| start.checked_add(size)).is_some_and(|end| end <= hole.end())
        };
        let mut holes = self.holes(class, size);
        let surely_enough = size.saturating_add(alignment.saturating_sub(1));
        (holes.by_ref().take(Self::ALIGNMENT_PROBES).find(fits))
            .or_else(|| self.holes(class, surely_enough).next().filter(fits))
            .or_else(|| holes.find(fits))
    }

    /// Allocates pieces that lie one after the other, each at a multiple of `alignment`, and are freed
    /// one by one. Each piece's size is rounded up to the alignment.
    pub fn allocate_group(&mut self, sizes: &[u64], alignment: u64) -> Result<Vec<Block>, FitError> {
        if !alignment.is_power_of_two() {
            return Err(FitError::Alignment(alignment));
        }
        if sizes.contains(&0) {
            return Err(FitError::Empty);
        }
        let Some((_, leading)) = sizes.split_last() else { return Ok(Vec::new()) };
        let total = (sizes.iter())
            .try_fold(0u64, |sum, size| sum.checked_add(size.checked_next_multiple_of(alignment)?))
            .ok_or(FitError::Overflow)?;
        let mut rest = self.allocate_aligned(total, alignment)?;
        let mut pieces = (leading.iter())
            .map(|size| self.split(&mut rest, size.next_multiple_of(alignment)))
            .collect::<Result<Vec<_>, _>>()?;
        pieces.push(rest);
        Ok(pieces)
    }

    /// Makes the block a hole of the default class, merged with the holes beside it.
    pub fn free(&mut self, block: Block) -> Result<(), FitError> {
        self.free_as(block, Tag::default())
    }

    /// Makes the block a hole with this tag, merged with the holes of its class beside it. The merged
    /// hole has the block's name.
    pub fn free_as(&mut self, block: Block, tag: Tag) -> Result<(), FitError> {
        self.free_absorbing(block, tag, tag.class, 0)
    }

    /// As [`Self::free_as`], but the hole also takes in its neighbours of the class `absorbed`, if they
    /// have at most `limit` bytes.
    #[inline(always)]
    #[doc(hidden)]
    pub fn free_absorbing(
        &mut self,
        block: Block,
        tag: Tag,
        absorbed: Class,
        limit: u64,
    ) -> Result<(), FitError> {
        match self.is_indexed {
            true => self.free_and_merge::<true>(block, tag, absorbed, limit),
            false => self.free_and_merge::<false>(block, tag, absorbed, limit),
        }
    }

    #[inline(always)]
    fn free_and_merge<const IS_INDEXED: bool>(
        &mut self,
        block: Block,
        tag: Tag,
        absorbed: Class,
        limit: u64,
    ) -> Result<(), FitError> {
        let may_absorb =
            if IS_INDEXED { self.has_holes(absorbed) } else { self.touches(block.id().link(), absorbed) };
        if may_absorb && absorbed != tag.class {
            self.absorb_neighbours(self.link_of(&block)?, tag.class, absorbed, limit);
        }
        let index = IS_INDEXED.then(|| self.indexes.get_or_make(tag.class));
        let (mut all, link) = (self.nodes.open(), block.id().link());
        match all.nodes.get(link.0 as usize).map(|node| (node.offset, node.size)) {
            Some((offset, size)) if offset == block.offset() && *all.state(link) == State::BLOCK => {
                self.used -= size
            }
            _ => return Err(FitError::Unknown),
        }
        merge_and_index(all, index, link, tag);
        Ok(())
    }

    #[inline(always)]
    fn touches(&self, link: Link, class: Class) -> bool {
        let is_such = |neighbour| self.nodes.state(neighbour) == State::hole(class);
        self.nodes.get(link.0 as usize).is_some_and(|node| is_such(node.before) || is_such(node.after))
    }

    #[cold]
    fn absorb_neighbours(&mut self, link: Link, class: Class, absorbed: Class, limit: u64) {
        for neighbour in [self.nodes[link].before, self.nodes[link].after] {
            if self.nodes.state(neighbour) == State::hole(absorbed) && self.nodes[neighbour].size <= limit {
                self.move_hole(neighbour, Tag { class, stamp: self.nodes[neighbour].stamp });
            }
        }
    }

    /// Another allocator's block is noticed unless this one has a block at the same place in its books.
    #[inline(always)]
    fn link_of(&self, block: &Block) -> Result<Link, FitError> {
        let link = block.id().link();
        let is_own = self.nodes.state(link) == State::BLOCK && self.nodes[link].offset == block.offset();
        if is_own { Ok(link) } else { Err(FitError::Unknown) }
    }

    #[inline(always)]
    fn count_used(&mut self, size: u64) {
        self.used += size;
        if self.used > self.peak {
            self.peak = self.used;
        }
    }

    /// Turns a node that is in no index into a hole that takes in its neighbours of that class.
    fn make_hole(&mut self, link: Link, tag: Tag) {
        let index = self.is_indexed.then(|| self.indexes.get_or_make(tag.class));
        merge_and_index(self.nodes.open(), index, link, tag);
    }

    fn no_hole(&self, size: u64) -> FitError {
        FitError::NoHole {
            size,
            largest_hole: self.largest_hole(Class::default()).map_or(0, |hole| hole.size),
        }
    }
}

#[inline(always)]
fn merge_and_index(mut all: OpenNodes<'_>, mut index: Option<&mut SizeIndex>, link: Link, tag: Tag) {
    let (state, mut stamp) = (State::hole(tag.class), tag.stamp);
    *all.state(link) = state;
    let Node { mut size, before, after, .. } = all.nodes[link];
    if *all.state(before) == state {
        let hole = all.nodes[before];
        (size, stamp) = (size + hole.size, stamp.max(hole.stamp));
        (all.nodes[link].offset, all.nodes[link].before) = (hole.offset, hole.before);
        all.nodes[hole.before].after = link;
        if let Some(index) = &mut index {
            index.remove(all.nodes, before);
        }
        all.make_spare(before);
    }
    if *all.state(after) == state {
        let hole = all.nodes[after];
        (size, stamp) = (size + hole.size, stamp.max(hole.stamp));
        all.nodes[link].after = hole.after;
        all.nodes[hole.after].before = link;
        if let Some(index) = &mut index {
            index.remove(all.nodes, after);
        }
        all.make_spare(after);
    }
    (all.nodes[link].size, all.nodes[link].stamp) = (size, stamp);
    if let Some(index) = index {
        index.insert(all.nodes, link, size);
    }
}
