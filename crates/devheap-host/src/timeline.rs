use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use devheap_backend::internal::{ignore_poison, lock};

/// How many of one stream's jobs have ended. Its lock is what makes their writes visible to others.
#[derive(Debug, Default)]
pub struct Timeline {
    ended: Mutex<u64>,
    advanced: Condvar,
}

impl Timeline {
    pub fn advance(&self) {
        *lock(&self.ended) += 1;
        self.advanced.notify_all();
    }
}

/// The point behind a stream's first `tick` jobs. It needs neither the stream nor a place in its queue.
#[derive(Clone, Debug, Default)]
pub struct Marker {
    pub timeline: Arc<Timeline>,
    pub tick: u64,
}

impl Marker {
    pub fn has_passed(&self) -> bool {
        *lock(&self.timeline.ended) >= self.tick
    }

    /// Whether the marker passed before the timeout.
    pub fn wait(&self, timeout: Option<Duration>) -> bool {
        let Timeline { ended, advanced } = &*self.timeline;
        let is_pending = |ended: &mut u64| *ended < self.tick;
        let ended = match timeout {
            None => ignore_poison(advanced.wait_while(lock(ended), is_pending)),
            Some(timeout) => ignore_poison(advanced.wait_timeout_while(lock(ended), timeout, is_pending)).0,
        };
        *ended >= self.tick
    }
}
