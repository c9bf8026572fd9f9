//! The memory that the heap holds from its driver, and the budget for it.
//!
//! It is the only caller of allocate, map, unmap and release. Those take milliseconds, so it has a mutex of its own, and
//! is used without the heap's lock. It knows nothing of blocks: its caller sees to it that memory is idle before it goes.

use std::sync::Arc;

use devheap_backend::{BackendError, Export, Region, Result};
use slab::Slab;

use crate::device::{Device, Page, Range, Segment};
use crate::types::{DriverEvent, RegionKey, Settings};

/// The backing's figures, of which the heap keeps a copy under its own lock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    pub budget: u64,
    pub reserved: u64,
    /// The reserved bytes in pages that are not mapped.
    pub spare: u64,
    pub bookkeeping: usize,
}

#[derive(Debug)]
pub(crate) struct Backing {
    device: Arc<Device>,
    page_size: u64,
    budget: u64,
    reserved: u64,
    segments: Slab<Segment>,
    ranges: Slab<Range>,
    spare_pages: Vec<Page>,
    /// What has been allocated and released since [`Self::take_events`].
    events: Vec<DriverEvent>,
}

/// Tells the driver's "out of memory", which recovery can deal with, from its other errors.
pub(crate) fn unless_refused<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(BackendError::OutOfMemory) => Ok(None),
        other => other.map(Some),
    }
}

impl Backing {
    pub fn new(device: Arc<Device>, settings: &Settings) -> Self {
        let (segments, ranges, spare_pages, events) = Default::default();
        let (page_size, budget) = (settings.granularity, settings.initial_budget);
        Self { device, page_size, budget, reserved: 0, segments, ranges, spare_pages, events }
    }

    pub fn footprint(&self) -> Footprint {
        let tables: usize = self.ranges.iter().map(|(_, range)| range.bookkeeping_bytes()).sum();
        let bookkeeping =
            tables + self.ranges.len() * size_of::<Range>() + self.segments.len() * size_of::<Segment>();
        Footprint { budget: self.budget, reserved: self.reserved, spare: self.spare_bytes(), bookkeeping }
    }

    pub fn take_events(&mut self) -> Vec<DriverEvent> {
        std::mem::take(&mut self.events)
    }

    /// The caller has seen that no more than this is reserved.
    pub fn set_budget(&mut self, budget: u64) {
        self.budget = budget;
    }

    pub fn segment_count(&self) -> u64 {
        self.segments.len() as u64
    }

    /// The bytes of a segment, or those that are mapped in a range.
    pub fn bytes_of(&self, key: RegionKey, is_range: bool) -> u64 {
        if is_range { self.ranges[key.0].mapped_bytes() } else { self.segments[key.0].region().size }
    }

    /// `None` if the budget, the device's limit on their number or the driver refuses.
    pub fn allocate_segment(&mut self, size: u64, exportable: bool) -> Result<Option<(RegionKey, Region)>> {
        if size > self.budget - self.reserved || self.segment_count() >= self.device.info().max_segments {
            return Ok(None);
        }
        let Some(segment) = unless_refused(self.device.allocate_segment(size, exportable))? else {
            return Ok(None);
        };
        self.count_allocated(size);
        let region = segment.region();
        Ok(Some((RegionKey(self.segments.insert(segment)), region)))
    }

    pub fn export(&self, segment: RegionKey) -> Result<Export> {
        self.device.export(&self.segments[segment.0])
    }

    pub fn release_segment(&mut self, key: RegionKey) {
        let segment = self.segments.remove(key.0);
        self.count_released(segment.region().size);
        self.device.release_segment(segment);
    }

    /// `None` if the driver does not have that many addresses.
    pub fn reserve_range(&mut self, size: u64) -> Result<Option<(RegionKey, Region)>> {
        let Some(range) = unless_refused(self.device.reserve_range(size))? else { return Ok(None) };
        let region = range.region();
        Ok(Some((RegionKey(self.ranges.insert(range)), region)))
    }

    /// Gives back a range, with the pages that are still mapped in it.
    pub fn release_range(&mut self, key: RegionKey) {
        let range = self.ranges.remove(key.0);
        (0..range.mapped_bytes() / self.page_size).for_each(|_| self.count_released(self.page_size));
        self.device.release_range(range);
    }

    /// Allocates pages until `size` bytes are spare, `limit` bytes are reserved, or the driver refuses.
    pub fn allocate_spare_pages(&mut self, size: u64, limit: u64) -> Result<()> {
        while self.spare_bytes() < size && self.reserved + self.page_size <= limit.min(self.budget) {
            let Some(page) = unless_refused(self.device.allocate_page())? else { break };
            self.spare_pages.push(page);
            self.count_allocated(self.page_size);
        }
        Ok(())
    }

    pub fn release_spare_pages(&mut self) {
        while let Some(page) = self.spare_pages.pop() {
            self.device.release_page(page);
            self.count_released(self.page_size);
        }
    }

    /// Maps spare pages at these addresses of a range.
    pub fn map(&mut self, range: RegionKey, address: u64, size: u64) -> Result<()> {
        let range = &mut self.ranges[range.0];
        self.device.map(range, address - range.region().address, size, &mut self.spare_pages)
    }

    /// Unmaps the pages at these addresses of a range, which become spare.
    pub fn unmap(&mut self, range: RegionKey, address: u64, size: u64) -> Result<()> {
        let range = &mut self.ranges[range.0];
        self.spare_pages.extend(self.device.unmap(range, address - range.region().address, size)?);
        Ok(())
    }

    /// Gives back everything. No work may touch any of it.
    pub fn release_all(&mut self) {
        self.release_spare_pages();
        let segments: Vec<_> = self.segments.iter().map(|(key, _)| RegionKey(key)).collect();
        segments.into_iter().for_each(|key| self.release_segment(key));
        let ranges: Vec<_> = self.ranges.iter().map(|(key, _)| RegionKey(key)).collect();
        ranges.into_iter().for_each(|key| self.release_range(key));
    }

    fn spare_bytes(&self) -> u64 {
        self.spare_pages.len() as u64 * self.page_size
    }

    fn count_allocated(&mut self, bytes: u64) {
        self.reserved += bytes;
        self.events.push(DriverEvent::Allocated { bytes });
    }

    fn count_released(&mut self, bytes: u64) {
        self.reserved -= bytes;
        self.events.push(DriverEvent::Released { bytes });
    }
}
