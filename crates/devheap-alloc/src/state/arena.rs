//! An arena is one best fit over regions of its own. Its offsets are device addresses.
//!
//! A hole's class says who may use it:
//!
//! - [`UNMAPPED`]: addresses with no memory behind them.
//! - [`IDLE`]: no queued work touches it. Any stream may use it, and it may be unmapped or released.
//! - a stream's [`lane`]: only that stream's work up to the tick in the hole's stamp touches it, or work
//!   that the stream had waited for by then. The stream itself may use it at once.
//! - a stream's [`sealed`] lane: the same, but no free merges with it, so its tick gets no later while
//!   the host waits for it.

use devheap_backend::Region;
use devheap_core::{BestFit, Block, Class, Extent, ExtentId, RangeId, Tag};

use super::timeline::{Fence, Slot, Tick};
use crate::driver::{Range, Segment};

pub(super) const UNMAPPED: Class = Class::new(0).unwrap();
pub(super) const IDLE: Class = Class::new(1).unwrap();
const FIRST_LANE: u16 = 2;

#[inline]
pub(super) fn lane(slot: Slot) -> Class {
    Class::new(FIRST_LANE + 2 * slot.0).expect("there are more classes than streams")
}

pub(super) fn sealed(slot: Slot) -> Class {
    Class::new(lane(slot).number() + 1).expect("there are more classes than streams")
}

/// The tag of a hole that waits for this fence.
#[inline]
pub(super) fn behind(fence: Fence) -> Tag {
    Tag { class: lane(fence.slot), stamp: fence.tick.0 }
}

pub(super) const fn plain(class: Class) -> Tag {
    Tag { class, stamp: 0 }
}

/// What a hole in a lane waits for.
pub(super) fn fence_of(hole: &Extent) -> Option<Fence> {
    Some(Fence { slot: slot_of(hole.class?)?, tick: Tick(hole.stamp) })
}

/// The stream whose lane, sealed or not, this is.
pub(super) fn slot_of(class: Class) -> Option<Slot> {
    Some(Slot(class.number().checked_sub(FIRST_LANE)? / 2))
}

/// The core refuses only what names no block or hole of its own, which these books never do.
pub(super) const IN_BOOKS: &str = "the heap names only its own blocks and holes";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ArenaId(pub u16);

impl ArenaId {
    pub const LARGE: Self = Self(0);
    /// Small blocks are kept apart, where one that lives long cannot split a large hole.
    pub const SMALL: Self = Self(1);
    /// A segment for each block.
    pub const DEDICATED: Self = Self(2);
    /// A range for each block.
    pub const GROWABLE: Self = Self(3);
    /// The bands of a plan, or what is left of them.
    pub const PLANNED: Self = Self(4);
    /// Those of pools and graphs come after these.
    pub const BUILT_IN: usize = 5;

    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

#[derive(Debug)]
pub(super) enum Memory {
    Segment(Segment),
    /// A range, and the stream that it was reserved for.
    Range(Range, Slot),
}

/// What becomes of an arena's holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tenure {
    /// They serve ordinary requests, and give up their memory under pressure.
    Shared,
    /// They serve one pool, and keep their memory.
    Pool,
    /// They serve one pool's captures, and keep their memory. A graph may touch even the idle ones.
    Graphs,
    /// They serve nothing, and their memory goes back as soon as it is idle.
    Draining,
}

#[derive(Debug)]
pub(super) struct Arena {
    pub tenure: Tenure,
    pub fit: BestFit,
    /// By [`RangeId`].
    memory: Vec<Option<Memory>>,
    /// Bytes of segments and mapped pages.
    pub reserved: u64,
}

impl Arena {
    pub fn new(tenure: Tenure) -> Self {
        Self { tenure, fit: BestFit::new(), memory: Vec::new(), reserved: 0 }
    }

    pub fn gives_up_idle_memory(&self) -> bool {
        matches!(self.tenure, Tenure::Shared | Tenure::Draining)
    }

    /// Moves a stream's holes to its sealed lane.
    pub fn seal(&mut self, slot: Slot) {
        for hole in self.fit.holes(lane(slot), 0).collect::<Vec<_>>() {
            self.fit.retag(hole.id, Tag { class: sealed(slot), stamp: hole.stamp }).expect(IN_BOOKS);
        }
    }

