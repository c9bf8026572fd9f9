//! Growth by mapping pages into address ranges. Under pressure, idle pages move to where they are needed.

use devheap_backend::Result;
use devheap_core::{Extent, ExtentId, RangeId};

use super::arena::{Arena, ArenaId, IDLE, IN_BOOKS, Memory, Tenure, UNMAPPED, plain};
use super::growth::unless_refused;
use super::runs::Window;
use super::{Grown, Place, Request, Search, Slot, State};

/// How many of the unmapped holes that are too small alone are tried with their neighbours.
const GAP_PROBES: usize = 256;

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

/// A place for a request, and the pages that it lacks.
#[derive(Debug)]
struct Site {
    window: Window,
    range: RangeId,
    gaps: Vec<Pages>,
    missing: u64,
}

impl State {
    pub(super) fn grow_by_pages(&mut self, request: &Request, may_move: bool) -> Result<Grown> {
        loop {
            let Some(mut site) = self.find_site(request, may_move)? else { return Ok(Grown::Refused) };
            let mut movable = Vec::new();
            if may_move {
                let Window { arena, offset, .. } = site.window;
                let spared = Spared { arena, range: site.range, offset, size: request.size };
                movable = self.idle_pages(Some(spared), Arena::gives_up_idle_memory);
            } else if request.place == Place::Shared {
                self.widen_to_growth_unit(&mut site);
            }
            let movable_bytes: u64 = movable.iter().map(|pages| pages.size).sum();
            if site.missing > self.spare_bytes() + self.headroom() + movable_bytes {
                return Ok(Grown::OverBudget);
            }
            let short = self.allocate_spare_pages(site.missing)?;
            if short == 0 {
                return self.build_on(site, request);
            }
            if short > movable_bytes {
                return Ok(Grown::Refused);
            }
            // Unmapping merges holes, the site's among them, so it is looked for again.
            if unless_refused(self.unmap_up_to(movable, short))?.is_none() {
                return Ok(Grown::Refused);
            }
        }
    }

    fn widen_to_growth_unit(&self, site: &mut Site) {
        let (Some(unit), Some(last)) = (self.settings.growth_unit, site.gaps.last_mut()) else { return };
        let hole = self.arenas[last.arena.index()].fit.extent(last.hole).expect(IN_BOOKS);
        let wanted = unit.min(self.spare_bytes() + self.headroom()).saturating_sub(site.missing);
        let extra = (wanted - wanted % self.page_size()).min(hole.end() - last.offset - last.size);
        last.size += extra;
        site.missing += extra;
    }

    /// The site of a block that has a range to itself: the start of an empty range, or right after the block.
    fn find_own_site(&mut self, request: &Request) -> Result<Option<Site>> {
        let (id, arena) = (request.arena(), &self.arenas[request.arena().index()]);
        let gap = match request.place {
            Place::After(block) => arena.fit.after(block),
            Place::NewRange(size) => {
                let empty = arena.fit.holes(UNMAPPED, size).find(|hole| arena.fills_its_region(hole));
                if empty.is_some() { empty } else { self.add_range(id, request.slot, size)? }
            }
            _ => None,
        };
        Ok(gap.and_then(|gap| self.site_at(id, gap, request)))
    }

    /// The place that lacks the fewest pages, in a new range if there is none.
    ///
    /// Streams that grow in one range cut up each other's holes, which can triple the footprint. So without
    /// pressure, a stream goes to another's range only to save half of its pages.
    fn find_site(&mut self, request: &Request, under_pressure: bool) -> Result<Option<Site>> {
        let arena = request.arena();
        if arena == ArenaId::GROWABLE {
            return self.find_own_site(request);
        }
        let fit = &self.arenas[arena.index()].fit;
        let surely_enough = self.settings.region_size(request).unwrap_or(u64::MAX);
        let gaps = fit.holes(UNMAPPED, 0).take_while(|gap| gap.size < surely_enough).take(GAP_PROBES);
        let gaps = gaps.chain(fit.holes(UNMAPPED, surely_enough).take(GAP_PROBES));
        let cost = |site: &Site| match under_pressure
            || self.arenas[arena.index()].is_range_of(site.range, request.slot)
        {
            true => Some(site.missing),
            false => Some(2 * site.missing).filter(|&cost| cost <= request.size),
        };
        let sites = gaps.filter_map(|gap| self.site_at(arena, gap, request));
        let best = sites
            .filter_map(|site| Some((cost(&site)?, site)))
            .min_by_key(|&(cost, _)| cost)
            .map(|(_, site)| site);
        if best.is_some() {
            return Ok(best);
        }
        let range = self.add_range(arena, request.slot, surely_enough)?;
        Ok(range.and_then(|gap| self.site_at(arena, gap, request)))
    }

