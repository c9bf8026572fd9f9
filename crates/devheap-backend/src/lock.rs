//! The lock of the heap, and of tables on its warm path.
//!
//! It is held for some ten nanoseconds, so its own cost matters: a lock that can wake sleepers needs a
//! second atomic read-modify-write to unlock, which takes as long as the allocation. This one unlocks with a
//! plain store, and its waiters look again by themselves, ever less often: they spin, then yield, and then
//! sleep. So it also serves where the holder is in the driver for long.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use spin::mutex::{SpinMutex, SpinMutexGuard};

const SPINS: u32 = 6;
const YIELDS: u32 = 8;
const NAP: Duration = Duration::from_micros(50);

/// Unlocks on drop.
pub type Guard<'a, T> = SpinMutexGuard<'a, T>;

/// A spin lock that backs off.
#[derive(Debug)]
pub struct Lock<T> {
    mutex: SpinMutex<T>,
    /// The threads that have given up spinning.
    waiters: AtomicU32,
}

impl<T> Lock<T> {
    /// An open lock.
    pub const fn new(value: T) -> Self {
        Self { mutex: SpinMutex::new(value), waiters: AtomicU32::new(0) }
    }

    /// Blocks until the lock is this thread's.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.mutex.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// Takes the lock if it is open.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.mutex.try_lock()
    }

    /// The value, for the lock's only owner.
    pub fn get_mut(&mut self) -> &mut T {
        self.mutex.get_mut()
    }

    /// For a thread that has just unlocked and is about to lock again: gives sleeping waiters the time to notice.
    pub fn let_waiters_in(&self) {
        let is_awaited = || self.waiters.load(Relaxed) > 0 && !self.mutex.is_locked();
        if is_awaited() {
            let since = Instant::now();
            while is_awaited() && since.elapsed() < 4 * NAP {
                std::thread::yield_now();
            }
        }
    }

    /// Unlocks without a guard.
    ///
    /// # Safety
    ///
    /// This thread holds the lock, by a guard that it has forgotten.
    pub unsafe fn force_unlock(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.mutex.force_unlock() }
    }

    #[cold]
    fn lock_contended(&self) -> Guard<'_, T> {
        let mut attempt = 0;
        loop {
            if attempt == SPINS {
                self.waiters.fetch_add(1, Relaxed);
            }
            match attempt {
                // Long pauses let the holder make many calls while the data is in its cache.
                ..SPINS => (0..16 << attempt).for_each(|_| std::hint::spin_loop()),
                _ if attempt < SPINS + YIELDS => std::thread::yield_now(),
                _ => std::thread::sleep(NAP),
            }
            if !self.mutex.is_locked()
                && let Some(guard) = self.mutex.try_lock()
            {
                if attempt >= SPINS {
                    self.waiters.fetch_sub(1, Relaxed);
                }
                return guard;
            }
            attempt = attempt.saturating_add(1);
        }
    }
}
