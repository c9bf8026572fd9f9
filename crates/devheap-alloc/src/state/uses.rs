//! Which streams have read or written each live block, and the waits that follow from it.

use std::sync::Arc;

use devheap_backend::Result;
use devheap_core::{Block, ExtentId, SizeClass};
use slab::Slab;
use smallvec::SmallVec;

use super::arena::{Arena, IN_BOOKS};
use super::{ArenaId, CaptureId, Fence, GraphKey, Lease, PoolKey, Slot, State, Tick};
use crate::Event;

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
pub(super) type Uses = SmallVec<[Use; 2]>;

/// A block's stamp starts as the tick of its bytes' former owners. Once the block has an entry in the
/// [`UseTable`], which most never do, the stamp is the entry's key with this bit set.
const HAS_USES: u64 = 1 << 63;

/// Names an entry of the [`UseTable`].
pub(super) type UsesKey = usize;

#[inline(always)]
pub(super) fn key_of(arena: &Arena, block: ExtentId) -> Option<UsesKey> {
    arena.fit.stamp(block).filter(|stamp| stamp & HAS_USES != 0).map(|stamp| (stamp ^ HAS_USES) as usize)
}

/// The latest tick of each of some streams.
#[derive(Clone, Debug, Default)]
pub(super) struct Fences(SmallVec<[Fence; 3]>);

impl Fences {
    pub fn iter(&self) -> impl Iterator<Item = Fence> {
        self.0.iter().copied()
    }

