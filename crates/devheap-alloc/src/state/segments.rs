//! Growth by segments, for devices without virtual memory or without addresses for it. Holes in different segments never merge.

use devheap_backend::Result;
use devheap_core::Extent;

use super::arena::{Arena, ArenaId, IDLE, IN_BOOKS, Memory, plain};
use super::growth::unless_refused;
use super::runs::Window;
use super::{Grown, Request, State};

const FIRST_SEGMENT: u64 = 2 << 20;

/// A new segment is about this fraction of its arena.
const GROWTH_SHARE: u64 = 16;

impl State {
    pub(super) fn grow_by_segment(&mut self, request: &Request) -> Result<Grown> {
        let arena = request.arena();
        let Some(least) = self.settings.segment_size(request) else { return Ok(Grown::Refused) };
        if least > self.headroom() {
            return Ok(Grown::OverBudget);
        }
        let preferred = self.next_segment_size(arena, request.size).max(least);
        let mut hole = self.add_segment(arena, preferred, false)?;
        if hole.is_none() && preferred > least {
            hole = self.add_segment(arena, least, false)?;
        }
        let Some(hole) = hole else { return Ok(Grown::Refused) };
        let window = Window { arena, from: hole.id, offset: hole.offset.next_multiple_of(request.alignment) };
        self.claim_new(window, request, hole.size).map(Grown::Served)
    }

    /// Segments grow with the arena, so that their number is logarithmic in its size and the unused end of
    /// the last is a small share of it.
    fn next_segment_size(&self, arena: ArenaId, block_size: u64) -> u64 {
        let settings = &self.settings;
        let mut size = settings.growth_unit.unwrap_or_else(|| {
            let share = self.arenas[arena.index()].reserved / GROWTH_SHARE;
            // Sizes repeat, so a whole number of such blocks is the likeliest to fill it.
            (share - share % block_size).max(FIRST_SEGMENT)
        });
        // Once half of the allowed segments are used, the rest must be large enough to reach the budget.
        let left = self.driver.info().max_segments - self.segment_count;
        if left <= self.segment_count {
            size = size.max(self.headroom() / left.max(1));
        }
        let (most, unit) = (self.headroom().min(settings.largest_segment), settings.segment_unit());
        size.min(most - most % unit).next_multiple_of(unit)
    }

    pub(super) fn add_segment(
        &mut self,
        arena: ArenaId,
        size: u64,
        exportable: bool,
    ) -> Result<Option<Extent>> {
        if self.segment_count >= self.driver.info().max_segments {
            return Ok(None);
        }
        let Some(segment) = unless_refused(self.driver.allocate_segment(size, exportable))? else {
            return Ok(None);
        };
        self.segment_count += 1;
        self.count_reserved(size);
        let arena = &mut self.arenas[arena.index()];
        arena.reserved += size;
        let hole = arena.add(Memory::Segment(segment), plain(IDLE));
        Ok(Some(arena.fit.extent(hole).expect(IN_BOOKS)))
    }

    pub(super) fn reserve_segments(&mut self, arena: ArenaId, size: u64) -> Result<bool> {
        let mut left = size.next_multiple_of(self.settings.segment_unit());
        while left > 0 {
            let size = left.min(self.settings.largest_segment);
            if size > self.headroom() || self.add_segment(arena, size, false)?.is_none() {
                return Ok(false);
            }
            left -= size;
        }
        Ok(true)
    }

    /// Releases these idle segments in turn until they make up `size`. Returns their bytes.
    pub(super) fn release_segments(&mut self, idle: Vec<(ArenaId, Extent)>, size: u64) -> u64 {
        let mut released = 0;
        for (arena, hole) in idle {
            if released >= size {
                break;
            }
            let arena = &mut self.arenas[arena.index()];
            if let Memory::Segment(segment) = arena.remove(&hole) {
                self.driver.release_segment(segment);
            }
            arena.reserved -= hole.size;
            self.count_released(hole.size);
            self.segment_count -= 1;
            released += hole.size;
        }
        released
    }

    /// Smallest first.
    pub(super) fn idle_segments(&self, chosen: fn(&Arena) -> bool) -> Vec<(ArenaId, Extent)> {
        let mut idle = Vec::new();
        for (id, arena) in self.arena_ids().zip(&self.arenas).filter(|(_, arena)| chosen(arena)) {
            let is_segment = |hole: &Extent| !arena.is_paged(hole.range) && arena.fills_its_region(hole);
            let holes = arena.fit.holes(IDLE, self.settings.segment_granularity);
            idle.extend(holes.filter(is_segment).map(|hole| (id, hole)));
        }
        idle.sort_by_key(|(_, hole)| hole.size);
        idle
    }
}
