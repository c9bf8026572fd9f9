//! Blocks that have a segment to themselves: exportable ones, and all under the LRU and pass-through strategies.

use devheap_backend::{Export, Result};
use devheap_core::SizeClass;

use super::arena::{ArenaId, IN_BOOKS, Memory};
use super::runs::Window;
use super::{Grown, Lease, Request, State};
use crate::InvalidRequest;

impl State {
    /// Takes a cached segment that the stream may use as it is.
    pub(super) fn take_cached(&mut self, request: &Request, class: SizeClass) -> Option<Lease> {
        let timelines = &self.timelines;
        let is_ordered = |fence| timelines.is_ordered_after(request.slot, fence);
        let freed = self.cache.take_where(class, |freed| freed.pending.fences().all(is_ordered))?;
        self.unpark(&freed);
        let (block, tick) = (freed.pending.block, self.timelines[request.slot].now());
        self.arenas[freed.arena.index()].fit.restamp(&block, tick.0).expect(IN_BOOKS);
        Some(Lease { block, arena: freed.arena, home: request.slot })
    }

    /// Lets go of the oldest cached segments, down to `keep` bytes. Each is released once its work has ended.
    pub(super) fn shrink_cache(&mut self, keep: u64) {
        self.cache.trim(keep).into_iter().for_each(|(_, freed)| self.unpark_and_route(freed));
    }

    pub(super) fn grow_dedicated(&mut self, request: &Request, exportable: bool) -> Result<Grown> {
        let Some(size) = self.settings.region_size(request).filter(|&size| size <= self.headroom()) else {
            return Ok(Grown::OverBudget);
        };
        let arena = ArenaId::DEDICATED;
        let Some(hole) = self.add_segment(arena, size, exportable)? else { return Ok(Grown::Refused) };
        let window = Window { arena, from: hole.id, offset: hole.offset.next_multiple_of(request.alignment) };
        self.claim(window, request).map(Grown::Served)
    }

    pub fn export(&self, lease: &Lease) -> crate::Result<Export> {
        let arena = &self.arenas[lease.arena.index()];
        match arena.memory_of(arena.extent_of(&lease.block).range) {
            Memory::Segment(segment)
                if self.notes(lease.arena, lease.block.id()).is_some_and(|it| it.is_exportable) =>
            {
                Ok(self.driver.export(segment)?)
            }
            _ => Err(InvalidRequest::NotExportable.into()),
        }
    }
}