    pub fn extend(&mut self, fences: impl Iterator<Item = Fence>) {
        for fence in fences {
            match self.0.iter_mut().find(|other| other.slot == fence.slot) {
                Some(other) => other.tick = other.tick.max(fence.tick),
                None => self.0.push(fence),
            }
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Entry {
    pub uses: Uses,
    pub notes: Option<Box<Notes>>,
}

/// What few blocks have.
#[derive(Debug, Default)]
pub(crate) struct Notes {
    pub label: Option<Arc<str>>,
    pub(super) pool: Option<PoolKey>,
    pub(super) is_exportable: bool,
    /// Set if its segment may be cached.
    pub(super) class: Option<SizeClass>,
    pub(super) born_in: Option<CaptureId>,
    /// The pools of the graphs that use it.
    pub(super) graphs: SmallVec<[GraphKey; 1]>,
    /// Its uses by the captures that are under way.
    pub(super) captured: Vec<CapturedUse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CapturedUse {
    capture: CaptureId,
    pub slot: Slot,
    access: Access,
}

#[derive(Debug, Default)]
pub(super) struct UseTable(Slab<Entry>);

impl UseTable {
    pub fn remove(&mut self, arena: &Arena, block: &Block) -> Entry {
        key_of(arena, block.id()).map(|key| self.0.remove(key)).unwrap_or_default()
    }

    pub fn remove_key(&mut self, key: UsesKey) {
        self.0.remove(key);
    }

    /// A new entry, whose first use has to wait for its bytes' former owners.
    pub fn insert_after(&mut self, former: &Fences) -> UsesKey {
        let key = self.0.insert(Entry::default());
        let uses = &mut self.0[key].uses;
        former.iter().for_each(|Fence { slot, tick }| uses.push(Use { tick, slot, access: Access::Write }));
        key
    }

    /// The work on an entry that has no recorded use.
    pub fn fences(&self, key: UsesKey) -> Fences {
        let mut fences = Fences::default();
        fences.extend(self.0[key].uses.iter().map(Use::fence));
        fences
    }

    /// A capture may use every block that is recorded on one of its streams.
    pub fn give_recorded_to(&mut self, slot: Slot, pool: GraphKey) {
        for (_, entry) in &mut self.0 {
            if entry.uses.iter().any(|used| (used.slot, used.access) == (slot, Access::Recorded)) {
                let graphs = &mut entry.notes.get_or_insert_default().graphs;
                graphs.retain(|other| *other != pool);
                graphs.push(pool);
            }
        }
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        self.0.capacity() * size_of::<Entry>()
    }
}

fn conflict(earlier: Access, later: Access) -> bool {
    matches!((earlier, later), (Access::Write, _) | (Access::Read, Access::Write))
}

impl State {
    /// Makes a stream wait for the earlier uses that conflict with the one it is about to queue.
    pub fn order_use(&mut self, lease: &Lease, slot: Slot, access: Access) -> Result<()> {
        let key = self.entry_key(lease);
        let entry = &self.uses.0[key];
        if let Some(capture) = self.timelines[slot].capture {
            // Real work is ordered with the graph when that is launched.
            let mut earlier = entry.notes.iter().flat_map(|notes| &notes.captured);
            return earlier.try_for_each(|it| match it.capture == capture && conflict(it.access, access) {
                true => self.timelines.order_in_capture(slot, it.slot),
                false => Ok(()),
            });
        }
        self.order_real_use(key, slot, access)
    }

    /// As [`Self::order_use`], on a stream that is not captured.
    #[inline]
    pub fn order_real_use(&mut self, key: UsesKey, slot: Slot, access: Access) -> Result<()> {
        let earlier = self.uses.0[key].uses.iter();
        let mut earlier = earlier.filter(|earlier| earlier.slot != slot && conflict(earlier.access, access));
        earlier.try_for_each(|earlier| self.timelines.order_after(slot, earlier.fence()))
    }

    /// Notes a use whose work has been queued, after [`Self::order_use`], or a recorded one.
    pub fn note_use(&mut self, lease: &Lease, slot: Slot, access: Access) {
        if let Some(capture) = self.timelines[slot].capture {
            self.note_captured_use(lease, CapturedUse { capture, slot, access });
            if access != Access::Recorded {
                return;
            }
        }
        if (slot, access) == (lease.home, Access::Recorded) {
            return;
        }
        if self.outbox.is_recording && slot != lease.home {
            self.outbox.record(Event::Record { id: lease.id(), stream: self.timelines[slot].id.0 });
        }
        let key = self.entry_key(lease);
        self.note_real_use(key, slot, access);
    }

    /// As [`Self::note_use`], for work that was not captured.
    #[inline]
    pub fn note_real_use(&mut self, key: UsesKey, slot: Slot, access: Access) {
        let tick = if access == Access::Recorded { Tick(0) } else { self.timelines[slot].now() };
        let uses = &mut self.uses.0[key].uses;
        // A write has waited for every earlier read and write, so it stands for them from now on.
        let is_replaced = |earlier: &Use| match access {
            Access::Write => earlier.access != Access::Recorded,
            _ => (earlier.slot, earlier.access) == (slot, access),
        };
        let new = Use { tick, slot, access };
        match uses.as_mut_slice() {
            [only] if is_replaced(only) => *only = new,
            [first, last] if !is_replaced(first) && is_replaced(last) => *last = new,
            _ => {
                uses.retain(|earlier| !is_replaced(earlier));
                uses.push(new);
            }
        }
    }

    fn note_captured_use(&mut self, lease: &Lease, used: CapturedUse) {
        let key = self.entry_key(lease);
        let notes = self.uses.0[key].notes.get_or_insert_default();
        notes.graphs.retain(|pool| *pool != used.capture.pool && self.graphs.contains_key(pool));
        notes.graphs.push(used.capture.pool);
        notes.captured.retain(|it| *it != used && self.timelines[it.slot].capture == Some(it.capture));
        notes.captured.push(used);
        // A block that was born in the capture has had no real work.
        if notes.born_in != Some(used.capture) {
            let uses = self.uses.0[key].uses.clone();
            self.put_before_launch(used.capture.pool, uses.iter().map(Use::fence));
        }
    }

    pub(super) fn notes(&self, arena: ArenaId, block: ExtentId) -> Option<&Notes> {
        self.uses.0[key_of(&self.arenas[arena.index()], block)?].notes.as_deref()
    }

    pub fn notes_mut(&mut self, lease: &Lease) -> &mut Notes {
        let key = self.entry_key(lease);
        self.uses.0[key].notes.get_or_insert_default()
    }

    /// A block's first use is a write for its bytes' former owners, whose work may still be queued on
    /// its home stream.
    #[inline]
    pub(super) fn entry_key(&mut self, lease: &Lease) -> UsesKey {
        key_of(&self.arenas[lease.arena.index()], lease.block.id()).unwrap_or_else(|| self.first_entry(lease))
    }

    fn first_entry(&mut self, lease: &Lease) -> UsesKey {
        let arena = &self.arenas[lease.arena.index()];
        let former = Fence { slot: lease.home, tick: Tick(arena.extent_of(&lease.block).stamp) };
        let key = self.uses.insert_after(&Fences(SmallVec::from_slice(&[former])));
        self.attach_entry(lease, key);
        key
    }

    pub(super) fn attach_entry(&mut self, lease: &Lease, key: UsesKey) {
        self.arenas[lease.arena.index()].fit.restamp(&lease.block, key as u64 | HAS_USES).expect(IN_BOOKS);
    }
}
