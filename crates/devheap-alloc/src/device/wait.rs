//! Waiting, with a time limit, for the streams that the heap does not know.
//!
//! Drivers have no such wait, so a thread of its own makes the call. If that comes too late, the thread ends by itself once
//! the work has. There is at most one.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use devheap_backend::internal::lock;
use devheap_backend::{BackendError, Result};

use super::Device;

#[derive(Debug, Default)]
pub(super) struct WaitingThread {
    is_running: Mutex<bool>,
    has_ended: Condvar,
}

impl WaitingThread {
    /// `None` if a thread is still running at the limit.
    fn once_ended(&self, limit: Duration) -> Option<MutexGuard<'_, bool>> {
        let waited =
            self.has_ended.wait_timeout_while(lock(&self.is_running), limit, |is_running| *is_running);
        Some(waited.unwrap_or_else(PoisonError::into_inner).0).filter(|is_running| !**is_running)
    }
}

/// Says that the thread has ended, also if it never starts or the backend panics.
struct Running(Arc<WaitingThread>);

impl Drop for Running {
    fn drop(&mut self) {
        *lock(&self.0.is_running) = false;
        self.0.has_ended.notify_all();
    }
}

impl Device {
    /// Blocks until the work has ended on the streams that the heap does not know, however long that takes.
    pub fn synchronize_unknown_streams(&self) -> Result<()> {
        self.call(|backend| backend.synchronize_unknown_streams())
    }

    /// As [`Self::synchronize_unknown_streams`], and says whether that was in time.
    pub fn wait_for_unknown_streams(self: &Arc<Self>, limit: Duration) -> Result<bool> {
        let since = Instant::now();
        // An earlier wait does not cover the work that was queued after it began.
        let Some(mut is_running) = self.waiting_thread.once_ended(limit) else { return Ok(false) };
        *is_running = true;
        drop(is_running);

        let (device, running) = (self.clone(), Running(self.waiting_thread.clone()));
        let (tell, told) = mpsc::channel();
        let wait = move || {
            let result = device.synchronize_unknown_streams();
            // Whoever is told may drop the heap or begin a capture at once.
            drop((device, running));
            _ = tell.send(result);
        };
        let started = thread::Builder::new().name("devheap-wait".into()).spawn(wait);
        started
            .map_err(|error| BackendError::Failed { call: "starting a thread", reason: error.to_string() })?;
        match told.recv_timeout(limit.saturating_sub(since.elapsed())) {
            Ok(result) => result.map(|()| true),
            Err(mpsc::RecvTimeoutError::Timeout) => Ok(false),
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(BackendError::Failed {
                call: "waiting for the device",
                reason: "the backend panicked".into(),
            }),
        }
    }

    /// Blocks until no wait that was given up is still in the driver, and says whether that was in time.
    pub fn wait_for_abandoned_wait(&self, limit: Duration) -> bool {
        self.waiting_thread.once_ended(limit).is_some()
    }
}
