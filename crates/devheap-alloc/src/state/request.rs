//! From what a caller wants to a request that recovery can work on, and from its block to live buffers.

use std::sync::Arc;

use devheap_backend::BackendError;
use devheap_core::{ExtentId, SizeClass};

use super::arena::{ArenaId, IN_BOOKS};
use super::pools::PoolKey;
use super::{Access, CaptureId, Lease, Slot, State};
use crate::{Event, Result, Strategy};

/// What is special about an allocation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wanted {
    pub alignment: u64,
    pub padding: u64,
    pub pool: Option<PoolKey>,
    pub label: Option<Arc<str>>,
    pub exportable: bool,
    /// Set for a buffer that can grow.
    pub max_len: Option<u64>,
    pub is_group: bool,
}

/// An allocation that the warm path could not serve.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub slot: Slot,
    /// What it adds to the live bytes.
    pub len: u64,
    /// Rounded up to what its place hands out.
    pub size: u64,
    pub alignment: u64,
    pub place: Place,
    /// The capture that its stream was in when the place was chosen.
    pub capture: Option<CaptureId>,
    pub pool: Option<PoolKey>,
    pub can_be_planned: bool,
}

/// Where a request's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The large or the small arena.
    Shared,
    /// The arena of a pool or of graphs.
    Kept(ArenaId),
    /// A segment of its own. One with a class may come from the cache, and go there.
    Dedicated { exportable: bool, class: Option<SizeClass> },
    /// The start of a range of its own, of this size.
    NewRange(u64),
    /// The pages right after this block, which has a range of its own.
    After(ExtentId),
}

impl Place {
    /// Whether its block can grow, which one in a segment cannot.
    pub fn needs_a_range(self) -> bool {
        matches!(self, Self::NewRange(_) | Self::After(_))
    }
}

impl Request {
    /// The arena that grows for it.
    pub fn arena(&self) -> ArenaId {
        match self.place {
            Place::Shared => State::arena_for(self.size),
            Place::Kept(arena) => arena,
            Place::Dedicated { .. } => ArenaId::DEDICATED,
            Place::NewRange(_) | Place::After(_) => ArenaId::GROWABLE,
        }
    }
}

/// A size that overflows can never fit, like any other that is too large.
fn round_up(size: u64, unit: u64) -> u64 {
    size.checked_next_multiple_of(unit).unwrap_or(u64::MAX)
}

impl State {
    /// `size` is the bytes to find, of which `len` count as live.
    pub fn request(&self, slot: Slot, len: u64, size: u64, wanted: &Wanted) -> Result<Request> {
        let settings = &self.settings;
        let alignment = wanted.alignment.max(settings.alignment);
        let kept = self.capture_arena(slot).or_else(|| self.pools[wanted.pool?.0].arena);
        let (place, size) = if let Some(max_len) = wanted.max_len {
            (Place::NewRange(round_up(max_len, settings.granularity)), round_up(size, settings.granularity))
        } else if wanted.exportable && settings.is_fixed() {
            return Err(BackendError::Unsupported("exportable memory in a fixed reservation").into());
        } else if wanted.exportable || settings.is_dedicated() && kept.is_none() {
            let size = round_up(size, settings.segment_granularity);
            let is_plain = !wanted.exportable && !wanted.is_group && alignment == settings.alignment;
            let class = match settings.strategy {
                Strategy::Lru(_, rounding) if is_plain => rounding.classify(size, alignment).ok().flatten(),
                _ => None,
            };
            (Place::Dedicated { exportable: wanted.exportable, class }, class.map_or(size, SizeClass::size))
        } else {
            (kept.map_or(Place::Shared, Place::Kept), round_up(size, settings.alignment))
        };
        Ok(Request {
            slot,
            len,
            size,
            alignment,
            place,
            capture: self.timelines[slot].capture,
            pool: wanted.pool,
            can_be_planned: place == Place::Shared
                && alignment == settings.alignment
                && wanted.pool.is_none()
                && !wanted.is_group,
        })
    }

    /// The request that makes a growable block hold `len` bytes, unless it does.
    pub fn request_to_extend(&self, lease: &Lease, old_len: u64, len: u64) -> Option<Request> {
        let missing = len.checked_sub(self.arenas[lease.arena.index()].extent_of(&lease.block).size)?;
        (missing > 0).then(|| Request {
            slot: lease.home,
            len: len - old_len,
            // A length past the budget can never fit, however little is missing.
            size: if len > self.settings.budget {
                u64::MAX
            } else {
                round_up(missing, self.settings.granularity)
            },
            alignment: self.settings.alignment,
            place: Place::After(lease.block.id()),
            capture: self.timelines[lease.home].capture,
            pool: None,
            can_be_planned: false,
        })
    }

    /// Joins the pages of such a request, if there was one, to their block.
    pub fn extend(&mut self, lease: &Lease, pages: Option<Lease>, old_len: u64, len: u64) {
        if let Some(pages) = pages {
            self.arenas[lease.arena.index()].fit.join(&lease.block, pages.block).expect(IN_BOOKS);
        }
        self.count_freed(lease.home, old_len);
        self.count_live(lease.home, len);
        self.outbox.record(Event::Free { id: lease.id() });
        self.record_alloc(lease, len);
    }

    /// Cuts the first `len` bytes, and their padding, off a block that is not live yet.
    pub fn split(&mut self, rest: &mut Lease, len: u64) -> Lease {
        let fit = &mut self.arenas[rest.arena.index()].fit;
        let block = fit.split(&mut rest.block, round_up(len, self.settings.alignment)).expect(IN_BOOKS);
        Lease { block, ..*rest }
    }

    /// Makes a block, or one piece of a group, live.
    pub fn admit(&mut self, lease: &Lease, len: u64, request: &Request, wanted: &Wanted) {
        self.count_live(lease.home, len);
        self.record_alloc(lease, len);
        self.reclaimers.note_change(-i128::from(len));
        if request.can_be_planned {
            self.watch_alloc(lease, request.size);
        }
        let label = wanted.label.clone().or_else(|| Some(self.pools[wanted.pool?.0].name.clone()));
        if let Some(pool) = wanted.pool {
            self.pools[pool.0].usage.add(len);
        }
        if label.is_some() || request.place != Place::Shared {
            let capture = self.timelines[lease.home].capture;
            let notes = self.notes_mut(lease);
            (notes.label, notes.pool, notes.born_in) = (label, wanted.pool, capture);
            if let Place::Dedicated { exportable, class } = request.place {
                (notes.is_exportable, notes.class) = (exportable, class);
            }
        }
        if self.timelines[lease.home].capture.is_some() {
            // For its bytes' former owners in the same capture.
            self.note_use(lease, lease.home, Access::Write);
        }
    }

    /// Undoes [`Self::admit`] for a block that is in no pool, and forgets its uses.
    pub(super) fn dismiss(&mut self, lease: &Lease, len: u64) {
        self.count_freed(lease.home, len);
        self.outbox.record(Event::Free { id: lease.id() });
        self.reclaimers.note_change(i128::from(len));
        self.uses.remove(&self.arenas[lease.arena.index()], &lease.block);
    }

    fn record_alloc(&mut self, lease: &Lease, size: u64) {
        self.outbox.record(Event::Alloc { id: lease.id(), size, stream: self.timelines[lease.home].id.0 });
    }
}
