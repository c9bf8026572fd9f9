//! Finding room across the borders of classes.
//!
//! Holes of different classes do not merge, because the merged hole would be as restricted as its worst
//! part. A *run* is a row of neighbouring holes and pending blocks that one stream can use all the same.

use devheap_backend::Result;
use devheap_core::{Extent, ExtentId, Tag};

use super::arena::{ArenaId, IDLE, IN_BOOKS, UNMAPPED, behind, fence_of, lane, plain, slot_of};
use super::{Fence, Lease, Place, Request, State, Tick};

/// A quick search starts from this many holes of each class, and goes this far from each.
const PROBES: usize = 32;

/// What a search may use, and how hard it looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Search {
    /// Whether to use memory that takes a wait on the device.
    pub may_wait: bool,
    /// Whether to look at every hole, and not only at the likeliest few.
    pub thorough: bool,
    /// Whether a block may go to the arena of the other size.
    pub any_arena: bool,
}

impl Search {
    pub const QUICK: Self = Self { may_wait: false, thorough: false, any_arena: false };
}

/// Where a request would go.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    pub arena: ArenaId,
    /// The extent at which its run starts.
    pub from: ExtentId,
    pub offset: u64,
}

impl State {
    /// Serves the request from a run. A quick search takes the smallest single hole, or else the first run that
    /// it finds, and a thorough one the smallest run.
    pub fn take_run(&mut self, request: &Request, search: Search) -> Result<Option<Lease>> {
        if !matches!(request.place, Place::Shared | Place::Kept(_)) {
            return Ok(None);
        }
        let first = request.arena();
        let second = match first {
            _ if request.place != Place::Shared => None,
            ArenaId::SMALL if !search.any_arena && self.small_arena_may_grow() => None,
            ArenaId::SMALL => Some(ArenaId::LARGE),
            _ => search.any_arena.then_some(ArenaId::SMALL),
        };
        // A block in a band upsets the plan, and one in a dropped plan's memory keeps that from going back.
        let last = (search.thorough && request.place == Place::Shared).then_some(ArenaId::PLANNED);
        let mut arenas = [first].into_iter().chain(second).chain(last);
        let window = arenas.find_map(|arena| self.find_run(arena, request, search));
        window.map(|window| self.claim(window, request)).transpose()
    }

    pub(super) fn find_run(&self, arena: ArenaId, request: &Request, search: Search) -> Option<Window> {
        let fit = &self.arenas[arena.index()].fit;
        if self.arenas[arena.index()].reserved - fit.used_bytes() + self.pending.bytes < request.size {
            return None;
        }
        let classes = || fit.classes().filter(|&class| class != UNMAPPED);
        let pending = self.pending.in_arena(arena).filter_map(|id| fit.extent(id));
        let usable = |extent: &Extent| self.is_usable(arena, extent, request, search);
        let best = if !search.thorough {
            let alone = |hole: Extent| self.measure_run(arena, hole, request, search, 1);
            let wholes = classes().filter_map(|class| {
                let surely_aligned = fit.holes(class, request.size.saturating_add(request.alignment)).take(1);
                fit.holes(class, request.size).take(PROBES).chain(surely_aligned).find_map(alone)
            });
            wholes.min_by_key(|&(size, _)| size).or_else(|| {
                let is_mixed = classes().nth(1).is_some() || !self.pending.blocks.is_empty();
                // A run that is worth finding has a part of some size.
                let parts = classes()
                    .filter(|_| is_mixed)
                    .flat_map(|class| fit.holes(class, request.size / 8).take(PROBES));
                (parts.chain(pending.take(PROBES)).filter(usable))
                    .map(|seed| self.start_of_run(arena, seed, request, search))
                    .find_map(|start| self.measure_run(arena, start, request, search, 2 * PROBES))
            })
        } else {
            (classes().flat_map(|class| fit.holes(class, 0)).chain(pending).filter(usable))
                .filter(|extent| !fit.before(extent.id).is_some_and(|before| usable(&before)))
                .filter_map(|start| self.measure_run(arena, start, request, search, usize::MAX))
                .min_by_key(|&(size, _)| size)
        };
        best.map(|(_, window)| window)
    }

    /// Goes back from an extent over those before it that the request can use.
    pub(super) fn start_of_run(
        &self,
        arena: ArenaId,
        from: Extent,
        request: &Request,
        search: Search,
    ) -> Extent {
        let fit = &self.arenas[arena.index()].fit;
        let earlier =
            |extent: &Extent| fit.before(extent.id).filter(|it| self.is_usable(arena, it, request, search));
        std::iter::successors(Some(from), earlier).take(PROBES).last().unwrap_or(from)
    }

