//! The user's own ways of freeing memory, which recovery calls on.

use std::fmt;
use std::sync::Arc;

use crate::heap::{Reclaim, ReclaimScope, Shared};
use crate::{Heap, Result};

impl Heap {
    /// Registers a way to free memory, such as emptying a cache or offloading.
    ///
    /// When nothing else helps a request, the reclaimers are called in order with about how many bytes it lacks,
    /// on the thread that asked and with no lock held. Each is called again for as long as it frees something.
    /// For a pool that is at its limit, only that pool's buffers count.
    pub fn add_reclaimer(&self, reclaim: impl Fn(u64) + Send + Sync + 'static) -> Result<Reclaimer> {
        self.register(Arc::new(reclaim), ReclaimScope::Anything)
    }

    /// As [`Self::add_reclaimer`], for one that frees no buffer of any [`Pool`](crate::Pool) or
    /// [`GraphPool`](crate::GraphPool). It is not called for a pool that is at its limit, nor for a request inside a capture.
    pub fn add_reclaimer_outside_pools(
        &self,
        reclaim: impl Fn(u64) + Send + Sync + 'static,
    ) -> Result<Reclaimer> {
        self.register(Arc::new(reclaim), ReclaimScope::NothingInPools)
    }

    fn register(&self, reclaim: Reclaim, scope: ReclaimScope) -> Result<Reclaimer> {
        self.shared.lock()?.add_reclaimer(&reclaim, scope);
        Ok(Reclaimer { shared: self.shared.clone(), reclaim })
    }
}

/// Keeps a reclaimer registered. Another thread's request that is under way may still call it after this is dropped.
#[must_use = "the reclaimer is removed when this is dropped"]
pub struct Reclaimer {
    shared: Arc<Shared>,
    /// Outlives the heap's copy, so that what it owns is never dropped under the lock.
    reclaim: Reclaim,
}

impl Drop for Reclaimer {
    fn drop(&mut self) {
        if let Ok(mut heap) = self.shared.lock() {
            heap.remove_reclaimer(&self.reclaim);
        }
    }
}

impl fmt::Debug for Reclaimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reclaimer").finish_non_exhaustive()
    }
}
