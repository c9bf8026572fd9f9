//! Markers, and the proof that one has passed.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use devheap_backend::Result;

use crate::api::Pointer;
use crate::latch::{Deadline, Latch};
use crate::runtime::{Runtime, call, clean_up};

const FIRST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// A point in a stream: an event, and the blocking copies ahead of it, which the device knows nothing of.
///
/// The event is recorded once and destroyed with the marker, so never under a thread that waits for it.
#[derive(Debug)]
pub struct Marker {
    runtime: Arc<Runtime>,
    event: Pointer,
    /// Opens when the event is known to have passed, or the runtime has been given up.
    settled: Latch,
    copies: Vec<Arc<Latch>>,
}

impl Marker {
    /// # Safety
    ///
    /// The stream is alive, and this device's.
    pub unsafe fn record(runtime: &Arc<Runtime>, stream: Pointer, copies: Vec<Arc<Latch>>) -> Result<Self> {
        let _selected = runtime.select()?;
        let mut event = Pointer::default();
        // SAFETY: it writes one pointer.
        unsafe { call!(runtime, xpu_event_create(&mut event)) }?;
        let marker = Self { runtime: runtime.clone(), event, settled: Latch::default(), copies };
        // SAFETY: the event is new, and the stream is the caller's promise.
        unsafe { call!(runtime, xpu_event_record(event, stream)) }?;
        Ok(marker)
    }

    pub fn event(&self) -> Pointer {
        self.event
    }

    pub fn copies(&self) -> &[Arc<Latch>] {
        &self.copies
    }

    pub fn has_passed(&self) -> Result<bool> {
        // In this order, so that a copy that ended by losing the device never reads as done.
        let copies_have_ended = self.copies.iter().all(|copy| copy.is_open());
        Ok(self.event_has_passed()? && copies_have_ended)
    }

    /// Whether it passed in time.
    pub fn wait(&self, deadline: Deadline) -> Result<bool> {
        if deadline.remaining().is_none() {
            self.block_on_event()?;
        } else if self.runtime.api().xpu_event_query.is_some() {
            self.poll_event(deadline)?;
        } else {
            self.settled.wait(deadline);
        }
        Ok(self.copies.iter().all(|copy| copy.wait(deadline)) & self.is_settled()?)
    }

    /// Blocks inside the runtime, which has no timeout to offer.
    pub fn block_on_event(&self) -> Result<()> {
        if !self.is_settled()? {
            // SAFETY: the event lives as long as `self`.
            self.runtime.wait("xpu_event_wait", |api| unsafe { (api.xpu_event_wait)(self.event) })?;
            self.settled.open();
        }
        Ok(())
    }

    /// Wakes those who wait for the event, to learn that the runtime has been given up.
    pub fn abandon(&self) {
        debug_assert!(self.runtime.ensure_alive().is_err());
        self.settled.open();
    }

    fn poll_event(&self, deadline: Deadline) -> Result<()> {
        let mut pause = FIRST_PAUSE;
        while !self.event_has_passed()?
            && let Some(remaining) = deadline.remaining().filter(|remaining| !remaining.is_zero())
        {
            thread::sleep(pause.min(remaining));
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Ok(())
    }

    fn event_has_passed(&self) -> Result<bool> {
        if let Some(query) = self.runtime.api().xpu_event_query
            && !self.is_settled()?
            // SAFETY: the event lives as long as `self`.
            && self.runtime.query("xpu_event_query", || unsafe { query(self.event) })?
        {
            self.settled.open();
        }
        self.is_settled()
    }

    fn is_settled(&self) -> Result<bool> {
        // In this order, so that an abandoned marker never reads as passed.
        let is_settled = self.settled.is_open();
        self.runtime.ensure_alive().map(|()| is_settled)
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: every use of the event borrows `self`.
        clean_up("destroy an XPU event", || unsafe { call!(self.runtime, xpu_event_destroy(self.event)) });
    }
}
