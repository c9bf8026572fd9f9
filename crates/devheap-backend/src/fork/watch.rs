//! The handlers that run around `fork`, and the count of forks that they keep.

use std::sync::Weak;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::held::{self, HeldAcrossFork, LockRank};
use crate::{BackendError, Result};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

static IS_WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn before_fork() {
    held::hold_all();
}

extern "C" fn in_parent() {
    held::release_all(false);
}

extern "C" fn in_child() {
    // Counted once, even if racing threads have registered this twice.
    if !held::are_released() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }
    held::release_all(true);
}

/// Holds the owner's lock across every fork, for as long as the owner lives.
pub fn hold_across_fork(rank: LockRank, owner: Weak<dyn HeldAcrossFork>) {
    watch_forks();
    held::register(rank, owner);
}

fn watch_forks() {
    // Not a `Once`, which a child could inherit half done.
    if !IS_WATCHING.load(Ordering::Acquire) {
        // SAFETY: in the child, the handlers touch only atomics and what they locked before the fork.
        let code = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        IS_WATCHING.fetch_or(code == 0, Ordering::Release);
    }
}

/// Tells whether this process is a fork of the one that made the watch.
///
/// A forked child has its parent's handles but not the driver's threads or state, and any lock may have been
/// held at the fork. So it must ask before it touches either.
#[derive(Clone, Copy, Debug)]
pub struct ForkWatch {
    generation: u32,
}

impl ForkWatch {
    /// Starts watching from this process.
    pub fn new() -> Self {
        watch_forks();
        Self { generation: GENERATION.load(Ordering::Relaxed) }
    }

    /// How many forks lie between the first process and this one.
    #[doc(hidden)]
    #[inline(always)]
    pub fn generation() -> u32 {
        GENERATION.load(Ordering::Relaxed)
    }

    /// Whether this is a child. It costs one load.
    #[inline(always)]
    pub fn has_forked(&self) -> bool {
        GENERATION.load(Ordering::Relaxed) != self.generation
    }

    /// Fails with [`BackendError::Forked`] in a child.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.has_forked() { Err(BackendError::Forked) } else { Ok(()) }
    }
}

impl Default for ForkWatch {
    fn default() -> Self {
        Self::new()
    }
}
