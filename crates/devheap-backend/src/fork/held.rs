//! Locks that are taken around every `fork`, so that the child finds what they guard whole and unlocked.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crate::poison::lock;

/// The owner of such a lock.
pub trait HeldAcrossFork: Send + Sync {
    /// Takes the lock, and keeps it.
    fn hold(&self);

    /// Gives the lock up, in the parent or in the child.
    ///
    /// # Safety
    ///
    /// It ends one call of [`Self::hold`] by this thread.
    unsafe fn release(&self, is_child: bool);
}

/// The order in which threads take these locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LockRank {
    /// A table of buffers, under whose lock a heap may be called.
    Table,
    /// A heap.
    Heap,
}

type Owners = Vec<(LockRank, Weak<dyn HeldAcrossFork>)>;
type Held = (MutexGuard<'static, Owners>, Vec<Arc<dyn HeldAcrossFork>>);

static OWNERS: Mutex<Owners> = Mutex::new(Vec::new());

thread_local! {
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

pub(super) fn register(rank: LockRank, owner: Weak<dyn HeldAcrossFork>) {
    let mut owners = lock(&OWNERS);
    owners.retain(|(_, owner)| owner.strong_count() > 0);
    let at = owners.partition_point(|&(other, _)| other <= rank);
    owners.insert(at, (rank, owner));
}

/// Threads that race to watch forks may register this twice, so a second call does nothing.
pub(super) fn hold_all() {
    _ = HELD.try_with(|held| {
        held.borrow_mut().get_or_insert_with(|| {
            let owners = lock(&OWNERS);
            let alive: Vec<_> = owners.iter().filter_map(|(_, owner)| owner.upgrade()).collect();
            alive.iter().for_each(|owner| owner.hold());
            (owners, alive)
        });
    });
}

pub(super) fn are_released() -> bool {
    HELD.try_with(|held| held.borrow().is_none()).unwrap_or(false)
}

pub(super) fn release_all(is_child: bool) {
    let Ok(Some((owners, alive))) = HELD.try_with(RefCell::take) else { return };
    // SAFETY: `hold_all` held each of these, on this thread.
    alive.iter().rev().for_each(|owner| unsafe { owner.release(is_child) });
    drop(owners);
}
