use std::fmt;
use std::sync::Arc;

/// When [`pack`](super::pack) stops, other than at an answer that is proved optimal.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(super) capacity: Option<u64>,
    pub(super) effort: u64,
    pub(super) threads: usize,
    pub(super) stop: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Options {
    /// The lowest answer that one thread finds with an effort of a million.
    pub fn new() -> Self {
        Self { capacity: None, effort: 1_000_000, threads: 1, stop: None }
    }

    /// Stops at the first answer that is no higher than this, or at a proof that there is none.
    pub fn capacity(self, bytes: u64) -> Self {
        Self { capacity: Some(bytes), ..self }
    }

    /// The most work that each thread may spend on improving the first answer. A unit is counted, not timed, and
    /// takes about a microsecond. On one thread, the same problem and effort always give the same answer.
    pub fn effort(self, units: u64) -> Self {
        Self { effort: units, ..self }
    }

    /// How many threads search, from 1 to 256. The caller's is one of them.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: threads.clamp(1, 256), ..self }
    }

    /// Stops once this returns true, as for a time limit. It is asked about every millisecond.
    pub fn stop_when(self, stop: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { stop: Some(Arc::new(stop)), ..self }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { capacity, effort, threads, .. } = self;
        (f.debug_struct("Options")
            .field("capacity", capacity)
            .field("effort", effort)
            .field("threads", threads))
        .finish_non_exhaustive()
    }
}
