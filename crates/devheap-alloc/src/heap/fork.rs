//! Keeps a heap working in a forked child, on a device that allows it.

use std::sync::Arc;

use devheap_backend::internal::{HeldAcrossFork, LockRank, hold_across_fork};

use super::Shared;

impl Shared {
    pub fn watch_forks(self: &Arc<Self>) {
        if self.device().info().survives_fork {
            hold_across_fork(LockRank::Heap, Arc::downgrade(self) as _);
        }
    }
}

impl HeldAcrossFork for Shared {
    fn hold(&self) {
        std::mem::forget((self.backing.lock(), self.state.lock()));
    }

    unsafe fn release(&self, is_child: bool) {
        // SAFETY: `hold` forgot both guards.
        unsafe {
            self.state.force_unlock();
            self.backing.force_unlock();
        }
        if is_child {
            self.device().go_on_in_child();
            let mut state = self.state.lock();
            state.events.disown();
            state.refresh_fast_paths();
        }
    }
}
