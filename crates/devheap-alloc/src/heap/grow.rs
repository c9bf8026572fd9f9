//! Serving a request with more memory from the driver: by pages where there are addresses for them, or by segments.

use devheap_core::{Extent, Tag};

use super::request::{Place, Request};
use super::resizer::Resizer;
use super::search::Reach;
use super::shrink::Scope;
use crate::space::{
    Allocation, ArenaId, ArenaKind, Destination, IDLE, Pages, Site, UNMAPPED, Window, fence_of, plain,
};
use crate::streams::StreamIndex;
use crate::types::{Cause, Result};

/// For a `limit` on the reserved bytes: none but the budget.
pub(super) const NO_LIMIT: u64 = u64::MAX;

const FIRST_SEGMENT: u64 = 2 << 20;

/// A new segment is about this fraction of its arena.
const GROWTH_SHARE: u64 = 16;

/// A new range has this many times the addresses that its stream has in use. Holes do not merge across the end of a
/// range, so there should be few: with 64 the benchmark's traces reserve 0.3% more memory, and with 16 1% more.
const SPARE_ADDRESS_FACTOR: u64 = 256;

/// A range's spare addresses are at most this fraction of the device's largest range. That is small where addresses are
/// scarce: under `ulimit -v`, and on Vulkan drivers with 4 GiB of sparse ones.
const SPARE_ADDRESS_SHARE: u64 = 32;

/// A block, or why there is none.
pub(super) type Grown = std::result::Result<Allocation, Cause>;

impl Resizer<'_, '_> {
    /// Serves the request with more memory, as long as no more than `limit` is then reserved.
    pub fn grow(&mut self, request: &Request, limit: u64) -> Result<Grown> {
        if !request.is_paged(&self.settings) {
            return self.grow_by_segment(request, 0, limit);
        }
        match self.grow_by_pages(request, limit, false)? {
            Err(Cause::OutOfAddresses) => self.grow_without_a_range(request, limit),
            grown => Ok(grown),
        }
    }

    /// As [`Self::grow`], making room with idle memory that is in the wrong place.
    pub fn rearrange(&mut self, request: &Request) -> Result<Grown> {
        if self.streams.is_capturing() {
            return self.grow(request, NO_LIMIT);
        }
        if self.cache.idle_blocks() > 0 { self.collect() } else { self.drain() }?;
        if request.is_paged(&self.settings) {
            match self.move_pages(request)? {
                Err(Cause::OutOfAddresses) => {}
                grown => return Ok(grown),
            }
        }
        self.replace_segments(request)
    }

    /// Grows by pages, with the memory and the addresses of all that is idle.
    fn move_pages(&mut self, request: &Request) -> Result<Grown> {
        let mut grown = self.grow_by_pages(request, NO_LIMIT, true)?;
        if matches!(grown, Err(Cause::OutOfAddresses)) {
            self.release_idle_ranges()?;
            grown = self.grow_by_pages(request, NO_LIMIT, true)?;
        }
        // These stood in for ranges while there were no addresses.
        if grown.is_err()
            && !self.settings.is_fixed()
            && self.release_segments(u64::MAX, |arena, _| arena.gives_up_idle_memory())? > 0
        {
            grown = self.grow_by_pages(request, NO_LIMIT, true)?;
        }
        Ok(grown)
    }

    /// Releases as much idle memory as the budget needs for a new segment, and all of it if the driver still refuses.
    fn replace_segments(&mut self, request: &Request) -> Result<Grown> {
        let (arena, size) = (request.arena(), request.region_size(&self.settings));
        let short = |heap: &Self| size.saturating_sub(heap.headroom(NO_LIMIT));
        // A pool may exchange its own idle segments for one that is at least as large as they were together.
        let may_exchange = self.space[arena].kind() == ArenaKind::Pool && !self.settings.is_fixed();
        let own: u64 = self.space[arena].idle_segments().filter(|_| may_exchange).map(|hole| hole.size).sum();
        if short(self) > self.idle_bytes() + own {
            return Ok(Err(Cause::Full));
        }
        self.release_idle(short(self), Scope::All)?;
        let exchanged = self.release_segments(short(self), |it, _| may_exchange && it.id() == arena)?;
        let grow = |heap: &mut Self| match exchanged {
            0 => heap.grow(request, NO_LIMIT),
            _ => match heap.grow_by_segment(request, exchanged, NO_LIMIT)? {
                Err(Cause::DriverRefused) if request.is_paged(&heap.settings) => {
                    heap.cause_of_refusal(size).map(Err)
                }
                grown => Ok(grown),
            },
        };
        match grow(self)? {
            Err(Cause::DriverRefused | Cause::OutOfAddresses) => {
                self.release_idle(u64::MAX, Scope::All)?;
                // An exportable buffer asks for no range, so nothing else has shown that addresses are short.
                let is_export = matches!(request.place, Place::Dedicated { exportable: true, .. });
                match grow(self)? {
                    Err(Cause::DriverRefused) if is_export => self.cause_of_refusal(size).map(Err),
                    grown => Ok(grown),
                }
            }
            grown => Ok(grown),
        }
    }

