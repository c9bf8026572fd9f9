//! A mutex that a forked child is refused, since a thread of its parent may have held it.

use std::sync::{Mutex, MutexGuard, PoisonError};

use devheap::backend::ForkWatch;

use crate::error::Outcome;

#[derive(Debug, Default)]
pub(crate) struct Lock<T> {
    mutex: Mutex<T>,
    fork: ForkWatch,
}

impl<T> Lock<T> {
    /// Nothing in this crate leaves locked data half changed, so a panic poisons none.
    pub fn lock(&self) -> Outcome<MutexGuard<'_, T>> {
        self.fork.check()?;
        Ok(self.mutex.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
