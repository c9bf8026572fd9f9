use std::time::Duration;

use devheap_backend::BackendError;

use crate::state::{Place, Request};
use crate::{Result, Strategy};

/// Far above any device, and low enough that sums of a few sizes within a budget cannot overflow.
pub(crate) const MAX_BUDGET: u64 = 1 << 60;

/// A heap's settings, in the terms of its device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub budget: u64,
    pub alignment: u64,
    /// `None` for a heap of segments.
    pub page_size: Option<u64>,
    /// What the heap grows by multiples of: the page size, or the segments' granularity.
    pub granularity: u64,
    /// The largest range or segment that it grows by.
    pub largest_region: u64,
    pub segment_granularity: u64,
    pub largest_segment: u64,
    pub strategy: Strategy,
    pub initial_reservation: u64,
    pub growth_unit: Option<u64>,
    /// The most reserved bytes that may stay without being live.
    pub idle_limit: Option<u64>,
    pub learns: bool,
    pub wait_limit: Duration,
    pub retry_limit: Duration,
}

impl Settings {
    pub fn is_fixed(&self) -> bool {
        matches!(self.strategy, Strategy::Fixed(_))
    }

    /// Whether every buffer gets a segment of its own.
    pub fn is_dedicated(&self) -> bool {
        matches!(self.strategy, Strategy::Lru(..) | Strategy::PassThrough)
    }

    pub fn ensure_pages(&self) -> Result<()> {
        self.page_size
            .map(drop)
            .ok_or(BackendError::Unsupported("growing a buffer without virtual memory").into())
    }

    /// Whether the request is served from mapped pages, as long as there are addresses for them.
    pub fn is_paged(&self, request: &Request) -> bool {
        self.page_size.is_some() && !matches!(request.place, Place::Dedicated { .. })
    }

    /// What the segments that blocks share are multiples of.
    pub fn segment_unit(&self) -> u64 {
        self.granularity.max(self.segment_granularity)
    }

    /// The size of a new region that holds the request wherever the driver puts it.
    pub fn region_size(&self, request: &Request) -> Option<u64> {
        request
            .size
            .checked_add(request.alignment - self.alignment)?
            .checked_next_multiple_of(self.granularity_for(request))
    }

    /// As [`Self::region_size`], for a segment. `None` if no segment can hold the request.
    pub fn segment_size(&self, request: &Request) -> Option<u64> {
        let size = self.region_size(request)?.checked_next_multiple_of(self.segment_granularity)?;
        (size <= self.largest_segment && !request.place.needs_a_range()).then_some(size)
    }

    pub fn can_ever_fit(&self, request: &Request) -> bool {
        let least = request.size.checked_next_multiple_of(self.granularity_for(request));
        let fits_a_range = self.is_paged(request)
            && self.region_size(request).is_some_and(|size| size <= self.largest_region)
            && !matches!(request.place, Place::NewRange(size) if size > self.largest_region);
        least.is_some_and(|least| least <= self.budget)
            && (fits_a_range || self.segment_size(request).is_some())
    }

    fn granularity_for(&self, request: &Request) -> u64 {
        match request.place {
            Place::Dedicated { .. } => self.segment_granularity,
            _ => self.granularity,
        }
    }
}