    /// Gathers spare pages until there are enough for the best site, and maps them there. Other threads may change the
    /// site meanwhile, but cannot take spare pages, so this ends.
    fn grow_by_pages(&mut self, request: &Request, limit: u64, may_move: bool) -> Result<Grown> {
        let mut was_refused = false;
        loop {
            let Some(mut site) = self.find_site(request, may_move)? else {
                return Ok(Err(Cause::OutOfAddresses));
            };
            if !may_move && request.place == Place::Shared {
                self.widen_to_growth_unit(&mut site, limit);
            }
            let (missing, headroom) = (site.missing_bytes(), self.headroom(limit));
            let short = missing.saturating_sub(self.footprint.spare);
            if short == 0 {
                return self.build_on(site, request);
            }
            let Window { arena, address, .. } = site.window;
            let destination =
                Destination { arena, range: site.range, addresses: address..address + request.size };
            let can_allocate = !was_refused && headroom >= self.settings.granularity;
            let needs_moves = may_move && (short > headroom || !can_allocate);
            let movable =
                if needs_moves { self.idle_pages(Scope::All, Some(&destination)) } else { Vec::new() };
            let movable_bytes: u64 = movable.iter().map(|pages| pages.size).sum();
            if short > headroom + movable_bytes {
                return Ok(Err(Cause::Full));
            } else if can_allocate {
                was_refused = self.allocate_spare_pages(missing, limit)? > 0;
            } else if short > movable_bytes || self.unmap_up_to(movable, short)?.is_none() {
                return Ok(Err(Cause::DriverRefused));
            }
        }
    }

    fn widen_to_growth_unit(&self, site: &mut Site, limit: u64) {
        let missing = site.missing_bytes();
        let (Some(unit), Some(last)) = (self.settings.growth_unit, site.gaps.last_mut()) else { return };
        let wanted = unit.min(self.footprint.spare + self.headroom(limit)).saturating_sub(missing);
        let room = self.space[last.arena].extent(last.hole).end() - last.address - last.size;
        last.size += (wanted - wanted % self.settings.granularity).min(room);
    }

    /// The place that lacks the fewest pages, in a new range if there is none.
    fn find_site(&mut self, request: &Request, under_pressure: bool) -> Result<Option<Site>> {
        let (arena, page) = (request.arena(), self.settings.granularity);
        let gap = match request.place {
            Place::After(block) => self.space[arena].fit().after(block),
            Place::NewRange(size) => {
                let empty = self.space[arena].empty_ranges().find(|gap| gap.size >= size);
                if empty.is_some() { empty } else { self.reserve_addresses(arena, request.stream, size)? }
            }
            _ => {
                let (size, stream) =
                    (request.region_size(&self.settings), Some(request.stream).filter(|_| !under_pressure));
                if let Some(site) = self.search(arena, request, Reach::OwnArena).best_site(page, size, stream)
                {
                    return Ok(Some(site));
                }
                self.reserve_addresses(arena, request.stream, size)?
            }
        };
        Ok(gap.and_then(|gap| self.search(arena, request, Reach::OwnArena).site_at(gap, page)))
    }

