//! Serving requests from a plan, and beside it.

use devheap_backend::Result;
use devheap_core::Extent;

use super::arena::{ArenaId, IDLE};
use super::runs::Window;
use super::{Grown, Lease, PackedLease, Request, Search, Slot, State};
use crate::learning::{Advice, Band};

/// What a plan has for a request.
#[derive(Debug)]
pub(crate) enum Planned {
    Served(Lease),
    /// Best fit would need memory for it too: it has no spot, or the spot is not ready.
    Nothing,
    /// The step has departed from the plan, so the bands may have room that no one will ask for.
    Strayed,
}

impl State {
    /// The warm path of a stream that has a band: the request is the expected one, and its spot is in one hole.
    #[inline(always)]
    pub(super) fn take_as_planned(&mut self, slot: Slot, len: u64, size: u64) -> Option<PackedLease> {
        let band = self.bands[usize::from(slot.0)].as_mut()?;
        let advice @ Advice { near, range, address, .. } = band.expect(size)?;
        let (fit, classes) =
            (&mut self.arenas[ArenaId::PLANNED.index()].fit, [self.timelines[slot].lane, IDLE]);
        let block = fit.allocate_near(near, range, address, size, classes)?;
        band.took_expected(advice, block.id());
        self.stats.plan_hits += 1;
        self.count_live(slot, len);
        Some(Lease { block, arena: ArenaId::PLANNED, home: slot }.pack())
    }

    /// The slow path's first step. It moves the script on, so it is taken once for each request.
    ///
    /// It cannot fail: best fit may need none of the driver calls that are made here, and reports its own.
    pub fn consult_plan(&mut self, request: &Request) -> Planned {
        if !request.can_be_planned {
            return Planned::Nothing;
        }
        if self.learner.is_watching() {
            // So that the watch sees blocks come free as soon as they do.
            _ = self.poll_pending();
        }
        let Some(band) = self.band_mut(request.slot) else { return Planned::Nothing };
        let planned = match band.follow(request.size) {
            Some(line) if !band.has_spot_for(line) => {
                // The plan foresaw this miss, so it is not held against it.
                self.stats.plan_misses += 1;
                return Planned::Nothing;
            }
            line => match line.and_then(|line| band.advice_for(line)) {
                Some(advice) => self.claim_spot(advice, request).unwrap_or(Planned::Nothing),
                None => Planned::Strayed,
            },
        };
        match planned {
            Planned::Served(_) => self.stats.plan_hits += 1,
            _ => self.count_miss(),
        }
        planned
    }

    fn claim_spot(&mut self, advice: Advice, request: &Request) -> Result<Planned> {
        let mut window = self.window_at(advice, request, Search::QUICK);
        if window.is_none() {
            let is_taken = |part: &Extent| {
                part.class.is_none() && !self.pending.blocks.contains_key(&(ArenaId::PLANNED, part.id))
            };
            if self.parts_at(advice, request.size).is_none_or(|mut parts| parts.any(|part| is_taken(&part))) {
                return Ok(Planned::Strayed);
            }
            self.poll_pending()?;
            self.furnish_spot(advice, request.size)?;
            // As in recovery, a wait on the device comes after growth.
            let may_wait = self.headroom() < request.size.next_multiple_of(self.settings.granularity);
            window = self.window_at(advice, request, Search { may_wait, ..Search::QUICK });
        }
        let Some(window) = window else { return Ok(Planned::Nothing) };
        let lease = self.claim(window, request)?;
        if let Some(band) = self.band_mut(request.slot) {
            band.took(advice, lease.block.id());
        }
        Ok(Planned::Served(lease))
    }

    fn window_at(&self, advice: Advice, request: &Request, search: Search) -> Option<Window> {
        let mut parts = self.parts_at(advice, request.size)?.peekable();
        let window = Window { arena: ArenaId::PLANNED, from: parts.peek()?.id, offset: advice.address };
        let end = parts.try_fold(0, |_, part| {
            self.is_usable(window.arena, &part, request, search).then(|| part.end())
        })?;
        (advice.address + request.size <= end).then_some(window)
    }

    /// The blocks and holes in a spot.
    pub(super) fn parts_at(&self, advice: Advice, size: u64) -> Option<impl Iterator<Item = Extent>> {
        let fit = &self.arenas[ArenaId::PLANNED.index()].fit;
        let first = fit.extent_near(advice.near, advice.range, advice.address)?;
        Some(
            self.extents_from(ArenaId::PLANNED, first)
                .take_while(move |part| part.offset < advice.address + size),
        )
    }

    /// Grows for a request that has strayed. Past the plan's ceiling it first tries the bands' holes, as best fit
    /// would have: a step of another shape must not need all its memory a second time.
    pub fn grow_beside_plan(&mut self, request: &Request) -> Result<Grown> {
        if let served @ Grown::Served(_) = self.within_ceiling(|state| state.grow(request))? {
            return Ok(served);
        }
        if self.learner.ceiling().is_some() {
            // More such requests are likely to follow, until the next mark.
            self.arenas[ArenaId::PLANNED.index()].fit.set_indexed(true);
            if let Some(window) = self.find_run(ArenaId::PLANNED, request, Search::QUICK) {
                return self.claim(window, request).map(Grown::Served);
            }
        }
        self.grow(request)
    }

    pub(super) fn within_ceiling<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let budget = self.settings.budget;
        self.settings.budget =
            self.learner.ceiling().unwrap_or(budget).clamp(self.stats.reserved_bytes, budget);
        let outcome = work(self);
        self.settings.budget = budget;
        outcome
    }

    fn band_mut(&mut self, slot: Slot) -> Option<&mut Band> {
        self.bands.get_mut(usize::from(slot.0))?.as_mut()
    }
}
