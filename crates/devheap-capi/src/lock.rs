//! A mutex that a forked child is refused, since a thread of its parent may have held it.

use std::mem;
use std::sync::{Mutex, MutexGuard};

use devheap::backend::ForkWatch;
use devheap::backend::internal::lock;

use crate::error::Outcome;

#[derive(Debug, Default)]
pub(crate) struct Lock<T: Default> {
    mutex: Mutex<T>,
    fork: ForkWatch,
}

impl<T: Default> Lock<T> {
    pub fn lock(&self) -> Outcome<MutexGuard<'_, T>> {
        self.fork.check()?;
        Ok(lock(&self.mutex))
    }
}

impl<T: Default> Drop for Lock<T> {
    /// A child leaks the data, which may be half changed.
    fn drop(&mut self) {
        if self.fork.has_forked() {
            mem::forget(mem::take(&mut self.mutex));
        }
    }
}
