//! The user's own ways of freeing memory, which recovery calls on.

use std::fmt;
use std::sync::Arc;

use crate::heap::Shared;
use crate::lock::{ThreadId, current_thread};
use crate::{Heap, Result};

pub(crate) type Reclaim = Arc<dyn Fn(u64) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Reclaimers {
    all: Vec<Reclaim>,
    /// The threads that are inside a reclaimer.
    busy: Vec<ThreadId>,
}

impl Reclaimers {
    /// Those that this thread may call. A reclaimer that allocates does not set off reclaimers again.
    pub fn callable(&self) -> Vec<Reclaim> {
        if self.all.is_empty() || self.busy.contains(&current_thread().id()) {
            Vec::new()
        } else {
            self.all.clone()
        }
    }
}

/// Calls a reclaimer, with no lock held.
pub(crate) fn call(shared: &Shared, reclaim: &Reclaim, bytes: u64) {
    struct Busy<'a>(&'a Shared);

    impl Drop for Busy<'_> {
        fn drop(&mut self) {
            self.0.lock_unforked().reclaimers.busy.retain(|&thread| thread != current_thread().id());
        }
    }

    shared.lock_unforked().reclaimers.busy.push(current_thread().id());
    let _busy = Busy(shared);
    reclaim(bytes);
}

impl Heap {
    /// Registers a way to free memory, such as emptying a cache or offloading.
    ///
    /// When nothing else helps a request, the reclaimers are called in order with about how many bytes it lacks,
    /// on the thread that asked and with no lock held. Each is called again for as long as it frees something.
    pub fn add_reclaimer(&self, reclaim: impl Fn(u64) + Send + Sync + 'static) -> Result<Reclaimer> {
        let reclaim: Reclaim = Arc::new(reclaim);
        self.shared.lock()?.reclaimers.all.push(reclaim.clone());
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
        if let Ok(mut state) = self.shared.lock() {
            state.reclaimers.all.retain(|other| !Arc::ptr_eq(other, &self.reclaim));
        }
    }
}

impl fmt::Debug for Reclaimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reclaimer").finish_non_exhaustive()
    }
}
