//! Serving a request with idle memory although the heap has room to grow.
//!
//! Holes that are too small for a request are waste, and growing past them raises the peak. Moving them takes more driver
//! calls than growing, so it is done only when much is at stake. It also changes where the next step's blocks go, and a
//! step that repeats may move again. It soon finds a layout that needs no more, and if not the allowance runs out.

use std::time::Duration;

use super::grow_pages::{Grown, Siting};
use super::request::{Place, Request};
use super::resizer::Resizer;
use super::search::Reach;
use super::shrink::Scope;
use super::waits::Deadline;
use super::{Locked, State};
use crate::space::{ArenaId, IDLE, Pages, free_list};
use crate::types::Result;

/// Pages move only if this fraction of all that is reserved is idle, and for a request that lacks the second fraction.
const IDLE_PAGES_SHARE: u64 = 64;
const MISSING_SHARE: u64 = 256;

/// Segments are released only if this fraction of all that is reserved is idle, in ones too small for the request.
const IDLE_SEGMENTS_SHARE: u64 = 4;

/// Less idle memory than this is not worth a wait, however small the heap.
const LEAST_IDLE: u64 = 32 << 20;

/// What a stream has just freed is not idle yet, so the host waits this long for the stream. If that is too short, the
/// device has had work all the while, and little is lost.
const STREAM_WAIT: Duration = Duration::from_millis(10);

/// The most holes that are counted.
const HOLE_PROBES: usize = 1024;

impl State {
    fn is_worth_moving_for(&mut self, request: &Request) -> bool {
        let (arena, reserved) = (&self.space[ArenaId::LARGE], self.footprint.reserved);
        let is_paged = request.is_paged(&self.settings);
        let least_idle =
            LEAST_IDLE.max(reserved / if is_paged { IDLE_PAGES_SHARE } else { IDLE_SEGMENTS_SHARE });
        let may_move = request.place == Place::Shared
            && !self.settings.is_fixed()
            && self.planner.limit().is_none()
            && !self.streams.is_capturing()
            && self.streams[request.stream].is_cheap_to_wait_for();
        if !may_move
            || arena.hole_bytes() <= least_idle
            || !self.allowance.is_left(self.stats.peak_live_bytes)
        {
            return false;
        }
        let (page, size) = (self.settings.granularity, request.region_size(&self.settings));
        let smallest = page.max(least_idle / HOLE_PROBES as u64);
        let holes = [IDLE, free_list(request.stream)].into_iter();
        let holes = holes.flat_map(|class| arena.fit().holes(class, smallest).take(HOLE_PROBES));
        if !is_paged {
            let segments = holes.filter(|hole| arena.fills_its_region(hole) && hole.size < size);
            return segments.map(|hole| hole.size).sum::<u64>() > least_idle;
        }
        let site = self.search(request.arena(), request, Reach::OwnArena).best_site(
            page,
            size,
            Some(request.stream),
        );
        let (missing, in_place) =
            site.map_or((size, None), |site| (site.missing_bytes(), Some(site.window.from)));
        let elsewhere = holes.filter(|hole| Some(hole.id) != in_place && arena.is_paged(hole.range));
        let pages = elsewhere.filter_map(|hole| arena.whole_pages(hole.range, hole.offset..hole.end()));
        missing > reserved / MISSING_SHARE
            && pages.map(|pages| pages.end - pages.start).sum::<u64>() > least_idle
    }

    /// These pages without the first, if that is small beside the heap. A hole that is cut to just what the last step put in it would overflow
    /// with the slightest change in the next.
    fn without_first_page(&self, pages: Pages) -> Option<Pages> {
        let address = self.space[pages.arena].unit_at(pages.range, pages.address).end;
        if address - pages.address > self.footprint.reserved / MISSING_SHARE {
            return Some(pages);
        }
        Some(Pages { address, size: pages.address + pages.size - address, ..pages })
            .filter(|rest| rest.size > 0)
    }
}

impl Locked<'_> {
    /// Says whether the request should be served by [`Resizer::move_and_grow`], and if so makes idle what its stream has freed.
    pub(super) fn prepare_to_move(&mut self, request: &Request) -> Result<bool> {
        if !self.is_worth_moving_for(request) {
            return Ok(false);
        }
        self.allowance.spend();
        let deadline = Deadline::after(STREAM_WAIT.min(self.settings.wait_limit));
        self.wait_for_outstanding(request.stream, deadline)?;
        self.advance_pending()?;
        self.sweep(request.stream).map(|()| true)
    }
}

impl Resizer<'_, '_> {
    /// As [`Self::grow`], using idle memory first. Pages move to the top of a range, where the holes that they leave
    /// later are one.
    pub fn move_and_grow(&mut self, request: &Request, limit: u64) -> Result<Grown> {
        if !request.is_paged(&self.settings) {
            self.release_segments(request.size, |arena, hole| {
                arena.gives_up_idle_memory() && hole.size < request.size
            })?;
            return self.grow(request, limit);
        }
        if let Some(site) =
            self.find_site(request, Siting::AtTheTop)?.filter(|_| !self.streams.is_capturing())
        {
            let idle = self.idle_pages(Scope::All, Some(&site.destination(request.size)));
            let idle = idle.into_iter().filter_map(|pages| self.without_first_page(pages)).collect();
            self.unmap_up_to(idle, site.missing_bytes().saturating_sub(self.footprint.spare))?;
        }
        self.grow_by_pages(request, Siting::AtTheTop, limit)
    }
}
