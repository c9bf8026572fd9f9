//! Giving a plan's bands their memory. It comes from what best fit has left idle, so the heap does not grow.

use std::ops::Range;

use devheap_backend::Result;
use devheap_core::{Extent, RangeId};

use super::Slot;
use super::State;
use super::arena::{Arena, ArenaId, Memory, UNMAPPED, plain};
use super::growth::unless_refused;
use super::pages::{Pages, Spared};
use crate::learning::{Advice, Band, Base};

/// The most that is mapped in one hold of the lock.
const PIECE: u64 = 64 << 20;

impl State {
    pub(super) fn size_of(&self, band: &Band) -> u64 {
        band.height.next_multiple_of(self.settings.granularity)
    }

    pub(super) fn is_band(&self, arena: ArenaId, range: RangeId) -> bool {
        arena == ArenaId::PLANNED
            && self.bands.iter().flatten().any(|it| it.base.is_some_and(|base| base.range == range))
    }

    /// Pressure and `trim` take a band's idle memory like any other, and its region once that is empty.
    fn memory_of_band(&self, band: &Band) -> Option<&Memory> {
        let (arena, base) = (&self.arenas[ArenaId::PLANNED.index()], band.base?);
        arena.try_memory_of(base.range).filter(|_| {
            let region = arena.region(base.range);
            (region.address, region.size) == (base.address, self.size_of(band))
        })
    }

    pub(super) fn is_furnished(&self) -> bool {
        self.bands.iter().flatten().all(|band| match self.memory_of_band(band) {
            Some(Memory::Range(range, _)) => range.mapped_bytes() == self.size_of(band),
            memory => memory.is_some(),
        })
    }

    /// Returns whether it got any further.
    pub fn furnish_some(&mut self) -> Result<bool> {
        if self.is_capturing() {
            return Ok(false);
        }
        for at in 0..self.bands.len() {
            let is_lost = self.bands[at].as_ref().is_some_and(|band| self.memory_of_band(band).is_none());
            self.bands[at].iter_mut().filter(|_| is_lost).for_each(|band| band.base = None);
        }
        let is_homeless = |band: &Option<Band>| band.as_ref().is_some_and(|band| band.base.is_none());
        self.within_ceiling(|state| match state.bands.iter().position(is_homeless) {
            Some(at) => state.find_base_for(at),
            None => state.next_gap().map_or(Ok(false), |gap| state.fill(gap)),
        })
    }

    fn find_base_for(&mut self, at: usize) -> Result<bool> {
        let Some(size) = self.bands[at].as_ref().map(|band| self.size_of(band)) else { return Ok(false) };
        let hole = if self.settings.page_size.is_some() {
            self.release_former_bases();
            unless_refused(self.driver.reserve_range(size))?.and_then(|range| {
                let arena = &mut self.arenas[ArenaId::PLANNED.index()];
                let hole = arena.add(Memory::Range(range, Slot(at as u16)), plain(UNMAPPED));
                arena.fit.extent(hole)
            })
        } else {
            let mut idle = self.idle_segments(Arena::gives_up_idle_memory);
            idle.retain(|(arena, hole)| !self.settings.is_fixed() && !self.is_band(*arena, hole.range));
            self.release_segments(idle, size.saturating_sub(self.headroom()));
            if size <= self.headroom() { self.add_segment(ArenaId::PLANNED, size, false)? } else { None }
        };
        let base = hole.map(|hole| Base { range: hole.range, address: hole.offset });
        self.bands[at].iter_mut().for_each(|band| band.base = base);
        Ok(base.is_some())
    }

    /// The ranges of earlier plans, whose pages have all moved elsewhere.
    fn release_former_bases(&mut self) {
        let gaps = self.arenas[ArenaId::PLANNED.index()].fit.holes(UNMAPPED, 0);
        let gaps: Vec<_> = gaps.filter(|gap| !self.is_band(ArenaId::PLANNED, gap.range)).collect();
        gaps.into_iter().for_each(|gap| self.release_range_if_empty(ArenaId::PLANNED, gap.id));
    }

