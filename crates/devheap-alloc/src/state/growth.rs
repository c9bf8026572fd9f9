//! Taking memory from the driver and giving it back, within the budget, by pages or by segments.

use devheap_backend::{BackendError, Result};

use super::arena::{Arena, ArenaId, Tenure, slot_of};
use super::{Lease, Place, Request, State};
use crate::DriverEvent;

/// How an attempt to grow ended.
#[derive(Debug)]
pub(crate) enum Grown {
    Served(Lease),
    OverBudget,
    /// The budget had room, but the driver did not.
    Refused,
    /// The driver had no addresses for a range, and no segment either.
    NoAddresses,
}

/// Tells the driver's "out of memory", which recovery can deal with, from its other errors.
pub(super) fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(BackendError::OutOfMemory) => Ok(None),
        other => other.map(Some),
    }
}

impl State {
    /// Serves the request with more memory from the driver.
    pub fn grow(&mut self, request: &Request) -> Result<Grown> {
        match request.place {
            Place::Dedicated { exportable, .. } => self.grow_dedicated(request, exportable),
            _ if self.settings.page_size.is_none() => self.grow_by_segment(request),
            _ => match self.grow_by_pages(request, false)? {
                Grown::NoAddresses => self.grow_without_a_range(request),
                grown => Ok(grown),
            },
        }
    }

    /// A segment takes no more addresses than it has memory, and on some devices takes them from elsewhere.
    fn grow_without_a_range(&mut self, request: &Request) -> Result<Grown> {
        let size = self.settings.segment_size(request).filter(|_| !self.settings.is_fixed());
        let Some(size) = size else { return Ok(Grown::NoAddresses) };
        self.release_spare_pages();
        Ok(match self.grow_by_segment(request)? {
            Grown::Refused if self.driver.available_bytes()?.is_none_or(|free| size <= free) => {
                Grown::NoAddresses
            }
            grown => grown,
        })
    }

    /// As [`Self::grow`], making room with idle memory that is in the wrong place.
    pub fn rearrange(&mut self, request: &Request) -> Result<Grown> {
        if self.is_capturing() {
            return self.grow(request);
        }
        if self.cache.idle_blocks() > 0 {
            // Its blocks come out behind a tick that no one has asked about.
            self.shrink_cache(0);
            self.poll_all()?;
        } else {
            self.drain()?;
        }
        if self.settings.is_paged(request) {
            match self.move_pages(request)? {
                Grown::NoAddresses => {}
                grown => return Ok(grown),
            }
        }
        // As much idle memory goes as the budget needs, and all of it if the driver still refuses.
        let short = self.settings.region_size(request).unwrap_or(u64::MAX).saturating_sub(self.headroom());
        if short > self.idle_bytes() {
            return Ok(Grown::OverBudget);
        }
        unless_refused(self.release_idle(short, Arena::gives_up_idle_memory))?;
        match self.grow(request)? {
            Grown::Refused | Grown::NoAddresses => {
                unless_refused(self.release_idle(u64::MAX, Arena::gives_up_idle_memory))?;
                self.grow(request)
            }
            grown => Ok(grown),
        }
    }

    /// Grows by pages, with the memory and the addresses of all that is idle.
    fn move_pages(&mut self, request: &Request) -> Result<Grown> {
        let mut grown = self.grow_by_pages(request, true)?;
        if matches!(grown, Grown::NoAddresses) {
            self.release_idle_ranges()?;
            grown = self.grow_by_pages(request, true)?;
        }
        // These stood in for ranges while there were no addresses.
        if !matches!(grown, Grown::Served(_))
            && !self.settings.is_fixed()
            && self.release_segments(self.idle_segments(Arena::gives_up_idle_memory), u64::MAX) > 0
        {
            grown = self.grow_by_pages(request, true)?;
        }
        Ok(grown)
    }

    /// Gives an arena `size` more bytes of idle memory, and says whether there were that many.
    pub(super) fn reserve(&mut self, arena: ArenaId, size: u64) -> Result<bool> {
        if size > self.headroom() {
            self.shrink_cache(0);
            self.poll_all()?;
        }
        if self.settings.page_size.is_some() {
            if !self.is_capturing() && !self.settings.is_fixed() {
                let short = size.saturating_sub(self.headroom());
                self.release_segments(self.idle_segments(Arena::gives_up_idle_memory), short);
            }
            return self.reserve_pages(arena, size);
        }
        self.release_idle(size.saturating_sub(self.headroom()), Arena::gives_up_idle_memory)?;
        Ok(size <= self.headroom() && self.reserve_segments(arena, size)?)
    }

