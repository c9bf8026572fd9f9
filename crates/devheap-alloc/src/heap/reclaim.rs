//! Calling the user's reclaimers.

use super::reclaimers::{Reclaim, ReclaimScope};
use super::{Locked, Shared, State};
use crate::types::{PoolId, Result};

impl State {
    pub fn add_reclaimer(&mut self, reclaim: &Reclaim, scope: ReclaimScope) {
        self.reclaimers.add(reclaim, scope);
    }

    pub fn remove_reclaimer(&mut self, reclaim: &Reclaim) {
        self.reclaimers.remove(reclaim);
    }
}

/// Ends the call of a reclaimer, also if that panics.
struct Running<'a> {
    shared: &'a Shared,
    has_freed: &'a mut bool,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        *self.has_freed = state.reclaimers.end_call();
        state.refresh_fast_paths();
    }
}

impl Locked<'_> {
    /// Calls a reclaimer without the lock, and says whether it freed anything: in `pool`, if there is one.
    pub(super) fn call_reclaimer(
        &mut self,
        reclaim: Reclaim,
        bytes: u64,
        pool: Option<PoolId>,
    ) -> Result<bool> {
        self.reclaimers.begin_call(pool);
        self.refresh_fast_paths();
        let (shared, mut has_freed) = (self.shared(), false);
        self.unlocked(|| {
            let _running = Running { shared, has_freed: &mut has_freed };
            // This may be the last copy, which must not be dropped under the lock.
            let reclaim = reclaim;
            reclaim(bytes);
        })?;
        Ok(has_freed)
    }
}
