//! The user's own ways of freeing memory, which recovery calls on.

use std::fmt;
use std::sync::Arc;

use crate::heap::Shared;
use crate::lock::{ThreadId, current_thread};
use crate::{Heap, Result};

pub(crate) type Reclaim = Arc<dyn Fn(u64) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Reclaimers {
    /// With rising numbers.
    all: Vec<(u64, Reclaim)>,
    added: u64,
    /// The threads that are inside a reclaimer, and the bytes that each has freed, less those that it allocated.
    busy: Vec<(ThreadId, i128)>,
}

impl Reclaimers {
    /// The first with at least this number. A reclaimer that allocates does not set off reclaimers again.
    pub fn next_from(&self, number: u64) -> Option<(u64, Reclaim)> {
        let next = self.all.iter().find(|reclaimer| reclaimer.0 >= number)?;
        self.busy.iter().all(|busy| busy.0 != current_thread().id()).then(|| next.clone())
    }

    pub fn are_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Counts bytes that this thread has freed.
    pub fn note_change(&mut self, freed: i128) {
        self.busy.iter_mut().filter(|busy| busy.0 == current_thread().id()).for_each(|busy| busy.1 += freed);
    }
}

/// Calls a reclaimer, with no lock held, and says whether it freed anything.
pub(crate) fn call(shared: &Shared, reclaim: &Reclaim, bytes: u64) -> bool {
    struct Busy<'a>(&'a Shared);

    impl Drop for Busy<'_> {
        fn drop(&mut self) {
            let state = &mut *self.0.lock_unforked();
            state.reclaimers.busy.retain(|busy| busy.0 != current_thread().id());
            state.refresh_timelines();
        }
    }

    let thread = current_thread().id();
    let mut state = shared.lock_unforked();
    state.reclaimers.busy.push((thread, 0));
    state.refresh_timelines();
    drop(state);
    let _busy = Busy(shared);
    reclaim(bytes);
    shared.lock_unforked().reclaimers.busy.iter().any(|busy| busy.0 == thread && busy.1 > 0)
}

impl Heap {
    /// Registers a way to free memory, such as emptying a cache or offloading.
    ///
    /// When nothing else helps a request, the reclaimers are called in order with about how many bytes it lacks,
    /// on the thread that asked and with no lock held. Each is called again for as long as it frees something.
    pub fn add_reclaimer(&self, reclaim: impl Fn(u64) + Send + Sync + 'static) -> Result<Reclaimer> {
        let reclaim: Reclaim = Arc::new(reclaim);
        let reclaimers = &mut self.shared.lock()?.reclaimers;
        reclaimers.all.push((reclaimers.added, reclaim.clone()));
        reclaimers.added += 1;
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
            state.reclaimers.all.retain(|(_, other)| !Arc::ptr_eq(other, &self.reclaim));
        }
    }
}

impl fmt::Debug for Reclaimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reclaimer").finish_non_exhaustive()
    }
}
