//! The heap's books, and the warm path through them.
//!
//! Every byte of an arena is in one of four states. It is *live*, in a block that a buffer owns. It is
//! *pending*, in a freed block that waits for several streams (`pending`). It is *parked*, in a freed
//! block that graphs or the cache keep (`freed`). Or it is in a hole, which waits for one stream or none (`arena`).
//!
//! The lock is held throughout, so nothing here calls the user, and only `outlast_the_device` blocks.

mod arena;
mod awaited;
mod census;
mod check;
mod dedicated;
mod freed;
mod furnish;
mod graphs;
mod growth;
mod learner;
mod lease;
mod pages;
mod pending;
mod planned;
mod pools;
mod progress;
mod ranges;
mod request;
mod runs;
mod segments;
mod sites;
mod timeline;
mod uses;
mod watchers;
mod workspaces;

use std::collections::BTreeMap;
use std::sync::Arc;

use devheap_backend::Span;
use devheap_core::{LruCache, LruLimits, Tag};
use slab::Slab;

pub(crate) use arena::ArenaId;
pub(crate) use graphs::{CaptureId, GraphKey};
pub(crate) use growth::Grown;
pub(crate) use learner::Chore;
pub(crate) use lease::{Lease, PackedLease};
pub(crate) use planned::Planned;
pub(crate) use pools::PoolKey;
pub(crate) use request::{Place, Request, Wanted};
pub(crate) use runs::Search;
pub(crate) use timeline::{Fence, Slot, Tick};
pub(crate) use uses::Access;
pub(crate) use workspaces::{PartKey, WorkspaceKey};

use crate::driver::{Driver, Page};
use crate::learning::Band;
use crate::lock::Thread;
use crate::outbox::Outbox;
use crate::reclaim::Reclaimers;
use crate::settings::Settings;
use crate::tether::Tethers;
use crate::{Stats, Strategy};
use arena::{Arena, Tenure};
use freed::{Freed, Parked};
use graphs::GraphBooks;
use learner::Learner;
use pending::{Pending, PendingKey};
use pools::PoolBooks;
use timeline::Timelines;
use uses::UseTable;
use workspaces::Workspaces;

/// Blocks below this size go to the small arena.
const SMALL_BLOCK: u64 = 1 << 20;

/// The small arena grows freely up to this fraction of all that is reserved.
const SMALL_SHARE: u64 = 64;

pub(crate) struct State {
    driver: Arc<Driver>,
    pub settings: Settings,
    pub timelines: Timelines,
    arenas: Vec<Arena>,
    /// By slot. Empty without a plan.
    bands: Vec<Option<Band>>,
    learner: Learner,
    /// Pages that are held but not mapped.
    spare_pages: Vec<Page>,
    segment_count: u64,
    uses: UseTable,
    workspaces: Workspaces,
    pending: Pending,
    /// By slot, the tick up to which the stream's holes have been made idle.
    swept: Vec<Tick>,
    /// Freed segments that the LRU strategy keeps.
    cache: LruCache<Freed>,
    parked: BTreeMap<PendingKey, Parked>,
    parked_bytes: u64,
    pools: Slab<PoolBooks>,
    graphs: BTreeMap<GraphKey, GraphBooks>,
    /// To graph pools and captures.
    names_given: u64,
    /// The threads that wait for a free.
    waiters: Vec<Thread>,
    pub reclaimers: Reclaimers,
    pub outbox: Outbox,
    pub stats: Stats,
    pub tethers: Tethers,
}

impl State {
    pub fn new(driver: Arc<Driver>, settings: Settings) -> Self {
        let limits =
            if let Strategy::Lru(limits, _) = settings.strategy { limits } else { LruLimits::blocks(0) };
        Self {
            driver,
            settings,
            timelines: Timelines::default(),
            arenas: vec![
                Arena::new(Tenure::Shared),
                Arena::new(Tenure::Shared),
                Arena::new(Tenure::Draining),
                Arena::new(Tenure::Draining),
                Arena::new(Tenure::Draining),
            ],
            bands: Vec::new(),
            learner: Learner::new(settings.learns),
            cache: LruCache::new(limits),
            parked: BTreeMap::new(),
            parked_bytes: 0,
            pools: Slab::new(),
            graphs: BTreeMap::new(),
            names_given: 0,
            waiters: Vec::new(),
            reclaimers: Reclaimers::default(),
            outbox: Outbox::default(),
            spare_pages: Vec::new(),
            segment_count: 0,
            uses: UseTable::default(),
            workspaces: Workspaces::default(),
            pending: Pending::default(),
            swept: Vec::new(),
            stats: Stats::default(),
            tethers: Tethers::default(),
        }
    }

