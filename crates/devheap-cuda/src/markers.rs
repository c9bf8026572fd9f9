//! Markers are events without timing, kept for reuse. A handle is the event's address.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};
use devheap_backend::{MarkerHandle, Result};

use crate::api::call;
use crate::context::{Entered, twice};

/// A burst of markers should not hold the driver's memory for good.
const MAX_SPARE_EVENTS: usize = 1024;
/// The longest that a timed wait sleeps between two looks.
const MAX_NAP: Duration = Duration::from_micros(500);

pub(crate) fn event(marker: MarkerHandle) -> CUevent {
    marker.0 as CUevent
}

#[derive(Debug, Default)]
pub(crate) struct EventPool(Mutex<Vec<MarkerHandle>>);

impl EventPool {
    /// # Safety
    ///
    /// The stream is alive, in the entered context, and not being captured.
    pub unsafe fn record(&self, driver: &Entered<'_>, stream: CUstream) -> Result<MarkerHandle> {
        let spare = self.spare().pop();
        let marker = spare.map_or_else(|| create(driver), Ok)?;
        // SAFETY: the event is ours alone. It may be pending, but waits that were queued for its former
        // recording keep to that one.
        unsafe { call!(driver, cuEventRecord(event(marker), stream)) }
            .inspect_err(|_| self.spare().push(marker))?;
        Ok(marker)
    }

    /// Keeps a released marker's event, unless the pool is full.
    pub fn keep(&self, marker: MarkerHandle) -> bool {
        let mut spare = self.spare();
        let has_room = spare.len() < MAX_SPARE_EVENTS;
        spare.extend(has_room.then_some(marker));
        has_room
    }

    pub fn destroy_all(&self, driver: &Entered<'_>) {
        for marker in self.spare().drain(..) {
            // SAFETY: a spare event is ours alone, and may be destroyed while pending.
            let _ = twice(|| unsafe { call!(driver, cuEventDestroy_v2(event(marker))) });
        }
    }

    fn spare(&self) -> MutexGuard<'_, Vec<MarkerHandle>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn create(driver: &Entered<'_>) -> Result<MarkerHandle> {
    let mut event = ptr::null_mut();
    // SAFETY: it only writes the event.
    unsafe { call!(driver, cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
    Ok(MarkerHandle(event as u64))
}

/// # Safety
///
/// The marker has not been released.
pub(crate) unsafe fn has_passed(driver: &Entered<'_>, marker: MarkerHandle) -> Result<bool> {
    driver.ensure_alive()?;
    // SAFETY: the caller's promise.
    driver.judge_query("cuEventQuery", unsafe { (driver.api.cuEventQuery)(event(marker)) })
}

/// # Safety
///
/// The marker has not been released.
pub(crate) unsafe fn wait(
    driver: &Entered<'_>,
    marker: MarkerHandle,
    timeout: Option<Duration>,
) -> Result<bool> {
    let Some(timeout) = timeout else {
        // SAFETY: the caller's promise.
        return unsafe { call!(driver, cuEventSynchronize(event(marker))) }.map(|()| true);
    };
    // The driver has no wait with a timeout. Naps grow with the time waited, so a short wait stays short.
    let start = Instant::now();
    // SAFETY: the caller's promise.
    while !unsafe { has_passed(driver, marker) }? {
        let waited = start.elapsed();
        if waited >= timeout {
            return Ok(false);
        }
        thread::sleep((waited / 8).min(MAX_NAP).min(timeout - waited));
    }
    Ok(true)
}
