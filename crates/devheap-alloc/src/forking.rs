//! Keeps a heap working in a forked child, on a device that allows it.

use std::sync::Arc;

use devheap_backend::internal::{HeldAcrossFork, LockRank, hold_across_fork};

use crate::heap::Shared;

impl Shared {
    pub(crate) fn survive_forks(self: &Arc<Self>) {
        hold_across_fork(LockRank::Heap, Arc::downgrade(self) as _);
    }
}

impl HeldAcrossFork for Shared {
    fn hold(&self) {
        std::mem::forget(self.lock_unforked());
    }

    unsafe fn release(&self, is_child: bool) {
        // SAFETY: `hold` forgot its guard.
        unsafe { self.state.force_unlock() };
        if is_child {
            self.driver.go_on_in_child();
            let mut state = self.lock_unforked();
            state.stop_recording();
            state.outbox.disown();
        }
    }
}
