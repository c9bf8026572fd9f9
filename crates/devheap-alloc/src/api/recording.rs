//! Recording a running heap.

use std::sync::Arc;
use std::{fmt, io};

use crate::heap::Shared;
use crate::{Heap, Result, Sink};

impl Heap {
    /// Starts recording every allocation, free and use on another stream. A heap has one recording at a time.
    ///
    /// The buffers that are live now come first, on stream 0 and with their padding. Memory is bounded: a sink that
    /// falls behind holds up the threads that allocate and free.
    pub fn record(&self, sink: impl Sink) -> Result<Recording> {
        let mut sink = Some(Box::new(sink) as Box<dyn Sink>);
        self.shared.change(|heap| heap.start_recording(&mut sink))?;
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
        shared.lock().map_err(io::Error::other)?.end_recording()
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
