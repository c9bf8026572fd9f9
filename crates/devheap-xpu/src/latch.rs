use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use devheap_backend::internal::{ignore_poison, lock};

/// When a wait gives up, if ever.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }
}

/// Opens once, and stays open.
#[derive(Debug, Default)]
pub struct Latch {
    is_open: Mutex<bool>,
    opened: Condvar,
}

impl Latch {
    pub fn open(&self) {
        *lock(&self.is_open) = true;
        self.opened.notify_all();
    }

    pub fn is_open(&self) -> bool {
        *lock(&self.is_open)
    }

    /// Whether it opened in time.
    pub fn wait(&self, deadline: Deadline) -> bool {
        let timeout = deadline.remaining().unwrap_or(Duration::MAX);
        let waited = self.opened.wait_timeout_while(lock(&self.is_open), timeout, |is_open| !*is_open);
        *ignore_poison(waited).0
    }
}
