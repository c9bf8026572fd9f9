//! Exact best fit over 64-bit offsets.

mod bin;
mod check;
mod extent;
mod inspect;
mod node;
mod ranges;
mod reshape;
mod size_index;

pub use check::Inconsistency;
pub use extent::{Block, Class, Extent, ExtentId, FitError, RangeId, Tag};

use node::{Link, NONE, Nodes, State};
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
/// hole costs 56 bytes. Of holes with one size, the one freed last is taken first, so the same calls
/// always give the same offsets.
///
/// ```
/// use devheap_core::BestFit;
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
    ranges: Ranges,
    used: u64,
    peak: u64,
}

/// The size index of each class, made when the class gets its first hole.
#[derive(Debug, Default)]
struct Indexes(Vec<Option<Box<SizeIndex>>>);

impl Indexes {
    #[inline]
    fn get(&self, class: Class) -> Option<&SizeIndex> {
        self.0.get(usize::from(class.0))?.as_deref()
    }

    #[inline]
    fn get_or_make(&mut self, class: Class) -> &mut SizeIndex {
        if self.get(class).is_none() {
            self.make(class);
        }
        self.0[usize::from(class.0)].as_deref_mut().expect("just made")
    }

    #[cold]
    fn make(&mut self, class: Class) {
        let at = usize::from(class.0);
        self.0.resize_with(self.0.len().max(at + 1), || None);
        self.0[at] = Some(SizeIndex::new());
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
        Self { nodes: Nodes::new(), indexes: Indexes::default(), ranges: Ranges::default(), used: 0, peak: 0 }
    }

    /// Takes the front of the smallest hole of the default class that holds `size`.
    pub fn allocate(&mut self, size: u64) -> Result<Block, FitError> {
        if size == 0 {
            return Err(FitError::Empty);
        }
        self.allocate_from([Class::default()], size).ok_or_else(|| self.no_hole(size))
    }

    /// Takes the front of the smallest hole that holds `size` in any of the classes, the earlier class
    /// on a tie. `None` if there is no such hole or `size` is 0.
    #[inline(always)]
    pub fn allocate_from<const N: usize>(&mut self, classes: [Class; N], size: u64) -> Option<Block> {
        let (mut head, mut class) = (NONE, Class::default());
        for candidate in classes {
            let Some(index) = self.indexes.get(candidate) else { continue };
            let found = index.smallest_holding(&self.nodes, size);
            if found != NONE && (head == NONE || self.nodes[found].size < self.nodes[head].size) {
                (head, class) = (found, candidate);
            }
        }
        if head == NONE || size == 0 {
            return None;
        }
        // The hole behind the head was freed last, and taking it leaves the trie as it is.
        let hole = match self.nodes[head].by_size.next {
            NONE => head,
            next => next,
        };
        let index = self.indexes.get_or_make(class);
        index.remove(&mut self.nodes, hole);
        let mut block = hole;
        if self.nodes[hole].size > size {
            block = self.nodes.split_front(hole, size);
            index.insert(&mut self.nodes, hole);
        }
        Some(self.occupy(block))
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
    #[inline(always)]
    pub fn free_as(&mut self, block: Block, tag: Tag) -> Result<(), FitError> {
        let link = self.link_of(&block)?;
        self.used -= block.size;
        self.make_hole(link, tag);
        Ok(())
    }

    /// Another allocator's block is noticed unless this one has a block just like it.
    #[inline(always)]
    fn link_of(&self, block: &Block) -> Result<Link, FitError> {
        let link = block.id.0.get();
        match self.nodes.get(link) {
            Some(node)
                if node.state == State::Block && (node.offset, node.size) == (block.offset, block.size) =>
            {
                Ok(link)
            }
            _ => Err(FitError::Unknown),
        }
    }

    /// Turns a node that is in no index into a block.
    #[inline(always)]
    fn occupy(&mut self, link: Link) -> Block {
        let node = &mut self.nodes[link];
        node.state = State::Block;
        self.used += node.size;
        self.peak = self.peak.max(self.used);
        Block::new(link, node)
    }

    /// Turns a node that is in no index into a hole that takes in its neighbours of that class.
    #[inline(always)]
    fn make_hole(&mut self, link: Link, tag: Tag) {
        let (nodes, index) = (&mut self.nodes, self.indexes.get_or_make(tag.class));
        let state = State::Hole(tag.class);
        let node = &nodes[link];
        let (mut offset, mut size, mut stamp) = (node.offset, node.size, tag.stamp);
        for neighbour in [node.before, node.after] {
            let hole = &nodes[neighbour];
            if hole.state == state {
                (offset, size, stamp) = (offset.min(hole.offset), size + hole.size, stamp.max(hole.stamp));
                index.remove(nodes, neighbour);
                nodes.remove(neighbour);
            }
        }
        let node = &mut nodes[link];
        (node.offset, node.size, node.stamp, node.state) = (offset, size, stamp, state);
        index.insert(nodes, link);
    }

    fn no_hole(&self, size: u64) -> FitError {
        FitError::NoHole {
            size,
            largest_hole: self.largest_hole(Class::default()).map_or(0, |hole| hole.size),
        }
    }
}
