//! Limits that Vulkan makes the application's duty, and that drivers need not enforce.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use devheap_backend::{BackendError, Result};

/// What is left of a count, or of a number of bytes. Clones are the same quota.
#[derive(Clone, Debug)]
pub(crate) struct Quota(Arc<AtomicU64>);

impl Quota {
    pub fn new(limit: u64) -> Self {
        Self(Arc::new(AtomicU64::new(limit)))
    }

    pub fn left(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    pub fn take(&self, amount: u64) -> Result<Share> {
        let taken = self.0.fetch_update(Ordering::AcqRel, Ordering::Acquire, |left| left.checked_sub(amount));
        taken.map(|_| Share { quota: self.clone(), amount }).map_err(|_| BackendError::OutOfMemory)
    }
}

/// Part of a quota, given back on drop.
#[derive(Debug)]
pub(crate) struct Share {
    quota: Quota,
    amount: u64,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.quota.0.fetch_add(self.amount, Ordering::AcqRel);
    }
}
