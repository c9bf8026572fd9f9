//! Timestamps are events with timing, in a pool of their own because they cost more to record than markers.

use std::time::Duration;

use devheap_backend::{BackendError, MarkerHandle, Result, TimestampHandle};

use crate::context::{Context, Entered};
use crate::markers::{self, EventPool};
use crate::streams::Stream;

const UNSUPPORTED: BackendError = BackendError::Unsupported("timing work on the device");

#[derive(Debug)]
pub(crate) struct Timestamps(EventPool);

impl Timestamps {
    pub fn new() -> Self {
        Self(EventPool::timed())
    }

    /// # Safety
    ///
    /// The stream is in the entered context.
    pub unsafe fn record(&self, driver: &Entered<'_>, stream: &Stream) -> Result<TimestampHandle> {
        driver.optional.elapsed_time.ok_or(UNSUPPORTED)?;
        // Even in a capture that was declared: the event would never get a time.
        stream.outside_capture(driver, "cuEventRecord")?;
        // SAFETY: the caller's promise.
        unsafe { self.0.record(driver, stream) }.map(|event| TimestampHandle(event.0))
    }

    /// # Safety
    ///
    /// Nobody else uses the timestamp, and it is not used again if this succeeds.
    pub unsafe fn release(&self, context: &Context, timestamp: TimestampHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.release(context, MarkerHandle(timestamp.0)) }
    }

    pub fn destroy_all(&self, driver: &Entered<'_>) {
        self.0.destroy_all(driver);
    }
}

/// # Safety
///
/// Neither timestamp has been released.
pub(crate) unsafe fn elapsed(
    driver: &Entered<'_>,
    from: TimestampHandle,
    to: TimestampHandle,
) -> Result<Duration> {
    let elapsed_time = driver.optional.elapsed_time.ok_or(UNSUPPORTED)?;
    let (from, to, mut milliseconds) = (MarkerHandle(from.0), MarkerHandle(to.0), 0.0);
    // SAFETY: the caller's promise, and the last call only writes the time.
    let status = unsafe {
        markers::wait(driver, from, None)?;
        markers::wait(driver, to, None)?;
        elapsed_time(&mut milliseconds, markers::event(from), markers::event(to))
    };
    driver.judge("cuEventElapsedTime", status)?;
    // The time is negative if `to` came first.
    Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
}
