//! Which streams have read or written each live block, and the waits that follow from it.

use devheap_backend::Result;
use devheap_core::Block;
use slab::Slab;
use smallvec::SmallVec;

use super::arena::{Arena, IN_BOOKS};
use super::{Fence, Lease, Slot, State, Tick};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    /// Declared by hand. It orders nothing, and lasts until the free.
    Recorded,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Use {
    tick: Tick,
    pub slot: Slot,
    pub access: Access,
}

impl Use {
    pub fn fence(&self) -> Fence {
        Fence { slot: self.slot, tick: self.tick }
    }
}

/// The last write, each stream's last read since, and the recorded streams.
type Uses = SmallVec<[Use; 2]>;

/// A block's stamp starts as the tick of its bytes' former owners. Once the block has an entry in the
/// [`UseTable`], which most never do, the stamp is the entry's key with this bit set.
const HAS_USES: u64 = 1 << 63;

#[inline(always)]
pub(super) fn key_of(arena: &Arena, block: &Block) -> Option<usize> {
    arena.fit.stamp(block).filter(|stamp| stamp & HAS_USES != 0).map(|stamp| (stamp ^ HAS_USES) as usize)
}

#[derive(Debug, Default)]
pub(super) struct UseTable(Slab<Uses>);

impl UseTable {
    pub fn remove(&mut self, arena: &Arena, block: &Block) -> Uses {
        key_of(arena, block).map(|key| self.0.remove(key)).unwrap_or_default()
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        self.0.capacity() * size_of::<Uses>()
    }
}

impl State {
    /// Makes a stream wait for the earlier uses that conflict with the one it is about to queue.
    pub fn order_use(&mut self, lease: &Lease, slot: Slot, access: Access) -> Result<()> {
        let key = self.uses_key(lease);
        for earlier in &self.uses.0[key] {
            if matches!((earlier.access, access), (Access::Write, _) | (Access::Read, Access::Write)) {
                self.timelines.order_after(slot, earlier.fence())?;
            }
        }
        Ok(())
    }

    /// Notes a use whose work has been queued, after [`Self::order_use`], or a recorded one.
    pub fn note_use(&mut self, lease: &Lease, slot: Slot, access: Access) {
        let tick = if access == Access::Recorded { Tick(0) } else { self.timelines[slot].now() };
        let key = self.uses_key(lease);
        let uses = &mut self.uses.0[key];
        // A write has waited for every earlier read and write, so it stands for them from now on.
        uses.retain(|earlier| match access {
            Access::Write => earlier.access == Access::Recorded,
            _ => (earlier.slot, earlier.access) != (slot, access),
        });
        uses.push(Use { tick, slot, access });
    }

    /// A block's first entry is a write for its bytes' former owners, whose work may still be queued on
    /// its home stream.
    fn uses_key(&mut self, lease: &Lease) -> usize {
        let arena = &mut self.arenas[lease.arena.index()];
        key_of(arena, &lease.block).unwrap_or_else(|| {
            let tick = Tick(arena.extent_of(&lease.block).stamp);
            let key = self.uses.0.insert(Uses::from_slice(&[Use {
                tick,
                slot: lease.home,
                access: Access::Write,
            }]));
            arena.fit.restamp(&lease.block, key as u64 | HAS_USES).expect(IN_BOOKS);
            key
        })
    }
}
