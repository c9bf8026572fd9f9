//! A heap's settings, and how they are chosen.

use std::sync::Arc;
use std::time::Duration;

use devheap_backend::DeviceBackend;

use crate::state::Request;
use crate::{Cause, Error, Heap, InvalidRequest, Result};

/// Sets up a [`Heap`]. Every setting has a default that suits a training job.
#[derive(Debug)]
#[must_use]
pub struct HeapBuilder {
    backend: Arc<dyn DeviceBackend>,
    budget: Option<u64>,
    virtual_memory: bool,
    initial_reservation: u64,
    segment_size: Option<u64>,
    wait_limit: Duration,
}

impl HeapBuilder {
    pub(crate) fn new(backend: Arc<dyn DeviceBackend>) -> Self {
        Self {
            backend,
            budget: None,
            virtual_memory: true,
            initial_reservation: 0,
            segment_size: None,
            wait_limit: Duration::from_secs(60),
        }
    }

    /// The most that the heap may hold from the driver. The default, and the limit, is the device's capacity.
    pub fn budget(self, bytes: u64) -> Self {
        Self { budget: Some(bytes), ..self }
    }

    /// Whether to grow by mapping pages where the device can, which is the default, or by segments.
    pub fn virtual_memory(self, allowed: bool) -> Self {
        Self { virtual_memory: allowed, ..self }
    }

    /// Memory to take from the driver at once. It is ordinary idle memory: it can move, and `trim` gives it
    /// back. The default is none.
    pub fn initial_reservation(self, bytes: u64) -> Self {
        Self { initial_reservation: bytes, ..self }
    }

    /// The size of a new segment, unless the request is larger or the budget has less left. By default
    /// segments start at 2 MiB and grow with the heap.
    pub fn segment_size(self, bytes: u64) -> Self {
        Self { segment_size: Some(bytes), ..self }
    }

    /// How long an allocation may block for queued work that holds freed memory. The default is a minute.
    pub fn wait_limit(self, limit: Duration) -> Self {
        Self { wait_limit: limit, ..self }
    }

    /// Makes the heap. Nothing is taken from the driver but the initial reservation.
    pub fn build(self) -> Result<Heap> {
        let info = self.backend.info();
        let memory = self.backend.virtual_memory().filter(|_| self.virtual_memory);
        let granularity = memory.map_or(info.segment_granularity, |memory| memory.page_size());
        let largest_region = memory.map_or(info.max_segment_size, |memory| memory.max_range_size());
        let budget = self.budget.unwrap_or(u64::MAX).min(info.capacity).min(MAX_BUDGET);
        if self.segment_size == Some(0) {
            return Err(InvalidRequest::Setting("the segment size is 0").into());
        }
        if self.initial_reservation > budget {
            return Err(InvalidRequest::Setting("the initial reservation is larger than the budget").into());
        }
        let initial_reservation =
            self.initial_reservation.next_multiple_of(granularity).min(budget - budget % granularity);
        let settings = Settings {
            budget,
            alignment: info.alignment,
            page_size: memory.map(|memory| memory.page_size()),
            granularity,
            largest_region: largest_region - largest_region % granularity,
            initial_reservation,
            segment_size: self.segment_size,
            wait_limit: self.wait_limit,
        };
        let heap = Heap::new(self.backend, settings);
        let mut state = heap.shared.lock()?;
        if !state.reserve(initial_reservation)? {
            let figures = state.out_of_memory(initial_reservation, Cause::DriverRefused, Vec::new());
            return Err(Error::OutOfMemory(Box::new(figures)));
        }
        drop(state);
        Ok(heap)
    }
}

/// Far above any device, and low enough that sums of a few sizes within a budget cannot overflow.
const MAX_BUDGET: u64 = 1 << 60;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub budget: u64,
    pub alignment: u64,
    /// `None` for a heap of segments.
    pub page_size: Option<u64>,
    /// What the driver hands out multiples of: the page size, or the segments' granularity.
    pub granularity: u64,
    /// The largest range or segment.
    pub largest_region: u64,
    pub initial_reservation: u64,
    pub segment_size: Option<u64>,
    pub wait_limit: Duration,
}

impl Settings {
    /// The size of a new region that holds the request wherever the driver puts it.
    pub fn region_size(&self, request: &Request) -> Option<u64> {
        request
            .size
            .checked_add(request.alignment - self.alignment)?
            .checked_next_multiple_of(self.granularity)
    }

    pub fn can_ever_fit(&self, request: &Request) -> bool {
        let least = request.size.checked_next_multiple_of(self.granularity);
        least.is_some_and(|least| least <= self.budget)
            && self.region_size(request).is_some_and(|size| size <= self.largest_region)
    }
}