    /// The next pages to map. There may not be enough while the blocks that the last step carried over are
    /// elsewhere, so their spots come first: then the next step leaves none outside.
    fn next_gap(&self) -> Option<Pages> {
        let gaps: Vec<_> = self.arenas[ArenaId::PLANNED.index()].fit.holes(UNMAPPED, 0).collect();
        let under = |gap: &Extent, offsets_of: fn(&Band, u64) -> Option<Range<u64>>| {
            let mut bases = self.bands.iter().flatten().filter_map(|band| Some((band, band.base?)));
            let (band, Base { address, .. }) = bases.find(|(_, base)| base.range == gap.range)?;
            let offsets = offsets_of(band, gap.offset.checked_sub(address)?)?;
            self.pages_under(gap, address + offsets.start..address + offsets.end)
        };
        let gap = (gaps.iter().find_map(|gap| under(gap, Band::carried_from)))
            .or_else(|| gaps.iter().find_map(|gap| under(gap, |band, _| Some(0..band.height))))?;
        Some(Pages { size: gap.size.min(PIECE.next_multiple_of(self.settings.granularity)), ..gap })
    }

    /// The pages of an unmapped hole that these addresses touch.
    fn pages_under(&self, gap: &Extent, addresses: Range<u64>) -> Option<Pages> {
        let (page, from_gap) = (self.settings.granularity, |address: u64| address.saturating_sub(gap.offset));
        let (low, high) = (
            from_gap(addresses.start) / page * page,
            from_gap(addresses.end).next_multiple_of(page).min(gap.size),
        );
        (gap.class == Some(UNMAPPED) && low < high).then(|| Pages {
            arena: ArenaId::PLANNED,
            hole: gap.id,
            range: gap.range,
            offset: gap.offset + low,
            size: high - low,
        })
    }

    /// Maps as much of a gap as there are pages for, and returns whether there were any.
    fn fill(&mut self, mut gap: Pages) -> Result<bool> {
        let mut idle = self.idle_pages(None, Arena::gives_up_idle_memory);
        idle.retain(|pages| !self.is_band(pages.arena, pages.range));
        unless_refused(self.unmap_up_to(idle, gap.size.saturating_sub(self.spare_bytes())))?;
        gap.size -= self.allocate_spare_pages(gap.size)?;
        Ok(gap.size > 0 && self.map(gap)?.is_some())
    }

    /// Maps what one spot lacks, if that takes no wait. Elsewhere its block would need pages too, and would keep them
    /// from the bands for as long as it lives.
    pub(super) fn furnish_spot(&mut self, advice: Advice, size: u64) -> Result<()> {
        let gaps = |state: &Self| -> Vec<_> {
            let parts = state.parts_at(advice, size).into_iter().flatten();
            parts.filter_map(|part| state.pages_under(&part, advice.address..advice.address + size)).collect()
        };
        let missing: u64 = gaps(self).iter().map(|gap| gap.size).sum();
        let short = |state: &Self| missing.saturating_sub(state.spare_bytes() + state.headroom());
        if short(self) > 0 && !self.is_capturing() {
            self.poll_all()?;
            let spared =
                Spared { arena: ArenaId::PLANNED, range: advice.range, offset: advice.address, size };
            let (idle, short) = (self.idle_pages(Some(spared), Arena::gives_up_idle_memory), short(self));
            let short = short.next_multiple_of(self.settings.granularity);
            if short <= idle.iter().map(|pages| pages.size).sum() {
                unless_refused(self.unmap_up_to(idle, short))?;
            }
        }
        if short(self) == 0 && self.allocate_spare_pages(missing)? == 0 {
            // Unmapping merges holes, so the gaps are looked for again.
            gaps(self).into_iter().try_for_each(|gap| self.map(gap).map(drop))?;
        }
        Ok(())
    }
}