    /// The warm path: makes live a hole that this stream may use as it is. `None` also for a length of 0.
    #[inline(always)]
    pub fn take(&mut self, slot: Slot, len: u64) -> Option<PackedLease> {
        let timeline = &mut self.timelines[slot];
        if !timeline.is_quiet {
            return None;
        }
        // A length that overflows becomes 0 here, which no hole serves.
        let size = len.wrapping_add(self.settings.alignment - 1) & self.settings.alignment.wrapping_neg();
        if let Some(Some(_)) = self.bands.get(usize::from(slot.0)) {
            return self.take_as_planned(slot, len, size);
        }
        let [large, small, ..] = &mut self.arenas[..] else { return None };
        let (arena, block) = match Self::arena_for(size) {
            ArenaId::SMALL => match small.take(timeline.lane, size) {
                Some(block) => (ArenaId::SMALL, block),
                None => return self.take_for_small(slot, len, size),
            },
            _ => (ArenaId::LARGE, large.take(timeline.lane, size)?),
        };
        timeline.usage.add(len);
        self.stats.add_live(len);
        Some(Lease { block, arena, home: slot }.pack())
    }

    /// A small block's second chance on the warm path.
    #[inline(never)]
    fn take_for_small(&mut self, slot: Slot, len: u64, size: u64) -> Option<PackedLease> {
        let lease = self.take_large_for_small(slot, size)?;
        self.count_live(slot, len);
        Some(lease.pack())
    }

    /// As the warm path, for any request. The block is not live yet.
    pub fn take_plainly(&mut self, request: &Request) -> Option<Lease> {
        match request.place {
            _ if request.alignment != self.settings.alignment => None,
            Place::Shared | Place::Kept(_) => {
                let lease = self.take_in(request.arena(), request.slot, request.size);
                lease.or_else(|| {
                    (request.arena() == ArenaId::SMALL)
                        .then(|| self.take_large_for_small(request.slot, request.size))?
                })
            }
            Place::Dedicated { class, .. } => self.take_cached(request, class?),
            Place::NewRange(_) | Place::After(_) => None,
        }
    }

    #[inline(always)]
    fn take_large_for_small(&mut self, slot: Slot, size: u64) -> Option<Lease> {
        if self.small_arena_may_grow() { None } else { self.take_in(ArenaId::LARGE, slot, size) }
    }

    #[inline(always)]
    fn take_in(&mut self, arena: ArenaId, slot: Slot, size: u64) -> Option<Lease> {
        let block = self.arenas[arena.index()].take(self.timelines[slot].lane, size)?;
        Some(Lease { block, arena, home: slot })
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
    fn count_live(&mut self, slot: Slot, len: u64) {
        self.timelines[slot].usage.add(len);
        self.stats.add_live(len);
    }

    #[inline(always)]
    fn count_freed(&mut self, slot: Slot, len: u64) {
        self.timelines[slot].usage.remove(len);
        self.stats.live_bytes -= len;
    }

    /// Frees the block of a buffer of `len` bytes, and returns whether the outbox is due.
    #[inline(always)]
    pub fn give_back(&mut self, lease: Lease, len: u64) -> bool {
        self.count_freed(lease.home, len);
        let (home, arena) = (&mut self.timelines[lease.home], &mut self.arenas[lease.arena.index()]);
        if !home.is_quiet || uses::key_of(arena, lease.block.id()).is_some() {
            return self.give_back_slowly(lease.pack(), len);
        }
        arena.free(lease.block, Tag { class: home.lane, stamp: home.now().0 }, home.absorb_limit);
        false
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
        if self.driver.has_forked() {
            self.outbox.disown();
        }
        if !self.timelines.slots().all(|slot| self.timelines[slot].outlast()) {
            return self
                .driver
                .leak(format!("{} bytes that queued work may touch", self.stats.reserved_bytes));
        }
        self.release_all_spare_pages();
        for memory in std::mem::take(&mut self.arenas).into_iter().flat_map(Arena::into_memory) {
            match memory {
                arena::Memory::Segment(segment) => {
                    self.count_released(segment.region().size);
                    self.driver.release_segment(segment);
                }
                arena::Memory::Range(range, _) => {
                    let page = self.settings.granularity;
                    (0..range.mapped_bytes() / page).for_each(|_| self.count_released(page));
                    self.driver.release_range(range);
                }
            }
        }
        self.outbox.take().make();
    }
}