    /// Maps spare pages over the site's gaps, and lends it out. Its other parts are set aside meanwhile.
    ///
    /// The stream is ordered after their work beforehand. Afterwards they may merge with holes that were freed in the
    /// meantime, whose later ticks are none of this block's business.
    fn build_on(&mut self, site: Site, request: &Request) -> Result<Grown> {
        let (Window { arena, address, .. }, range) = (site.window, site.range);
        let (mut window, own) = self.prepare(site.window, request)?;
        let backed =
            self.parts_of(window, request.size).into_iter().filter(|part| part.class != Some(UNMAPPED));
        let asides: Vec<_> =
            backed.map(|part| (self.set_aside(arena, part.id, part.offset, part.size), part)).collect();

        let mapped = self.map(&site.gaps);
        self.ensure_sound()?;
        let mut near = mapped.as_ref().ok().and_then(|hole| Some(hole.as_ref()?.id)).unwrap_or(window.from);
        for (aside, part) in asides {
            let tag = self.tag_now(&part);
            near = self.restore(aside, tag).id;
        }
        if mapped?.is_none() && !site.gaps.is_empty() {
            return Ok(Err(Cause::DriverRefused));
        }
        window.from =
            self.space[arena].fit().extent_near(near, range, address).expect("a site is in its range").id;
        let allocation = self.lend(window, request, own);
        let added = self.settings.granularity.max(self.settings.growth_unit.unwrap_or(0));
        self.keep_rest_for(&allocation, added);
        Ok(Ok(allocation))
    }

    /// The tag for what was this hole before the lock was let go. A sweep may have passed it by since.
    fn tag_now(&self, hole: &Extent) -> Tag {
        match (hole.class, fence_of(hole)) {
            (Some(class), Some(fence)) if fence.tick > self.space.swept(fence.stream) => {
                Tag { class, stamp: hole.stamp }
            }
            _ => plain(IDLE),
        }
    }

    /// Reserves at least `least` addresses for a stream to grow in. `None` if the driver does not have that many.
    ///
    /// Addresses cost no memory, but a process has only so many, and the CUDA context, thread stacks and `malloc` need
    /// them too. So a range is in proportion to what its stream uses.
    fn reserve_addresses(
        &mut self,
        arena: ArenaId,
        stream: StreamIndex,
        least: u64,
    ) -> Result<Option<Extent>> {
        let (settings, budget) = (self.settings, self.footprint.budget);
        if least > settings.largest_region {
            return Ok(None);
        }
        self.release_empty_ranges(|_, other, _| other == arena)?;
        let in_use =
            self.space[arena].mapped_for(stream) + least.max(settings.growth_unit.unwrap_or(0)).min(budget);
        let spare = (in_use.saturating_mul(SPARE_ADDRESS_FACTOR).min(2 * budget))
            .min(settings.largest_region / SPARE_ADDRESS_SHARE)
            .min(if arena == ArenaId::GROWABLE { 0 } else { settings.largest_region - least });
        if let Some(gap) = self.add_range(arena, stream, least + spare - spare % settings.granularity)? {
            return Ok(Some(gap));
        }
        // Addresses are running out, so the heap leaves others all that it can.
        self.release_empty_ranges(|_, _, _| true)?;
        self.add_range(arena, stream, least)
    }

    /// A segment takes no more addresses than it has memory, and on some devices takes them from elsewhere.
    fn grow_without_a_range(&mut self, request: &Request, limit: u64) -> Result<Grown> {
        let size = request.segment_size(&self.settings).filter(|_| !self.settings.is_fixed());
        let Some(size) = size else { return Ok(Err(Cause::OutOfAddresses)) };
        self.release_spare_pages()?;
        match self.grow_by_segment(request, 0, limit)? {
            Err(Cause::DriverRefused) => self.cause_of_refusal(size).map(Err),
            grown => Ok(grown),
        }
    }

    /// Why the driver has refused a segment of `size` bytes: if it has the memory, it lacks the addresses.
    fn cause_of_refusal(&mut self, size: u64) -> Result<Cause> {
        let device = self.shared().device();
        let has_memory = self.unlocked(|| device.available_bytes())??.is_none_or(|free| size <= free);
        Ok(if has_memory { Cause::OutOfAddresses } else { Cause::DriverRefused })
    }

