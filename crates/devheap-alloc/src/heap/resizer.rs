//! Changing what the heap holds from the driver, without its lock.
//!
//! Each change has three phases. Locked: set the addresses aside, so that no other thread takes or merges them. Unlocked:
//! call the driver. Locked: commit or undo. Only the holder of the backing's mutex touches unmapped holes and spare pages,
//! so those need no setting aside.

use std::ops::{Deref, DerefMut};

use devheap_backend::Region;
use devheap_core::{Block, Extent, ExtentId, Tag};

use super::{Locked, State};
use crate::backing::{Backing, unless_refused};
use crate::blocks::EntryKey;
use crate::space::{ArenaId, IDLE, Memory, Pages, UNMAPPED, plain};
use crate::streams::StreamIndex;
use crate::sync::Guard;
use crate::types::{RegionKey, Result};

/// What setting aside or restoring one hole costs, in the steps of [`Locked::pace`].
const HOLE_STEPS: usize = 4;

/// The locked heap, with its backing. No capture begins while there is one.
pub(super) struct Resizer<'l, 'a> {
    heap: &'l mut Locked<'a>,
    backing: Guard<'a, Backing>,
}

/// Addresses that are out of every other thread's reach.
pub(super) struct SetAside {
    arena: ArenaId,
    block: Block,
    entry: EntryKey,
}

impl State {
    /// Sets aside addresses in one hole.
    pub(super) fn set_aside(&mut self, arena: ArenaId, hole: ExtentId, address: u64, size: u64) -> SetAside {
        let entry = self.blocks.insert_being_mapped(size);
        SetAside { arena, block: self.space[arena].allocate_at(hole, address, size, entry.stamp()), entry }
    }

    /// Returns the hole that the addresses are then in.
    pub(super) fn restore(&mut self, aside: SetAside, tag: Tag) -> Extent {
        self.blocks.remove_being_mapped(aside.entry);
        self.space[aside.arena].free_as(aside.block, tag)
    }
}

impl<'l, 'a> Resizer<'l, 'a> {
    /// Waits for the backing, without the heap's lock.
    pub fn new(heap: &'l mut Locked<'a>) -> Result<Self> {
        let mutex = &heap.shared().backing;
        let backing = mutex.try_lock().map_or_else(|| heap.unlocked(|| mutex.lock()), Ok)?;
        Ok(Self { heap, backing })
    }

    /// `None` if another thread has the backing.
    pub fn try_new(heap: &'l mut Locked<'a>) -> Option<Self> {
        Some(Self { backing: heap.shared().backing.try_lock()?, heap })
    }

    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    /// Uses the backing without the heap's lock, and then brings the heap's copy of its figures up to date.
    pub fn call<T>(&mut self, call: impl FnOnce(&mut Backing) -> T) -> Result<T> {
        let backing = &mut *self.backing;
        let (result, footprint) = self.heap.unlocked(|| (call(backing), backing.footprint()))?;
        let state = &mut **self.heap;
        state.footprint = footprint;
        state.stats.peak_reserved_bytes = state.stats.peak_reserved_bytes.max(footprint.reserved);
        state.release_threshold =
            state.settings.idle_limit.map_or(0, |limit| footprint.reserved.saturating_sub(limit));
        state.events.observe(backing.take_events());
        Ok(result)
    }

    /// Adds a segment to an arena, as an idle hole. `None` if it is refused.
    pub fn add_segment(&mut self, arena: ArenaId, size: u64, exportable: bool) -> Result<Option<Extent>> {
        let segment = self.call(|backing| backing.allocate_segment(size, exportable))??;
        Ok(self.add(arena, segment, None))
    }

    /// Adds a range to an arena, as an unmapped hole. `None` if the driver does not have the addresses.
    pub fn add_range(&mut self, arena: ArenaId, stream: StreamIndex, size: u64) -> Result<Option<Extent>> {
        let range = self.call(|backing| backing.reserve_range(size))??;
        Ok(self.add(arena, range, Some(stream)))
    }

    fn add(
        &mut self,
        arena: ArenaId,
        new: Option<(RegionKey, Region)>,
        range_of: Option<StreamIndex>,
    ) -> Option<Extent> {
        new.map(|(key, region)| self.space[arena].add(Memory { key, region, range_of }))
    }

