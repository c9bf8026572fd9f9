//! The lock of the heap, and of tables on its warm path.
//!
//! It is held for some ten nanoseconds, so its own cost matters: a lock that can wake sleepers needs a
//! second atomic read-modify-write to unlock, which takes as long as the allocation. This one unlocks with a
//! plain store, and its waiters look again by themselves, ever less often, since the holder may be in the
//! driver.

use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

const SPINS: u32 = 6;
const YIELDS: u32 = 8;
const NAP: Duration = Duration::from_micros(50);

/// Unlocks on drop.
pub type Guard<'a, T> = SpinMutexGuard<'a, T>;

/// A spin lock that backs off.
#[derive(Debug)]
pub struct Lock<T>(SpinMutex<T>);

impl<T> Lock<T> {
    /// An open lock.
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    /// Blocks until the lock is this thread's.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// Unlocks without a guard.
    ///
    /// # Safety
    ///
    /// This thread holds the lock, by a guard that it has forgotten.
    pub unsafe fn force_unlock(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.0.force_unlock() }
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
