//! The heap's books, and the warm path through them.
//!
//! Every byte of an arena is in one of three states. It is *live*, in a block that a buffer owns. It is
//! *pending*, in a freed block that waits for several streams (`pending`). Or it is in a hole, which waits
//! for one stream or none (`arena`). Nothing here blocks or calls the user: the lock is held throughout.

mod arena;
mod census;
mod growth;
mod lease;
mod pages;
mod pending;
mod progress;
mod runs;
mod segments;
mod timeline;
mod uses;

use std::sync::Arc;

use devheap_backend::Span;

pub(crate) use arena::ArenaId;
pub(crate) use growth::Grown;
pub(crate) use lease::{Lease, PackedLease};
pub(crate) use runs::Search;
pub(crate) use timeline::{Fence, Slot, Tick};
pub(crate) use uses::Access;

use crate::Stats;
use crate::builder::Settings;
use crate::driver::{Driver, Page};
use crate::tether::Tethers;
use arena::Arena;
use pending::Pending;
use timeline::Timelines;
use uses::UseTable;

/// Blocks below this size go to the small arena.
const SMALL_BLOCK: u64 = 1 << 20;

/// The small arena grows freely up to this fraction of all that is reserved.
const SMALL_SHARE: u64 = 64;

/// An allocation that the warm path could not serve.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub slot: Slot,
    /// Rounded up to the device's alignment.
    pub size: u64,
    pub alignment: u64,
}

pub(crate) struct State {
    driver: Arc<Driver>,
    settings: Settings,
    pub timelines: Timelines,
    arenas: Vec<Arena>,
    /// Pages that are held but not mapped.
    spare_pages: Vec<Page>,
    segment_count: u64,
    uses: UseTable,
    pending: Pending,
    /// By slot, the tick up to which the stream's holes have been made idle.
    swept: Vec<Tick>,
    pub stats: Stats,
    pub tethers: Tethers,
}

impl State {
    pub fn new(driver: Arc<Driver>, settings: Settings) -> Self {
        Self {
            driver,
            settings,
            timelines: Timelines::default(),
            arenas: vec![Arena::default(), Arena::default()],
            spare_pages: Vec::new(),
            segment_count: 0,
            uses: UseTable::default(),
            pending: Pending::default(),
            swept: Vec::new(),
            stats: Stats::default(),
            tethers: Tethers::default(),
        }
    }

    /// The warm path: a hole that this stream may use as it is. `None` also for a length of 0.
    #[inline(always)]
    pub fn take(&mut self, slot: Slot, len: u64) -> Option<PackedLease> {
        // A length that overflows becomes 0 here, which no hole serves.
        let size = len.wrapping_add(self.settings.alignment - 1) & self.settings.alignment.wrapping_neg();
        if size >= SMALL_BLOCK {
            return self.take_in(ArenaId::LARGE, slot, size);
        }
        self.take_in(ArenaId::SMALL, slot, size).or_else(|| self.take_large_for_small(slot, size))
    }

    #[inline(never)]
    fn take_large_for_small(&mut self, slot: Slot, size: u64) -> Option<PackedLease> {
        if self.small_arena_may_grow() { None } else { self.take_in(ArenaId::LARGE, slot, size) }
    }

    #[inline(always)]
    fn take_in(&mut self, arena: ArenaId, slot: Slot, size: u64) -> Option<PackedLease> {
        let block = self.arenas[arena.index()].take(slot, size)?;
        Some(Lease { block, arena, home: slot }.pack())
    }

    #[inline]
    fn arena_for(size: u64) -> ArenaId {
        if size < SMALL_BLOCK { ArenaId::SMALL } else { ArenaId::LARGE }
    }

    /// The small arena's peak need not come with the large one's, so what it holds can be waste. Past a
    /// small share, small blocks fill the large arena's holes before any more is reserved.
    #[inline]
    fn small_arena_may_grow(&self) -> bool {
        self.settings.initial_reservation == 0
            && self.arenas[ArenaId::SMALL.index()].reserved <= self.stats.reserved_bytes / SMALL_SHARE
    }

    /// Counts a buffer of `len` bytes as live.
    #[inline(always)]
    pub fn count_live(&mut self, len: u64) {
        let stats = &mut self.stats;
        stats.allocations += 1;
        stats.live_bytes += len;
        if stats.live_bytes > stats.peak_live_bytes {
            stats.peak_live_bytes = stats.live_bytes;
        }
    }

    /// Frees the block of a buffer of `len` bytes.
    #[inline(always)]
    pub fn give_back(&mut self, lease: Lease, len: u64) {
        self.stats.frees += 1;
        self.stats.live_bytes -= len;
        let (home, arena) = (&mut self.timelines[lease.home], &mut self.arenas[lease.arena.index()]);
        if home.frees_quietly && uses::key_of(arena, &lease.block).is_none() {
            arena.free(lease.block, Fence { slot: lease.home, tick: home.now() }, home.absorb_limit);
        } else {
            self.give_back_used(lease.pack());
        }
    }

    /// Where the first `len` bytes of a live block are.
    pub fn span(&self, lease: &Lease, len: u64) -> Span {
        let arena = &self.arenas[lease.arena.index()];
        let region = arena.region(arena.extent_of(&lease.block).range);
        region.span(lease.block.offset() - region.address, len)
    }

    fn arena_ids(&self) -> impl Iterator<Item = ArenaId> + use<> {
        (0..self.arenas.len() as u16).map(ArenaId)
    }
}

impl Drop for State {
    /// Every stream is gone by now. Memory goes back only if all their work is known to have ended.
    fn drop(&mut self) {
        if !self.timelines.slots().all(|slot| self.timelines[slot].outlast()) {
            return self
                .driver
                .leak(format!("{} bytes that queued work may touch", self.stats.reserved_bytes));
        }
        self.release_spare_pages();
        for memory in self.arenas.drain(..).flat_map(Arena::into_memory) {
            match memory {
                arena::Memory::Segment(segment) => self.driver.release_segment(segment),
                arena::Memory::Range(range, _) => self.driver.release_range(range),
            }
        }
    }
}