    /// Serves the request from a new segment, which has `wanted` bytes or more if the driver allows.
    fn grow_by_segment(&mut self, request: &Request, wanted: u64, limit: u64) -> Result<Grown> {
        let (arena, headroom) = (request.arena(), self.headroom(limit));
        let Some(least) = request.segment_size(&self.settings) else { return Ok(Err(Cause::DriverRefused)) };
        if least > headroom {
            return Ok(Err(Cause::Full));
        }
        let (preferred, exportable) = match request.place {
            Place::Dedicated { exportable, .. } => (least, exportable),
            _ => (self.next_segment_size(request, wanted, headroom).max(least), false),
        };
        let mut hole = self.add_segment(arena, preferred, exportable)?;
        if hole.is_none() && preferred > least {
            hole = self.add_segment(arena, least, exportable)?;
        }
        let Some(hole) = hole else { return Ok(Err(Cause::DriverRefused)) };
        let window =
            Window { arena, from: hole.id, address: hole.offset.next_multiple_of(request.alignment) };
        let allocation = self.claim(window, request)?;
        if arena != ArenaId::DEDICATED {
            self.keep_rest_for(&allocation, hole.size);
        }
        Ok(Ok(allocation))
    }

    /// Segments grow with the arena, so that their number is logarithmic in its size and the unused end of
    /// the last is a small share of it.
    fn next_segment_size(&self, request: &Request, wanted: u64, headroom: u64) -> u64 {
        let mut size = self.settings.growth_unit.unwrap_or_else(|| {
            let share = self.space[request.arena()].reserved_bytes() / GROWTH_SHARE;
            // Sizes repeat, so a whole number of such blocks is the likeliest to fill it.
            (share - share % request.size).max(FIRST_SEGMENT)
        });
        // Once half of the allowed segments are used, the rest must be large enough to reach the budget.
        let used = self.backing().segment_count();
        let left = self.shared().device().info().max_segments - used;
        if left <= used {
            size = size.max(headroom / left.max(1));
        }
        let (most, unit) = (headroom.min(self.settings.largest_segment), self.settings.segment_unit());
        size.max(wanted).min(most - most % unit).next_multiple_of(unit)
    }

    /// Gives an arena idle memory until it has `goal` bytes in all, without waiting for any. Says why not, if it cannot.
    pub fn reserve(&mut self, arena: ArenaId, goal: u64) -> Result<Option<Cause>> {
        let left = |heap: &Self| goal.saturating_sub(heap.space[arena].reserved_bytes());
        let short = |heap: &Self| left(heap).saturating_sub(heap.footprint.spare + heap.headroom(NO_LIMIT));
        if short(self) > 0 {
            self.collect()?;
            if self.streams.is_capturing() || short(self) > self.idle_bytes() - self.footprint.spare {
                return Ok(Some(Cause::Full));
            }
            if !self.settings.is_fixed() {
                self.release_segments(short(self), |arena, _| arena.gives_up_idle_memory())?;
            }
            let size = short(self).next_multiple_of(self.settings.granularity);
            self.unmap_up_to(self.idle_pages(Scope::All, None), size)?;
        }
        while left(self) > 0 {
            if let Some(cause) = self.reserve_some(arena, left(self))? {
                return Ok(Some(if short(self) > 0 { Cause::Full } else { cause }));
            }
        }
        Ok(None)
    }

    /// Adds one range or segment of up to `size` idle bytes to an arena. Says why not, if it cannot.
    fn reserve_some(&mut self, arena: ArenaId, size: u64) -> Result<Option<Cause>> {
        let settings = self.settings;
        if settings.page_size.is_some() {
            let size = size.min(settings.largest_region).next_multiple_of(settings.granularity);
            if let Some(gap) = self.reserve_addresses(arena, StreamIndex(0), size)? {
                let pages = Pages { arena, hole: gap.id, range: gap.range, address: gap.offset, size };
                let is_mapped =
                    self.allocate_spare_pages(size, NO_LIMIT)? == 0 && self.map(&[pages])?.is_some();
                return Ok((!is_mapped).then_some(Cause::DriverRefused));
            }
            self.release_spare_pages()?;
        }
        let size = size.next_multiple_of(settings.segment_unit()).min(settings.largest_segment);
        match self.add_segment(arena, size, false)? {
            Some(_) => Ok(None),
            None if settings.page_size.is_some() => self.cause_of_refusal(size).map(Some),
            None => Ok(Some(Cause::DriverRefused)),
        }
    }
}
