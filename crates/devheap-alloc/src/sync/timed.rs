//! The heap's lock for the benchmark of how long it is held. Reading the clock makes it many times slower.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

static LONGEST_NANOS: AtomicU64 = AtomicU64::new(0);

/// The most CPU time for which any heap's lock was held since the last call.
#[doc(hidden)]
pub fn take_longest_hold() -> Duration {
    Duration::from_nanos(LONGEST_NANOS.swap(0, Relaxed))
}

fn cpu_nanos() -> u64 {
    let now = clock_gettime(ClockId::ThreadCPUTime);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub(crate) struct Lock<T>(super::Lock<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(super::Lock::new(value))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        Guard { guard: self.0.lock(), since: cpu_nanos() }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

impl<T> Deref for Lock<T> {
    type Target = super::Lock<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

pub(crate) struct Guard<'a, T> {
    guard: super::Guard<'a, T>,
    since: u64,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        LONGEST_NANOS.fetch_max(cpu_nanos() - self.since, Relaxed);
    }
}
