use std::num::{NonZeroU32, NonZeroU64};

use devheap_core::{Block, ExtentId};

use super::{ArenaId, Slot};

/// A live block, owned by its buffer.
#[derive(Debug)]
pub(crate) struct Lease {
    pub block: Block,
    pub arena: ArenaId,
    /// The stream that it was allocated on, which may use it without saying so.
    pub home: Slot,
}

/// A lease as two words, which pass to and from a function in registers.
pub(crate) struct PackedLease(u64, NonZeroU64);

/// A block's id in a recording.
pub(super) fn event_id(arena: ArenaId, block: ExtentId) -> u64 {
    u64::from(arena.0) << 32 | u64::from(block.number())
}

impl Lease {
    pub(super) fn id(&self) -> u64 {
        event_id(self.arena, self.block.id())
    }

    #[inline(always)]
    pub fn pack(self) -> PackedLease {
        let (offset, id) = self.block.into_raw();
        PackedLease(
            offset,
            NonZeroU64::from(id) | u64::from(self.arena.0) << 32 | u64::from(self.home.0) << 48,
        )
    }
}

impl PackedLease {
    #[inline(always)]
    pub fn unpack(self) -> Lease {
        let word = self.1.get();
        let id = NonZeroU32::new(word as u32).expect("the low half is a block's name");
        Lease {
            block: Block::from_raw(self.0, id),
            arena: ArenaId((word >> 32) as u16),
            home: Slot((word >> 48) as u16),
        }
    }
}
