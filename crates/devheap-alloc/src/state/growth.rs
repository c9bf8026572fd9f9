//! Taking memory from the driver and giving it back, within the budget, by pages or by segments.

use devheap_backend::{BackendError, Result};

use super::arena::ArenaId;
use super::{Lease, Request, State};

/// How an attempt to grow ended.
#[derive(Debug)]
pub(crate) enum Grown {
    Served(Lease),
    OverBudget,
    /// The budget had room, but the driver did not.
    Refused,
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
        let arena = Self::arena_for(request.size);
        match self.settings.page_size {
            Some(_) => self.grow_by_pages(arena, request, false),
            None => self.grow_by_segment(arena, request),
        }
    }

    /// As [`Self::grow`], making room with idle memory that is in the wrong place.
    pub fn rearrange(&mut self, request: &Request) -> Result<Grown> {
        let arena = Self::arena_for(request.size);
        match self.settings.page_size {
            Some(_) => self.grow_by_pages(arena, request, true),
            None => self.replace_idle_segments(arena, request),
        }
    }

    /// Reserves `size` bytes as idle memory, and says whether the driver had them.
    pub fn reserve(&mut self, size: u64) -> Result<bool> {
        match self.settings.page_size {
            Some(_) => self.reserve_pages(ArenaId::LARGE, size),
            None => self.reserve_segments(ArenaId::LARGE, size),
        }
    }

    /// Gives all idle memory back to the driver, and returns how much that was.
    pub fn trim(&mut self) -> Result<u64> {
        let before = self.stats.reserved_bytes;
        self.poll_all()?;
        match self.settings.page_size {
            Some(_) => self.release_idle_pages()?,
            None => self.release_idle_segments(u64::MAX),
        }
        Ok(before - self.stats.reserved_bytes)
    }

    /// The part of the budget that is not reserved.
    pub(super) fn headroom(&self) -> u64 {
        self.settings.budget - self.stats.reserved_bytes
    }

    pub(super) fn count_reserved(&mut self, size: u64) {
        let stats = &mut self.stats;
        stats.reserved_bytes += size;
        stats.peak_reserved_bytes = stats.peak_reserved_bytes.max(stats.reserved_bytes);
    }
}
