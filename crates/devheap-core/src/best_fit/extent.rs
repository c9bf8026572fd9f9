//! What [`BestFit`](super::BestFit) hands out and tells.

use std::num::NonZeroU32;

use super::node::{Link, Node, State};

/// Names a range. The number is used again once the range is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RangeId(pub(super) u32);

impl RangeId {
    /// A small number, for keeping more about each range in a vector.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A kind of hole. Holes merge only with their own class, and a request names the classes it may use.
/// Each class in use costs 8 KiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class(pub u16);

/// What the caller notes on a hole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    /// The hole's class.
    pub class: Class,
    /// Any number, such as a time. Holes that merge keep the larger, and a block inherits its hole's.
    pub stamp: u64,
}

/// Names a block for as long as it lives, or a hole until the next change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExtentId(pub(super) NonZeroU32);

/// Offsets that are in use. It is not `Copy`, so it cannot be freed twice.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "a block that is dropped stays allocated"]
pub struct Block {
    pub(super) id: ExtentId,
    pub(super) range: RangeId,
    pub(super) offset: u64,
    pub(super) size: u64,
}

impl Block {
    #[inline]
    pub(super) fn new(link: Link, node: &Node) -> Self {
        let id = ExtentId(NonZeroU32::new(link).expect("node 0 is never a block"));
        Self { id, range: node.range, offset: node.offset, size: node.size }
    }

    /// Its name, for looking at its neighbours.
    #[inline]
    pub fn id(&self) -> ExtentId {
        self.id
    }

    /// The range that holds it.
    #[inline]
    pub fn range(&self) -> RangeId {
        self.range
    }

    /// Where it starts, in the same terms as its range's start.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Its size.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }
}

/// A view of a block or a hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// Its name.
    pub id: ExtentId,
    /// The range that holds it.
    pub range: RangeId,
    /// Where it starts.
    pub offset: u64,
    /// Its size.
    pub size: u64,
    /// The class of a hole, or `None` for a block.
    pub class: Option<Class>,
    /// See [`Tag::stamp`].
    pub stamp: u64,
}

impl Extent {
    pub(super) fn new(link: Link, node: &Node) -> Option<Self> {
        let class = match node.state {
            State::Spare => return None,
            State::Block => None,
            State::Hole(class) => Some(class),
        };
        let Node { range, offset, size, stamp, .. } = *node;
        Some(Self { id: ExtentId(NonZeroU32::new(link)?), range, offset, size, class, stamp })
    }

    /// The offset just past it.
    pub fn end(&self) -> u64 {
        self.offset + self.size
    }
}

/// Why [`BestFit`](super::BestFit) refused. It has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FitError {
    /// No hole holds the request.
    #[error("no hole holds {size} bytes; the largest has {largest_hole}")]
    NoHole {
        /// The size asked for.
        size: u64,
        /// The size of the largest hole.
        largest_hole: u64,
    },
    /// Blocks and ranges have at least one byte.
    #[error("the size is 0")]
    Empty,
    /// An end or a sum does not fit 64 bits.
    #[error("the size overflows 64 bits")]
    Overflow,
    /// Alignments are powers of two.
    #[error("the alignment {0} is not a power of two")]
    Alignment(u64),
    /// The block, hole or range is not one of this allocator's.
    #[error("the block, hole or range is unknown")]
    Unknown,
    /// A block lies in the offsets, or they reach outside their range.
    #[error("the offsets are not all free")]
    NotFree,
}
