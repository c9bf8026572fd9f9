//! The standard library's locks, without their poisoning.
//!
//! These are for data that no panic can leave half changed. Drops take such locks too, and must not panic.

use std::sync::{LockResult, Mutex, MutexGuard, PoisonError};

/// Locks a mutex, even if a thread has panicked under it.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    ignore_poison(mutex.lock())
}

/// The same for any other call of a `Mutex`, an `RwLock` or a `Condvar`.
#[inline]
pub fn ignore_poison<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}
