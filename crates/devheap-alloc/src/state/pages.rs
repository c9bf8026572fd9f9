//! Pages: allocating them, mapping them into ranges, unmapping and releasing them.

use devheap_backend::Result;
use devheap_core::{ExtentId, RangeId};

use super::arena::{Arena, ArenaId, IDLE, Tenure, UNMAPPED, plain};
use super::growth::unless_refused;
use super::{Slot, State};

/// Whole pages inside one hole.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pages {
    pub arena: ArenaId,
    pub hole: ExtentId,
    pub range: RangeId,
    pub offset: u64,
    pub size: u64,
}

/// Addresses whose pages must stay, since a request is about to use them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spared {
    pub arena: ArenaId,
    pub range: RangeId,
    pub offset: u64,
    pub size: u64,
}

impl State {
    pub(super) fn reserve_pages(&mut self, arena: ArenaId, size: u64) -> Result<bool> {
        let short = size.saturating_sub(self.spare_bytes() + self.headroom());
        if short > 0 && (self.is_capturing() || short > self.idle_page_bytes()) {
            return Ok(false);
        }
        let idle = self.idle_pages(None, Arena::gives_up_idle_memory);
        unless_refused(self.unmap_up_to(idle, short.next_multiple_of(self.page_size())))?;
        let mut left = size;
        while left > 0 {
            let Some(gap) = self.add_range(arena, Slot(0), left.min(self.settings.largest_region))? else {
                self.release_spare_pages();
                return self.reserve_segments(arena, left);
            };
            let size = left.min(gap.size);
            if self.allocate_spare_pages(size)? > 0 {
                return Ok(false);
            }
            if self.map(Pages { arena, hole: gap.id, range: gap.range, offset: gap.offset, size })?.is_none()
            {
                return Ok(false);
            }
            left -= size;
        }
        Ok(true)
    }

    /// Allocates pages until `size` bytes are spare, and returns by how much it fell short.
    pub(super) fn allocate_spare_pages(&mut self, size: u64) -> Result<u64> {
        while self.spare_bytes() < size && self.headroom() >= self.page_size() {
            let Some(page) = unless_refused(self.driver.allocate_page())? else { break };
            self.spare_pages.push(page);
            self.count_reserved(self.page_size());
        }
        Ok(size.saturating_sub(self.spare_bytes()))
    }

    /// The whole pages in idle holes, apart from those that are spared. The
    /// largest holes come first, which takes the fewest calls and leaves the fewest gaps. A plan's come last.
    pub(super) fn idle_pages(&self, spared: Option<Spared>, chosen: fn(&Arena) -> bool) -> Vec<Pages> {
        let page = self.page_size();
        let mut found = Vec::new();
        // A pool keeps its pages from others, and may move them for itself.
        let is_own = |id, arena: &Arena| {
            arena.tenure == Tenure::Pool && spared.is_some_and(|spared| spared.arena == id)
        };
        let arenas = self.arena_ids().zip(&self.arenas);
        for (id, arena) in arenas.filter(|&(id, arena)| chosen(arena) || is_own(id, arena)) {
            for hole in arena.fit.holes(IDLE, page).filter(|hole| arena.is_paged(hole.range)) {
                let base = arena.region(hole.range).address;
                let (mut low, mut high) = (hole.offset, hole.end());
                if let Some(Spared { offset, size, .. }) =
                    spared.filter(|it| (it.arena, it.range) == (id, hole.range))
                {
                    match offset {
                        start if high <= start => {}
                        start if low < start && high <= start + size => high = start,
                        start => low = low.max(start + size),
                    }
                }
                let (low, high) = ((low - base).next_multiple_of(page), (high - base) / page * page);
                if low < high {
                    found.push(Pages {
                        arena: id,
                        hole: hole.id,
                        range: hole.range,
                        offset: base + low,
                        size: high - low,
                    });
                }
            }
        }
        found.sort_by_key(|pages| (self.is_band(pages.arena, pages.range), std::cmp::Reverse(pages.size)));
        found
    }

    /// Makes spare up to `size` bytes of these pages, from the end of each hole. Returns the unmapped holes that
    /// this made, some of which may have merged since.
    pub(super) fn unmap_up_to(
        &mut self,
        idle: Vec<Pages>,
        mut size: u64,
    ) -> Result<Vec<(ArenaId, ExtentId)>> {
        let mut gaps = Vec::new();
        for pages in idle {
            let taken = pages.size.min(size);
            if taken == 0 {
                break;
            }
            let (arena, offset) = (&mut self.arenas[pages.arena.index()], pages.offset + pages.size - taken);
            let range = arena.range_mut(pages.range);
            self.spare_pages.extend(self.driver.unmap(range, offset - range.region().address, taken)?);
            gaps.push((pages.arena, arena.retag_part(pages.hole, offset, taken, plain(UNMAPPED))));
            arena.reserved -= taken;
            size -= taken;
        }
        Ok(gaps)
    }

    /// Names the idle hole that the pages end up in, unless the driver has no memory for the mapping.
    pub(super) fn map(&mut self, gap: Pages) -> Result<Option<ExtentId>> {
        let arena = &mut self.arenas[gap.arena.index()];
        let range = arena.range_mut(gap.range);
        let mapped =
            self.driver.map(range, gap.offset - range.region().address, gap.size, &mut self.spare_pages);
        let Some(()) = unless_refused(mapped)? else { return Ok(None) };
        arena.reserved += gap.size;
        Ok(Some(arena.retag_part(gap.hole, gap.offset, gap.size, plain(IDLE))))
    }

    pub(super) fn idle_page_bytes(&self) -> u64 {
        self.idle_pages(None, Arena::gives_up_idle_memory).iter().map(|pages| pages.size).sum()
    }

    /// Releases the spare pages, `size` bytes of the chosen arenas' idle ones, and the ranges that this leaves empty.
    pub(super) fn release_idle_pages(&mut self, size: u64, chosen: fn(&Arena) -> bool) -> Result<()> {
        let unmapped = self.unmap_up_to(self.idle_pages(None, chosen), size);
        self.release_spare_pages();
        unmapped?.into_iter().for_each(|(arena, gap)| self.release_range_if_empty(arena, gap));
        Ok(())
    }

    /// A fixed reservation keeps them, and none can go during a capture.
    pub fn release_spare_pages(&mut self) {
        if !self.settings.is_fixed() && !self.is_capturing() {
            self.release_all_spare_pages();
        }
    }

    pub(super) fn release_all_spare_pages(&mut self) {
        while let Some(page) = self.spare_pages.pop() {
            self.driver.release_page(page);
            self.count_released(self.page_size());
        }
    }

    pub(super) fn spare_bytes(&self) -> u64 {
        self.spare_pages.len() as u64 * self.page_size()
    }

    pub(super) fn page_size(&self) -> u64 {
        self.settings.granularity
    }
}