    /// The size of the run from `start`, if it holds the request.
    fn measure_run(
        &self,
        arena: ArenaId,
        start: Extent,
        request: &Request,
        search: Search,
        limit: usize,
    ) -> Option<(u64, Window)> {
        let run = self.extents_from(arena, start).take_while(|it| self.is_usable(arena, it, request, search));
        let end = run.take(limit).last()?.end();
        let offset = start.offset.checked_next_multiple_of(request.alignment)?;
        (offset.checked_add(request.size)? <= end)
            .then_some((end - start.offset, Window { arena, from: start.id, offset }))
    }

    pub(super) fn extents_from(&self, arena: ArenaId, start: Extent) -> impl Iterator<Item = Extent> {
        let fit = &self.arenas[arena.index()].fit;
        std::iter::successors(Some(start), |extent| fit.after(extent.id))
    }

    pub(super) fn is_usable(
        &self,
        arena: ArenaId,
        extent: &Extent,
        request: &Request,
        search: Search,
    ) -> bool {
        if self.timelines[request.slot].capture.is_some() {
            return extent.class == Some(IDLE) || extent.class == Some(lane(request.slot));
        }
        let owner = match extent.class {
            Some(UNMAPPED) => return false,
            Some(class) => slot_of(class),
            None => match self.pending.blocks.get(&(arena, extent.id)) {
                Some(pending) => Some(pending.home.slot),
                None => return false,
            },
        };
        owner.is_none_or(|owner| owner == request.slot || !self.timelines[owner].options.keeps_its_memory)
            && self.fences_of(arena, extent).all(|fence| {
                self.timelines.is_ordered_after(request.slot, fence)
                    || search.may_wait && self.timelines[fence.slot].is_safe_to_wait_for(fence.tick)
            })
    }

    /// What a hole or a pending block waits for.
    pub(super) fn fences_of(&self, arena: ArenaId, extent: &Extent) -> impl Iterator<Item = Fence> + use<'_> {
        let pending = extent.class.is_none().then(|| self.pending.blocks.get(&(arena, extent.id))).flatten();
        pending.into_iter().flat_map(|pending| pending.fences()).chain(fence_of(extent))
    }

    /// Lends out a window of a run, after making the stream wait for whatever in it is not ordered yet.
    pub(super) fn claim(&mut self, window: Window, request: &Request) -> Result<Lease> {
        let Window { arena, mut from, offset } = window;
        let start = self.arenas[arena.index()].fit.extent(from).expect(IN_BOOKS);
        let parts: smallvec::SmallVec<[Extent; 8]> = (self.extents_from(arena, start))
            .take_while(|part| part.offset < offset + request.size)
            .filter(|part| part.end() > offset)
            .collect();
        let mut fences: smallvec::SmallVec<[Fence; 8]> =
            parts.iter().flat_map(|part| self.fences_of(arena, part)).collect();
        // Latest first, so that one wait for each stream covers its earlier fences.
        fences.sort_unstable_by(|a, b| b.cmp(a));
        for &fence in &fences {
            self.timelines.order_after(request.slot, fence)?;
        }

        // The stream's own fences say it exactly. Its waits for others are covered only by its current tick.
        let latest = match fences
            .iter()
            .all(|&fence| fence.slot == request.slot || self.timelines.has_passed(fence))
        {
            true => {
                fences.iter().find(|fence| fence.slot == request.slot).map_or(Tick(0), |fence| fence.tick)
            }
            false => self.timelines[request.slot].now(),
        };
        let own = Fence { slot: request.slot, tick: latest };
        let rest = self.tag_behind(own);
        let fit = &mut self.arenas[arena.index()].fit;
        from = parts[0].id;
        for part in parts.iter().filter(|part| part.class.is_none()) {
            self.learner.note_vacated(arena, part.id);
            fit.free_as(self.pending.remove((arena, part.id)).block, rest).expect(IN_BOOKS);
            if fit.extent(part.id).expect(IN_BOOKS).offset <= offset {
                from = part.id;
            }
        }
        let block = fit.allocate_at(from, offset, request.size, latest.0).expect(IN_BOOKS);
        Ok(Lease { block, arena, home: request.slot })
    }

    /// The tag of memory that only this work may still touch.
    pub(super) fn tag_behind(&mut self, fence: Fence) -> Tag {
        if !self.timelines.has_passed(fence) {
            behind(fence)
        } else if self.timelines[fence.slot].options.keeps_its_memory {
            behind(self.timelines.now(fence.slot))
        } else {
            plain(IDLE)
        }
    }

    /// Claims a window of memory that has just come from the driver. What is left of those `added` bytes goes
    /// to the stream's own lane, to merge with what it frees there.
    pub(super) fn claim_new(&mut self, window: Window, request: &Request, added: u64) -> Result<Lease> {
        let lease = self.claim(window, request)?;
        let fit = &mut self.arenas[lease.arena.index()].fit;
        if let Some(rest) =
            fit.after(lease.block.id()).filter(|rest| rest.class == Some(IDLE) && rest.size < added)
        {
            fit.retag(rest.id, behind(self.timelines.now(request.slot))).expect(IN_BOOKS);
        }
        Ok(lease)
    }
}