    /// Gives back regions that are each one hole: idle segments, and ranges with nothing mapped.
    pub fn release_regions(&mut self, holes: &[(ArenaId, Extent)]) -> Result<()> {
        if holes.is_empty() {
            return Ok(());
        }
        let regions: Vec<_> = holes.iter().map(|(arena, hole)| self.space[*arena].remove(hole)).collect();
        self.call(|backing| {
            for Memory { key, range_of, .. } in regions {
                if range_of.is_some() { backing.release_range(key) } else { backing.release_segment(key) }
            }
        })
    }

    /// Allocates pages until `size` bytes are spare or `limit` bytes are reserved. Returns by how much it fell short.
    pub fn allocate_spare_pages(&mut self, size: u64, limit: u64) -> Result<u64> {
        if size > self.footprint.spare && self.headroom(limit) >= self.settings.granularity {
            self.call(|backing| backing.allocate_spare_pages(size, limit))??;
        }
        Ok(size.saturating_sub(self.footprint.spare))
    }

    /// A fixed reservation keeps them, and none can go during a capture.
    pub fn release_spare_pages(&mut self) -> Result<()> {
        let may_go = self.footprint.spare > 0 && !self.settings.is_fixed() && !self.streams.is_capturing();
        if may_go { self.call(Backing::release_spare_pages) } else { Ok(()) }
    }

    /// Maps spare pages over these parts of unmapped holes, which become idle. Returns the hole that the last is then
    /// in, or `None` if there was none or the driver had no memory for a mapping.
    pub fn map(&mut self, gaps: &[Pages]) -> Result<Option<Extent>> {
        Ok(self.remap(gaps, Direction::Map)?.and_then(|holes| Some(holes.last()?.1)))
    }

    /// Makes spare up to `size` bytes of these idle pages, from the end of each hole. Returns the unmapped holes that this
    /// made, some of which may have merged since, or `None` if the driver had no memory for the call.
    pub fn unmap_up_to(&mut self, idle: Vec<Pages>, mut size: u64) -> Result<Option<Vec<(ArenaId, Extent)>>> {
        let take = |pages: Pages| {
            let taken = pages.size.min(size);
            size -= taken;
            (taken > 0).then_some(Pages { address: pages.address + pages.size - taken, size: taken, ..pages })
        };
        self.remap(&idle.into_iter().map_while(take).collect::<Vec<_>>(), Direction::Unmap)
    }

    /// Maps or unmaps each in turn, up to the first failure.
    fn remap(&mut self, all: &[Pages], direction: Direction) -> Result<Option<Vec<(ArenaId, Extent)>>> {
        if all.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let keys: Vec<_> = all.iter().map(|it| self.space[it.arena].memory(it.range).key).collect();
        let asides: Vec<_> =
            all.iter().map(|it| self.set_aside(it.arena, it.hole, it.address, it.size)).collect();
        let mut done = 0;
        let outcome = self.call(|backing| {
            all.iter().zip(keys).try_for_each(|(pages, key)| {
                let call = if direction == Direction::Map { Backing::map } else { Backing::unmap };
                call(backing, key, pages.address, pages.size).map(|()| done += 1)
            })
        })?;
        let mut holes = Vec::new();
        for (at, (pages, aside)) in all.iter().zip(asides).enumerate() {
            // Mapped pages are for the caller, so no other thread may see them first.
            if direction == Direction::Unmap {
                self.pace(HOLE_STEPS)?;
            }
            let is_mapped = (at < done) == (direction == Direction::Map);
            if at < done {
                let bytes = pages.size.cast_signed();
                self.space[pages.arena].count_mapped(pages.range, if is_mapped { bytes } else { -bytes });
            }
            holes.push((pages.arena, self.restore(aside, plain(if is_mapped { IDLE } else { UNMAPPED }))));
        }
        Ok(unless_refused(outcome)?.map(|()| holes))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Map,
    Unmap,
}

impl Drop for Resizer<'_, '_> {
    /// A panic in the driver leaves addresses set aside, and nobody knows what is mapped.
    fn drop(&mut self) {
        if self.heap.has_panicked() {
            self.heap.relock();
            self.heap.poison();
        }
    }
}

impl<'a> Deref for Resizer<'_, 'a> {
    type Target = Locked<'a>;

    fn deref(&self) -> &Locked<'a> {
        self.heap
    }
}

impl DerefMut for Resizer<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.heap
    }
}
