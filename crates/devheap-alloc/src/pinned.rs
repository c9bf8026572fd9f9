//! Pinned host memory.

use std::collections::VecDeque;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use devheap_backend::{BackendError, HostSpan, PinnedRegion};

use crate::driver::{Driver, Marker};
use crate::{Error, Result};

/// Host memory that a device can copy to and from while the host goes on. It derefs to its bytes.
///
/// A copy takes it by value and gives it back through its [`Ticket`](crate::Ticket), so the host cannot
/// touch it meanwhile. The streams of any heap can use it.
pub struct Pinned {
    store: Arc<PinnedStore>,
    /// `None` if it is empty.
    region: Option<PinnedRegion>,
    len: usize,
}

impl Pinned {
    /// The bytes in the terms of the backend that pinned them.
    pub fn host_span(&self) -> HostSpan {
        self.region
            .map_or(HostSpan { start: NonNull::dangling().as_ptr(), pinned: None }, |region| region.at(0))
    }

    /// The bytes in the terms of any backend.
    pub(crate) fn host_span_for(&self, driver: &Driver) -> HostSpan {
        let span = self.host_span();
        let is_own = Arc::ptr_eq(driver.backend(), self.store.driver.backend());
        HostSpan { pinned: span.pinned.filter(|_| is_own), ..span }
    }

    /// Gives the memory up, to be released once the marker has passed.
    pub(crate) fn drop_after(mut self, marker: Arc<Marker>) {
        if let Some(region) = self.region.take().filter(|_| !self.store.driver.has_forked()) {
            self.store.in_flight().copies.push_back((marker, region));
            self.store.release_finished();
        }
    }

    /// Gives the memory up for good, because a copy may touch it at any time.
    pub(crate) fn leak(mut self) {
        self.region = None;
        self.store.keep_backend_for_ever();
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the backend zeroed at least `len` bytes, `self` owns them, and no copy is in flight while
        // a caller holds it.
        unsafe { std::slice::from_raw_parts(self.host_span().start, self.len) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.host_span().start, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(region) = self.region.take() {
            self.store.release(region);
        }
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({} bytes)", self.len)
    }
}

/// Allocates a heap's pinned memory, and keeps what was dropped during a copy until that has ended.
#[derive(Debug)]
pub(crate) struct PinnedStore {
    driver: Arc<Driver>,
    in_flight: Mutex<InFlight>,
}

#[derive(Debug, Default)]
struct InFlight {
    /// Oldest first.
    copies: VecDeque<(Arc<Marker>, PinnedRegion)>,
    /// How many were left when all were last asked about.
    last_count: usize,
}

impl PinnedStore {
    pub fn new(driver: Arc<Driver>) -> Arc<Self> {
        Arc::new(Self { driver, in_flight: Mutex::default() })
    }

    pub fn allocate(self: &Arc<Self>, len: u64) -> Result<Pinned> {
        self.release_finished();
        let size = isize::try_from(len).map_err(|_| Error::OutOfHostMemory(len))?;
        // SAFETY: the size is not 0 and fits an `isize`.
        let region = (len > 0).then(|| self.driver.call(|backend| unsafe { backend.allocate_pinned(len) }));
        match region.transpose() {
            Ok(region) => Ok(Pinned { store: self.clone(), region, len: size.unsigned_abs() }),
            Err(BackendError::OutOfMemory) => Err(Error::OutOfHostMemory(len)),
            Err(error) => Err(error.into()),
        }
    }

    /// Asks about the oldest copies. One that is stalled must not hide the rest, so whenever their number has
    /// doubled it asks about all.
    fn release_finished(&self) {
        while !self.driver.has_forked() {
            let mut in_flight = self.in_flight();
            if in_flight.copies.len() > 2 * in_flight.last_count + 8 {
                drop(in_flight);
                return self.release_all_finished();
            }
            let is_finished =
                in_flight.copies.front().is_some_and(|(marker, _)| marker.has_passed() == Ok(true));
            let Some((_, region)) = is_finished.then(|| in_flight.copies.pop_front()).flatten() else {
                return;
            };
            drop(in_flight);
            self.release(region);
        }
    }

    pub fn release_all_finished(&self) {
        if self.driver.has_forked() {
            return;
        }
        let mut in_flight = self.in_flight();
        let copies = std::mem::take(&mut in_flight.copies).into_iter();
        let (finished, rest): (VecDeque<_>, VecDeque<_>) =
            copies.partition(|(marker, _)| marker.has_passed() == Ok(true));
        *in_flight = InFlight { last_count: rest.len(), copies: rest };
        drop(in_flight);
        finished.into_iter().for_each(|(_, region)| self.release(region));
    }

    /// Dropping a backend may release what it still holds, while another device's copy goes on.
    fn keep_backend_for_ever(&self) {
        std::mem::forget(self.driver.backend().clone());
    }

    fn release(&self, region: PinnedRegion) {
        // SAFETY: the region was taken from its only owner, and any copy that used it has ended.
        self.driver.release("pinned memory", |backend| unsafe { backend.release_pinned(region) });
    }

    fn in_flight(&self) -> std::sync::MutexGuard<'_, InFlight> {
        self.in_flight.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for PinnedStore {
    fn drop(&mut self) {
        let copies = std::mem::take(&mut self.in_flight().copies);
        for (marker, region) in copies {
            if marker.outlast() { self.release(region) } else { self.keep_backend_for_ever() }
        }
    }
}
