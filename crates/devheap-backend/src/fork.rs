use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::{BackendError, Result};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
static IS_WATCHING: AtomicBool = AtomicBool::new(false);

extern "C" fn count_fork() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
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
        // Not a `Once`, which a child could inherit half done. Racing threads only count a fork twice.
        if !IS_WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only adds to an atomic, which is allowed in a forked child.
            let is_registered = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) } == 0;
            IS_WATCHING.store(is_registered, Ordering::Release);
        }
        Self { generation: GENERATION.load(Ordering::Relaxed) }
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