    /// The site that starts with the usable memory just before an unmapped hole.
    fn site_at(&self, arena: ArenaId, gap: Extent, request: &Request) -> Option<Site> {
        let start = self.start_of_run(arena, gap, request, Search::QUICK);
        let offset = start.offset.checked_next_multiple_of(request.alignment)?;
        let end = offset.checked_add(request.size)?;
        let (base, page) = (self.arenas[arena.index()].region(gap.range).address, self.page_size());
        let mut gaps = Vec::new();
        for extent in self.extents_from(arena, start) {
            if extent.class == Some(UNMAPPED) {
                let low = extent.offset.max(offset - (offset - base) % page);
                let high = extent.end().min(base.checked_add((end - base).checked_next_multiple_of(page)?)?);
                if low < high {
                    gaps.push(Pages {
                        arena,
                        hole: extent.id,
                        range: gap.range,
                        offset: low,
                        size: high - low,
                    });
                }
            } else if !self.is_usable(arena, &extent, request, Search::QUICK) {
                return None;
            }
            if extent.end() >= end {
                let missing = gaps.iter().map(|gap| gap.size).sum();
                return Some(Site {
                    window: Window { arena, from: start.id, offset },
                    range: gap.range,
                    gaps,
                    missing,
                });
            }
        }
        None
    }

    /// Maps spare pages over the site's gaps, and lends it out.
    fn build_on(&mut self, site: Site, request: &Request) -> Result<Grown> {
        let mut window = site.window;
        for gap in site.gaps {
            let Some(hole) = self.map(gap)? else { return Ok(Grown::Refused) };
            if self.arenas[gap.arena.index()].fit.extent(hole).expect(IN_BOOKS).offset <= window.offset {
                window.from = hole;
            }
        }
        self.claim_new(window, request, self.page_size().max(self.settings.growth_unit.unwrap_or(0)))
            .map(Grown::Served)
    }

    pub(super) fn reserve_pages(&mut self, arena: ArenaId, size: u64) -> Result<bool> {
        let short = size.saturating_sub(self.spare_bytes() + self.headroom());
        if short > 0 && (self.is_capturing() || short > self.idle_page_bytes()) {
            return Ok(false);
        }
        let idle = self.idle_pages(None, Arena::gives_up_idle_memory);
        unless_refused(self.unmap_up_to(idle, short.next_multiple_of(self.page_size())))?;
        let mut left = size;
        while left > 0 {
            let Some(gap) = self.add_range(arena, Slot(0), self.page_size())? else { return Ok(false) };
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

    /// Reserves addresses: plenty if the driver has them, since they cost no memory, and at least `least`.
    fn add_range(&mut self, arena: ArenaId, slot: Slot, least: u64) -> Result<Option<Extent>> {
        let budget = self.settings.budget;
        let plenty = match arena {
            ArenaId::SMALL => budget / 8,
            ArenaId::GROWABLE => least,
            _ => budget.saturating_mul(2),
        };
        let mut size = plenty.min(self.settings.largest_region);
        loop {
            size = (size - size % self.page_size()).max(least);
            if let Some(range) = unless_refused(self.driver.reserve_range(size))? {
                let arena = &mut self.arenas[arena.index()];
                let hole = arena.add(Memory::Range(range, slot), plain(UNMAPPED));
                return Ok(arena.fit.extent(hole));
            }
            if size == least {
                return Ok(None);
            }
            size /= 2;
        }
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
        for (id, arena) in
            arenas.filter(|&(id, arena)| arena.is_paged && (chosen(arena) || is_own(id, arena)))
        {
            for hole in arena.fit.holes(IDLE, page) {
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

    /// Also finds the ranges that moves or failed requests have left empty.
    pub(super) fn release_empty_ranges(&mut self) {
        for id in self.arena_ids() {
            let gaps: Vec<_> = self.arenas[id.index()].fit.holes(UNMAPPED, 0).map(|gap| gap.id).collect();
            gaps.into_iter().for_each(|gap| self.release_range_if_empty(id, gap));
        }
    }

    pub(super) fn release_range_if_empty(&mut self, arena: ArenaId, gap: ExtentId) {
        let arena = &mut self.arenas[arena.index()];
        let whole =
            arena.fit.extent(gap).filter(|gap| gap.class == Some(UNMAPPED) && arena.fills_its_region(gap));
        if let Some(Memory::Range(range, _)) = whole.map(|whole| arena.remove(&whole)) {
            self.driver.release_range(range);
        }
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

    fn page_size(&self) -> u64 {
        self.settings.granularity
    }
}
