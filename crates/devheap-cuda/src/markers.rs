//! Markers are events without timing, kept for reuse. A handle is the event's address.
//!
//! An event that was recorded inside a capture stands for nodes of a graph. Asking about it would spoil the
//! capture, so it is never asked about, and it is destroyed rather than reused.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use cudarc::driver::sys::{CUevent, CUevent_flags};
use devheap_backend::internal::{lock, retry_once};
use devheap_backend::{BackendError, MarkerHandle, Result};

use crate::api::call;
use crate::context::{Context, Entered};
use crate::streams::Stream;

/// A burst of markers should not hold the driver's memory for good.
const MAX_SPARE_EVENTS: usize = 1024;
/// The longest that a timed wait sleeps between two looks.
const MAX_NAP: Duration = Duration::from_micros(500);

pub(crate) fn event(marker: MarkerHandle) -> CUevent {
    marker.0 as CUevent
}

#[derive(Debug, Default)]
pub(crate) struct EventPool {
    is_timed: bool,
    spare: Mutex<Vec<MarkerHandle>>,
    captured: Mutex<HashSet<MarkerHandle>>,
}

impl EventPool {
    /// A pool of events that note the time.
    pub fn timed() -> Self {
        Self { is_timed: true, ..Self::default() }
    }

    /// # Safety
    ///
    /// The stream is in the entered context.
    pub unsafe fn record(&self, driver: &Entered<'_>, stream: &Stream) -> Result<MarkerHandle> {
        let is_captured = stream.is_in_declared_capture(driver)?;
        let stream = stream.for_work(driver, "cuEventRecord")?;
        let spare = lock(&self.spare).pop();
        let marker = spare.map_or_else(|| create(driver, self.is_timed), Ok)?;
        // SAFETY: the event is ours alone. It may be pending, but waits that were queued for its former
        // recording keep to that one.
        unsafe { call!(driver, cuEventRecord(event(marker), stream)) }
            .inspect_err(|_| lock(&self.spare).push(marker))?;
        lock(&self.captured).extend(is_captured.then_some(marker));
        Ok(marker)
    }

    pub fn is_captured(&self, marker: MarkerHandle) -> bool {
        lock(&self.captured).contains(&marker)
    }

    /// The marker, unless it was captured and so never passes.
    pub fn outside_capture(&self, marker: MarkerHandle, call: &'static str) -> Result<MarkerHandle> {
        if self.is_captured(marker) {
            return Err(BackendError::Failed { call, reason: "the marker was captured into a graph".into() });
        }
        Ok(marker)
    }

    /// # Safety
    ///
    /// Nobody else uses the marker, and it is not used again if this succeeds.
    pub unsafe fn release(&self, context: &Context, marker: MarkerHandle) -> Result<()> {
        context.driver.ensure_alive()?;
        // Forgotten first: once the event is destroyed, another thread may be given its address.
        let is_captured = lock(&self.captured).remove(&marker);
        if !is_captured && self.keep(marker) {
            return Ok(());
        }
        // SAFETY: nobody else uses the event, and waits that are queued for it outlast it.
        let destroy = |driver: Entered<'_>| unsafe { call!(driver, cuEventDestroy_v2(event(marker))) };
        context
            .enter()
            .and_then(destroy)
            .inspect_err(|_| lock(&self.captured).extend(is_captured.then_some(marker)))
    }

    /// Keeps a released marker's event, unless the pool is full.
    fn keep(&self, marker: MarkerHandle) -> bool {
        let mut spare = lock(&self.spare);
        let has_room = spare.len() < MAX_SPARE_EVENTS;
        spare.extend(has_room.then_some(marker));
        has_room
    }

    pub fn destroy_all(&self, driver: &Entered<'_>) {
        for marker in lock(&self.spare).drain(..) {
            // SAFETY: a spare event is ours alone, and may be destroyed while pending.
            let _ = retry_once(|| unsafe { call!(driver, cuEventDestroy_v2(event(marker))) });
        }
    }
}

fn create(driver: &Entered<'_>, is_timed: bool) -> Result<MarkerHandle> {
    let flags =
        if is_timed { CUevent_flags::CU_EVENT_DEFAULT } else { CUevent_flags::CU_EVENT_DISABLE_TIMING };
    let mut event = ptr::null_mut();
    // SAFETY: it only writes the event.
    unsafe { call!(driver, cuEventCreate(&mut event, flags as u32)) }?;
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