    pub fn memory_of(&self, range: RangeId) -> &Memory {
        self.try_memory_of(range).expect(IN_BOOKS)
    }

    pub fn try_memory_of(&self, range: RangeId) -> Option<&Memory> {
        self.memory.get(range.index())?.as_ref()
    }

    /// Adds a region as one hole.
    pub fn add(&mut self, memory: Memory, tag: Tag) -> ExtentId {
        let region = region_of(&memory);
        let (range, hole) = self.fit.add_range_as(region.address, region.size, tag).expect(IN_BOOKS);
        self.memory.resize_with(self.memory.len().max(range.index() + 1), || None);
        self.memory[range.index()] = Some(memory);
        hole
    }

    /// Takes out the region that this hole fills.
    pub fn remove(&mut self, hole: &Extent) -> Memory {
        self.fit.remove_range_of(hole.id).expect(IN_BOOKS);
        self.memory[hole.range.index()].take().expect(IN_BOOKS)
    }

    pub fn fills_its_region(&self, hole: &Extent) -> bool {
        self.region(hole.range).size == hole.size
    }

    pub fn extent_of(&self, block: &Block) -> Extent {
        self.fit.extent(block.id()).expect(IN_BOOKS)
    }

    pub fn region(&self, range: RangeId) -> Region {
        region_of(self.memory_of(range))
    }

    pub fn range_mut(&mut self, range: RangeId) -> &mut Range {
        match &mut self.memory[range.index()] {
            Some(Memory::Range(range, _)) => range,
            _ => unreachable!("{IN_BOOKS}"),
        }
    }

    /// Whether a region is a range, and not a segment.
    pub fn is_paged(&self, range: RangeId) -> bool {
        matches!(self.memory_of(range), Memory::Range(..))
    }

    /// Whether a range is one in which this stream grows.
    pub fn is_range_of(&self, range: RangeId, slot: Slot) -> bool {
        matches!(self.memory_of(range), &Memory::Range(_, owner) if self.share_ranges(owner, slot))
    }

    /// The bytes that are mapped in the ranges in which this stream grows.
    pub fn mapped_for(&self, slot: Slot) -> u64 {
        let mapped = |memory: &Memory| match memory {
            Memory::Range(range, owner) if self.share_ranges(*owner, slot) => range.mapped_bytes(),
            _ => 0,
        };
        self.memory().map(mapped).sum()
    }

    /// Streams share the ranges of ordinary requests only when there are many.
    fn share_ranges(&self, one: Slot, other: Slot) -> bool {
        const GROWERS: u16 = 16;
        self.tenure != Tenure::Shared || one.0 % GROWERS == other.0 % GROWERS
    }

    pub fn memory(&self) -> impl Iterator<Item = &Memory> {
        self.memory.iter().flatten()
    }

    pub fn into_memory(self) -> impl Iterator<Item = Memory> {
        self.memory.into_iter().flatten()
    }

    /// Gives part of a hole another tag, and names the hole that it is then in.
    pub fn retag_part(&mut self, hole: ExtentId, offset: u64, size: u64, tag: Tag) -> ExtentId {
        let part = self.fit.allocate_at(hole, offset, size, 0).expect(IN_BOOKS);
        let id = part.id();
        self.fit.free_as(part, tag).expect(IN_BOOKS);
        id
    }

    /// The best fit among the stream's own holes and the idle ones.
    #[inline(always)]
    pub fn take(&mut self, lane: Class, size: u64) -> Option<Block> {
        self.fit.allocate_from([lane, IDLE], UNMAPPED, size)
    }

    /// Frees a block into a stream's lane. Idle neighbours of up to `limit` bytes join it: others then wait
    /// longer for them, but the stream's holes stay whole, and on one stream this is plain best fit.
    #[inline(always)]
    pub fn free(&mut self, block: Block, lane: Tag, limit: u64) {
        self.fit.free_absorbing(block, lane, IDLE, limit).expect(IN_BOOKS);
    }
}

fn region_of(memory: &Memory) -> Region {
    match memory {
        Memory::Segment(segment) => segment.region(),
        Memory::Range(range, _) => range.region(),
    }
}
