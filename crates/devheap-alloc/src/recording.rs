//! Recording a running heap.

use std::sync::Arc;
use std::{fmt, io};

use crate::heap::Shared;
use crate::outbox::Tape;
use crate::{Heap, InvalidRequest, Result};

/// One row of a trace. An id names a buffer while it lives, and is used again afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A buffer was allocated.
    Alloc {
        /// The buffer.
        id: u64,
        /// Its length.
        size: u64,
        /// The number of its stream.
        stream: u64,
    },
    /// A buffer was dropped.
    Free {
        /// The buffer.
        id: u64,
    },
    /// A buffer was used on another stream.
    Record {
        /// The buffer.
        id: u64,
        /// The number of that stream.
        stream: u64,
    },
    /// [`Heap::mark_step`] was called.
    Step,
}

/// Where a recording goes. It is called with no lock held, by one thread at a time, and not again after an error.
pub trait Sink: Send + 'static {
    /// Takes the next events. The first call comes as the recording starts, and may have none.
    fn write(&mut self, events: &[Event]) -> io::Result<()>;

    /// Ends the recording.
    fn finish(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Heap {
    /// Starts recording every allocation, free and use on another stream. A heap has one recording at a time.
    ///
    /// The buffers that are live now come first, on stream 0 and with their padding. Memory is bounded: a sink that
    /// falls behind holds up the threads that allocate and free.
    pub fn record(&self, sink: impl Sink) -> Result<Recording> {
        let tape = Tape { sink: Box::new(sink), outcome: Ok(()) };
        let mut state = self.shared.lock()?;
        while !state.outbox.is_recording && state.outbox.is_being_delivered() {
            if state.outbox.is_delivered_by_this_thread() {
                return Err(InvalidRequest::Setting("an observer cannot start a recording").into());
            }
            state = self.shared.pause(state);
        }
        if state.outbox.is_recording {
            return Err(InvalidRequest::Setting("the heap is being recorded already").into());
        }
        state.outbox.tape = Some(tape);
        state.start_recording();
        state.outbox.is_starting = true;
        self.shared.unlock_and_deliver(state);
        Ok(Recording(Some(self.shared.clone())))
    }
}

/// A recording under way. Dropping it ends it too, and logs a failure.
#[must_use = "the recording ends when this is dropped"]
pub struct Recording(Option<Arc<Shared>>);

impl Recording {
    /// Ends the recording, and returns the sink's first error.
    pub fn finish(mut self) -> io::Result<()> {
        self.end()
    }

    fn end(&mut self) -> io::Result<()> {
        let Some(shared) = self.0.take() else { return Ok(()) };
        let mut state = shared.lock().map_err(io::Error::other)?;
        while state.outbox.is_being_delivered() {
            if state.outbox.is_delivered_by_this_thread() {
                state.stop_recording();
                return Err(io::Error::other(
                    "it was ended by its sink or an observer, so its outcome is unknown",
                ));
            }
            state = shared.pause(state);
        }
        state.stop_recording();
        let delivery = state.outbox.take();
        drop(state);
        delivery.make_last()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            log::warn!("the recording is incomplete: {error}");
        }
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording").finish_non_exhaustive()
    }
}
