//! Counting where every byte of the budget is, from the arenas themselves.

use std::collections::BTreeMap;

use devheap_core::Extent;

use super::arena::{ArenaId, IDLE, Memory, UNMAPPED, fence_of};
use super::{Request, State};
use crate::{Cause, Error, OutOfMemory, PendingBytes, RecoveryStep, Result, Stats};

impl State {
    pub fn snapshot(&self) -> Stats {
        let pages = self.arenas.iter().flat_map(|arena| arena.memory()).map(|memory| match memory {
            Memory::Range(range, _) => size_of_val(memory) + range.bookkeeping_bytes(),
            Memory::Segment(_) => size_of_val(memory),
        });
        let fits = self.arenas.iter().map(|arena| arena.fit.bookkeeping_bytes());
        Stats {
            stream_waits: self.timelines.stream_waits,
            bookkeeping_bytes: (fits.chain(pages).sum::<usize>() + self.uses.bookkeeping_bytes()) as u64,
            ..self.stats
        }
    }

    /// The bytes of live blocks, with their padding.
    pub fn leased_bytes(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.fit.used_bytes()).sum::<u64>() - self.pending.bytes
    }

    /// Whether the request is sure to fit once all pending work has ended.
    pub fn must_fit_in_the_end(&self, request: &Request) -> bool {
        let Some(footprint) = self.settings.region_size(request) else { return false };
        self.settings
            .page_size
            .is_some_and(|page| self.bytes_of_live_pages(page) + footprint <= self.settings.budget)
    }

    fn bytes_of_live_pages(&self, page: u64) -> u64 {
        let mut spans = Vec::new();
        for (id, extent) in self.extents().filter(|(id, extent)| self.is_live(*id, extent)) {
            let base = self.arenas[id.index()].region(extent.range).address;
            spans.push((
                (id, extent.range),
                (extent.offset - base) / page,
                (extent.end() - base).div_ceil(page),
            ));
        }
        spans.sort_unstable();
        let shared = spans.windows(2).filter(|pair| pair[0].0 == pair[1].0 && pair[0].2 > pair[1].1).count();
        (spans.iter().map(|(_, first, end)| end - first).sum::<u64>() - shared as u64) * page
    }

    pub fn out_of_memory(
        &self,
        requested_bytes: u64,
        cause: Cause,
        steps_tried: Vec<RecoveryStep>,
    ) -> OutOfMemory {
        let mut pending = BTreeMap::new();
        let (mut free_bytes, mut stranded_bytes, mut largest_hole_bytes) = (self.spare_bytes(), 0, 0);
        for (id, extent) in
            self.extents().filter(|(id, it)| !self.is_live(*id, it) && it.class != Some(UNMAPPED))
        {
            if let Some(fence) = self.fences_of(id, &extent).find(|&fence| !self.timelines.has_passed(fence))
            {
                *pending.entry(self.timelines[fence.slot].id).or_default() += extent.size;
                continue;
            }
            let base = self.arenas[id.index()].region(extent.range).address;
            let movable = self.settings.page_size.map_or(extent.size, |page| {
                ((extent.end() - base) / page).saturating_sub((extent.offset - base).div_ceil(page)) * page
            });
            free_bytes += movable;
            stranded_bytes += extent.size - movable;
            largest_hole_bytes = extent.size.max(largest_hole_bytes);
        }
        let odd_end = self.headroom() % self.settings.granularity;
        OutOfMemory {
            cause,
            requested_bytes,
            budget_bytes: self.settings.budget,
            live_bytes: self.stats.live_bytes,
            padding_bytes: self.leased_bytes() - self.stats.live_bytes,
            pending_bytes: pending.values().sum(),
            stranded_bytes: stranded_bytes + odd_end,
            free_bytes: free_bytes + self.headroom() - odd_end,
            largest_hole_bytes,
            reserved_bytes: self.stats.reserved_bytes,
            pending: pending.into_iter().map(|(stream, bytes)| PendingBytes { stream, bytes }).collect(),
            steps_tried,
        }
    }

    /// Recounts the books and compares them with the running totals.
    pub fn check(&self) -> Result<()> {
        let ensure =
            |holds: bool, rule: &str| holds.then_some(()).ok_or_else(|| Error::Inconsistent(rule.into()));
        for arena in &self.arenas {
            arena.fit.check().map_err(|error| Error::Inconsistent(error.to_string()))?;
            let held = arena.memory().map(|memory| match memory {
                Memory::Range(range, _) => range.mapped_bytes(),
                Memory::Segment(segment) => segment.region().size,
            });
            let backed = arena.fit.extents().filter(|it| it.class != Some(UNMAPPED)).map(|it| it.size);
            ensure(held.sum::<u64>() == arena.reserved, "an arena's regions differ from its total")?;
            ensure(
                backed.sum::<u64>() == arena.reserved,
                "an arena's blocks and holes differ from its total",
            )?;
            ensure(arena.fit.holes(IDLE, 0).all(|hole| hole.stamp == 0), "an idle hole has a tick")?;
            let mut fences = arena.fit.extents().filter_map(|hole| fence_of(&hole));
            let is_swept =
                |slot: u16, tick| self.swept.get(usize::from(slot)).is_some_and(|&swept| tick <= swept);
            ensure(!fences.any(|it| is_swept(it.slot.0, it.tick)), "a sweep would miss a hole")?;
        }
        let reserved = self.arenas.iter().map(|arena| arena.reserved).sum::<u64>() + self.spare_bytes();
        let pending = self.pending.blocks.values().map(|pending| pending.size).sum::<u64>();
        let live_blocks = self.extents().filter(|(id, extent)| self.is_live(*id, extent)).count() as u64;
        ensure(reserved == self.stats.reserved_bytes, "the arenas differ from the reserved total")?;
        ensure(reserved <= self.settings.budget, "more is reserved than the budget")?;
        ensure(pending == self.pending.bytes, "the pending blocks differ from their total")?;
        ensure(
            live_blocks == self.stats.allocations - self.stats.frees,
            "the live blocks differ from their count",
        )
    }

    fn extents(&self) -> impl Iterator<Item = (ArenaId, Extent)> {
        self.arena_ids()
            .zip(&self.arenas)
            .flat_map(|(id, arena)| arena.fit.extents().map(move |extent| (id, extent)))
    }

    fn is_live(&self, arena: ArenaId, extent: &Extent) -> bool {
        extent.class.is_none() && !self.pending.blocks.contains_key(&(arena, extent.id))
    }
}
