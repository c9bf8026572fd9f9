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
/// Each class up to the highest in use costs 8 KiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class(u16);

impl Class {
    /// How many classes there are.
    pub const COUNT: u16 = 1 << 15;

    /// The class of this number, which is below [`Self::COUNT`]. The default is 0.
    #[inline]
    pub const fn new(number: u16) -> Option<Self> {
        if number < Self::COUNT { Some(Self(number)) } else { None }
    }

    /// Its number.
    #[inline]
    pub const fn number(self) -> u16 {
        self.0
    }
}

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
pub struct ExtentId(NonZeroU32);

impl ExtentId {
    /// The least of all names.
    pub const MIN: Self = Self(NonZeroU32::MIN);

    /// A number that no other block or hole of the allocator has now.
    pub fn number(self) -> u32 {
        self.0.get()
    }

    #[inline(always)]
    pub(super) fn of(link: Link) -> Self {
        Self(NonZeroU32::new(link.0).expect("node 0 is never in a range"))
    }

    #[inline(always)]
    pub(super) fn link(self) -> Link {
        Link(self.0.get())
    }
}

/// Offsets that are in use. It is not `Copy`, so it cannot be freed twice.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "a block that is dropped stays allocated"]
// Twelve bytes, so that a caller's handle has room for four of its own.
#[repr(C, packed(4))]
pub struct Block {
    pub(super) offset: u64,
    pub(super) id: ExtentId,
}

impl Block {
    /// Its name, by which [`BestFit::extent`](super::BestFit::extent) tells its size and range.
    #[inline]
    pub fn id(&self) -> ExtentId {
        self.id
    }

    /// The block as two numbers, for a caller that packs it into a handle of its own.
    #[inline]
    #[doc(hidden)]
    pub fn into_raw(self) -> (u64, NonZeroU32) {
        (self.offset, self.id.0)
    }

    /// Undoes [`Self::into_raw`]. Numbers that name no live block are refused when they are used.
    #[inline]
    #[doc(hidden)]
    pub fn from_raw(offset: u64, id: NonZeroU32) -> Self {
        Self { offset, id: ExtentId(id) }
    }

    /// Where it starts, in the same terms as its range's start.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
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
    #[inline]
    pub(super) fn new(link: Link, node: &Node) -> Option<Self> {
        let Node { range, offset, size, stamp, state, .. } = *node;
        (state != State::SPARE).then(|| Self {
            id: ExtentId::of(link),
            range,
            offset,
            size,
            class: state.class(),
            stamp,
        })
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
