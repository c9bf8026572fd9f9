//! A lock for the tables that a forked child goes on using.

use std::fmt;
use std::sync::Arc;

use super::held::{HeldAcrossFork, LockRank};
use super::watch::hold_across_fork;
use crate::lock::{Guard, Lock};

/// A [`Lock`] that is held across every `fork`, so that the child finds it open and its data whole.
///
/// Its holder may call a heap, but must not take another of these.
pub struct ForkSafeLock<T>(Arc<Shared<T>>);

struct Shared<T> {
    lock: Lock<T>,
    in_child: fn(&mut T),
}

impl<T: Send + 'static> ForkSafeLock<T> {
    /// An open lock. In a child, `in_child` is given the data before `fork` returns.
    pub fn new(value: T, in_child: fn(&mut T)) -> Self {
        let shared = Arc::new(Shared { lock: Lock::new(value), in_child });
        hold_across_fork(LockRank::Table, Arc::downgrade(&shared) as _);
        Self(shared)
    }

    /// Blocks until the lock is this thread's.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.0.lock.lock()
    }
}

impl<T: Send> HeldAcrossFork for Shared<T> {
    fn hold(&self) {
        std::mem::forget(self.lock.lock());
    }

    unsafe fn release(&self, is_child: bool) {
        // SAFETY: `hold` forgot its guard.
        unsafe { self.lock.force_unlock() };
        if is_child {
            (self.in_child)(&mut self.lock.lock());
        }
    }
}

impl<T> fmt::Debug for ForkSafeLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForkSafeLock").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use super::*;

    #[test]
    fn a_child_finds_the_data_whole_and_only_the_child_changes_it() {
        let pair = ForkSafeLock::new((0, 0, "parent"), |pair| pair.2 = "child");
        let is_done = AtomicBool::new(false);
        let fork = || {
            let mut status = -1;
            // SAFETY: the child only takes the lock and exits. The alarm ends it if it finds the lock held.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(60);
                    let (first, second, owner) = *pair.lock();
                    libc::_exit(i32::from(first != second || owner != "child"));
                }
                libc::waitpid(child, &mut status, 0);
            }
            status
        };
        let first_failure = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    let mut pair = pair.lock();
                    pair.0 += 1_u64;
                    std::thread::yield_now();
                    pair.1 += 1_u64;
                    drop(pair);
                    std::thread::yield_now();
                }
            });
            let first_failure = (0..50).map(|_| fork()).find(|&status| status != 0);
            is_done.store(true, Relaxed);
            first_failure
        });
        assert_eq!((first_failure, pair.lock().2), (None, "parent"));
    }
}
