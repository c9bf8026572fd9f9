//! Growth by pages: finding the place that lacks the fewest, and mapping them. Under pressure, idle pages move there.

use devheap_backend::Result;
use devheap_core::{Extent, RangeId};

use super::arena::{Arena, ArenaId, IN_BOOKS, UNMAPPED};
use super::growth::unless_refused;
use super::pages::{Pages, Spared};
use super::runs::Window;
use super::{Grown, Place, Request, Search, State};

/// How many of the unmapped holes that are too small alone are tried with their neighbours.
const GAP_PROBES: usize = 256;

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
            let Some(mut site) = self.find_site(request, may_move)? else { return Ok(Grown::NoAddresses) };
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
}
