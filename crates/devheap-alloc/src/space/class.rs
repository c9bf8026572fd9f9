//! What the core's classes and stamps mean to the heap.
//!
//! A hole's class says who may use it:
//!
//! - [`UNMAPPED`]: addresses with no memory behind them.
//! - [`IDLE`]: no queued work touches it. Any stream may use it, and it may be unmapped or released.
//! - a stream's [`free_list`]: only that stream's work up to the tick in the hole's stamp touches it, or work
//!   that the stream had waited for by then. The stream itself may use it at once.
//! - a stream's [`sealed_list`]: the same, but no free merges with it, so its tick gets no later while
//!   the host waits for it.

use devheap_core::{Class, Extent, Tag};

use crate::streams::{Fence, MAX_STREAMS, StreamIndex, Streams, Tick};

pub(crate) const UNMAPPED: Class = Class::new(0).unwrap();
pub(crate) const IDLE: Class = Class::new(1).unwrap();
const FIRST_FREE_LIST: u16 = 2;

#[inline(always)]
pub(crate) fn free_list(stream: StreamIndex) -> Class {
    // The remainder changes nothing, and lets the compiler drop the check.
    Class::new(FIRST_FREE_LIST + 2 * (stream.0 % MAX_STREAMS)).expect("there are more classes than streams")
}

pub(crate) fn sealed_list(stream: StreamIndex) -> Class {
    Class::new(free_list(stream).number() + 1).expect("there are more classes than streams")
}

/// The stream whose free list, sealed or not, this is.
pub(crate) fn stream_of(class: Class) -> Option<StreamIndex> {
    Some(StreamIndex(class.number().checked_sub(FIRST_FREE_LIST)? / 2))
}

/// The tag of a hole that waits for nothing.
pub(crate) const fn plain(class: Class) -> Tag {
    Tag { class, stamp: 0 }
}

/// The tag of a hole that waits for this fence.
#[inline(always)]
pub(crate) fn behind(fence: Fence) -> Tag {
    Tag { class: free_list(fence.stream), stamp: fence.tick.0 }
}

/// The tag of memory that a stream freed at this fence, and that no other work can touch.
pub(crate) fn freed_at(fence: Fence, streams: &Streams) -> Tag {
    if fence.tick <= streams[fence.stream].shareable_up_to() { plain(IDLE) } else { behind(fence) }
}

/// What a hole in a free list waits for.
pub(crate) fn fence_of(hole: &Extent) -> Option<Fence> {
    Some(Fence { stream: stream_of(hole.class?)?, tick: Tick(hole.stamp) })
}

/// What the core keeps for each block, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stamp {
    /// The block is live and plain, as most are. Its bytes' former owners worked up to this tick of its stream.
    Inherited(Tick),
    /// All about the block is in this entry of the table of blocks.
    Entry(usize),
}

impl Stamp {
    const IS_ENTRY: u64 = 1 << 63;

    #[inline(always)]
    pub fn from_word(word: u64) -> Self {
        match word & Self::IS_ENTRY {
            0 => Self::Inherited(Tick(word)),
            _ => Self::Entry((word ^ Self::IS_ENTRY) as usize),
        }
    }

    pub(super) fn to_word(self) -> u64 {
        match self {
            Self::Inherited(tick) => tick.0,
            Self::Entry(key) => key as u64 | Self::IS_ENTRY,
        }
    }
}
