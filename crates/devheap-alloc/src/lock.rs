//! The heap's lock.
//!
//! It is held for some ten nanoseconds, so its own cost matters: a lock that can wake sleepers needs a
//! second atomic read-modify-write to unlock, which takes as long as the allocation. This one unlocks with a
//! plain store, and its waiters look again by themselves, ever less often, since the holder may be in the
//! driver.

pub(crate) use std::thread::{Thread, ThreadId, current as current_thread, park_timeout as park};
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

const SPINS: u32 = 6;
const YIELDS: u32 = 8;
const NAP: Duration = Duration::from_micros(50);

pub(crate) type Guard<'a, T> = SpinMutexGuard<'a, T>;

pub(crate) struct Lock<T>(SpinMutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> Guard<'_, T> {
        let mut attempt = 0;
        loop {
            match attempt {
                // Long pauses let the holder make many calls while the books are in its cache.
                ..SPINS => (0..16 << attempt).for_each(|_| std::hint::spin_loop()),
                _ if attempt < SPINS + YIELDS => std::thread::yield_now(),
                _ => std::thread::sleep(NAP),
            }
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
            attempt = attempt.saturating_add(1);
        }
    }
}
