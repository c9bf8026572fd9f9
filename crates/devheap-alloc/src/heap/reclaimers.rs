//! The user's own ways of freeing memory, and the calls of them that are under way.

use std::sync::Arc;

use crate::sync::{ThreadId, current_thread};
use crate::types::PoolId;

pub(crate) type Reclaim = Arc<dyn Fn(u64) + Send + Sync>;

/// What a reclaimer can free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReclaimScope {
    Anything,
    /// So it is of no help to a pool that is at its limit, nor to a capture.
    NothingInPools,
}

/// A call of a reclaimer that is under way.
struct Call {
    thread: ThreadId,
    /// Set if only the buffers of this pool count.
    pool: Option<PoolId>,
    /// The bytes that it has freed, less those that it has allocated.
    freed: i128,
}

#[derive(Default)]
pub(super) struct Reclaimers {
    /// With rising numbers.
    all: Vec<(u64, ReclaimScope, Reclaim)>,
    added: u64,
    running: Vec<Call>,
}

impl Reclaimers {
    pub fn add(&mut self, reclaim: &Reclaim, scope: ReclaimScope) {
        self.all.push((self.added, scope, reclaim.clone()));
        self.added += 1;
    }

    pub fn remove(&mut self, reclaim: &Reclaim) {
        self.all.retain(|(.., other)| !Arc::ptr_eq(other, reclaim));
    }

    /// Counts what this thread frees from now on: in `pool`, if there is one.
    pub fn begin_call(&mut self, pool: Option<PoolId>) {
        self.running.push(Call { thread: current_thread().id(), pool, freed: 0 });
    }

    /// Returns whether the call has freed anything.
    pub fn end_call(&mut self) -> bool {
        let mut ended = self.running.extract_if(.., |call| call.thread == current_thread().id());
        ended.next().is_some_and(|call| call.freed > 0)
    }

    pub fn are_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Counts bytes that this thread has freed.
    pub fn count_freed(&mut self, bytes: i128, pool: Option<PoolId>) {
        let counts = |call: &&mut Call| {
            call.thread == current_thread().id() && (call.pool.is_none() || call.pool == pool)
        };
        self.running.iter_mut().filter(counts).for_each(|call| call.freed += bytes);
    }

    /// The first with at least this number that could help. A reclaimer that allocates does not set off reclaimers again.
    pub fn next_from(&self, number: u64, is_for_a_pool: bool) -> Option<(u64, Reclaim)> {
        let could_help = |scope| !is_for_a_pool || scope == ReclaimScope::Anything;
        let (number, _, reclaim) = self.all.iter().find(|it| it.0 >= number && could_help(it.1))?;
        self.running
            .iter()
            .all(|call| call.thread != current_thread().id())
            .then(|| (*number, reclaim.clone()))
    }
}