    /// Gives all idle memory back to the driver, and returns how much that was.
    pub fn trim(&mut self) -> Result<u64> {
        let before = self.stats.reserved_bytes;
        self.shrink_cache(0);
        self.poll_all()?;
        self.release_idle(u64::MAX, Arena::gives_up_idle_memory)?;
        self.release_empty_ranges();
        Ok(before - self.stats.reserved_bytes)
    }

    /// Gives back what the heap's release setting does not let it keep.
    pub fn release_excess(&mut self) -> Result<()> {
        let Some(allowed) = self.settings.idle_limit else { return Ok(()) };
        let excess = |state: &Self| {
            let arenas = state.arenas.iter().filter(|arena| arena.gives_up_idle_memory());
            let holes: u64 = arenas.map(|arena| arena.reserved - arena.fit.used_bytes()).sum();
            (holes + state.pending.bytes + state.cache.idle_bytes() + state.spare_bytes())
                .saturating_sub(allowed)
        };
        if excess(self) > 0 {
            let keep = self.cache.idle_bytes().saturating_sub(excess(self));
            self.shrink_cache(keep);
            self.poll_without_waiting()?;
            self.release_idle(excess(self), Arena::gives_up_idle_memory)?;
        }
        Ok(())
    }

    /// Gives back the memory that no request will ever be served from, as far as its work has ended.
    pub fn drain(&mut self) -> Result<()> {
        if self.is_capturing() {
            return Ok(());
        }
        let launches: Vec<_> = self.launches().filter(|&fence| !self.timelines.has_passed(fence)).collect();
        launches.into_iter().try_for_each(|fence| self.timelines[fence.slot].poll())?;
        self.end_closed_graph_pools();

        let has_holes =
            |arena: &Arena| arena.tenure == Tenure::Draining && arena.reserved > arena.fit.used_bytes();
        if !self.arenas.iter().any(has_holes) {
            return Ok(());
        }
        let classes =
            self.arenas.iter().filter(|arena| has_holes(arena)).flat_map(|arena| arena.fit.classes());
        for slot in classes.filter_map(slot_of).collect::<Vec<_>>() {
            // Drops come here, and must not wait for the whole device.
            if !self.timelines[slot].options.keeps_its_memory {
                self.timelines[slot].poll()?;
                self.sweep(slot)?;
            }
        }
        unless_refused(self.release_idle(u64::MAX, |arena| arena.tenure == Tenure::Draining)).map(drop)
    }

    /// Releases about `size` idle bytes of the chosen arenas. A fixed reservation keeps them, as spare pages.
    pub(super) fn release_idle(&mut self, size: u64, chosen: fn(&Arena) -> bool) -> Result<()> {
        let is_kept = self.settings.is_fixed()
            && self.arenas.iter().any(|it| it.tenure == Tenure::Shared && chosen(it));
        if self.is_capturing() || is_kept {
            return Ok(());
        }
        let left = size.saturating_sub(self.release_segments(self.idle_segments(chosen), size));
        match self.settings.page_size {
            Some(page) => {
                self.release_idle_pages(left.checked_next_multiple_of(page).unwrap_or(u64::MAX), chosen)
            }
            None => Ok(()),
        }
    }

    /// What could be released now.
    fn idle_bytes(&self) -> u64 {
        let segments = self.idle_segments(Arena::gives_up_idle_memory).into_iter().map(|(_, hole)| hole.size);
        segments.sum::<u64>() + self.idle_page_bytes() + self.spare_bytes()
    }

    /// The part of the budget that is not reserved.
    pub(super) fn headroom(&self) -> u64 {
        self.settings.budget - self.stats.reserved_bytes
    }

    pub(super) fn count_reserved(&mut self, bytes: u64) {
        let stats = &mut self.stats;
        stats.reserved_bytes += bytes;
        stats.peak_reserved_bytes = stats.peak_reserved_bytes.max(stats.reserved_bytes);
        self.outbox.observe(DriverEvent::Allocated { bytes });
    }

    pub(super) fn count_released(&mut self, bytes: u64) {
        self.stats.reserved_bytes -= bytes;
        self.outbox.observe(DriverEvent::Released { bytes });
    }
}
