//! Holding the heap's lock: taking it, letting go of it for a while, and what a panic under it does.

use std::ops::{Deref, DerefMut};
use std::thread;

use devheap_backend::BackendError;
use devheap_core::{Class, Extent};
use smallvec::SmallVec;

use super::{Shared, State};
use crate::space::ArenaId;
use crate::sync::StateGuard;
use crate::types::{Error, Result};

/// A long loop lets go of the lock after this many steps, each of about a tenth of a microsecond.
const STEPS_PER_HOLD: usize = 2048;

const HELD: &str = "the lock is let go only inside `unlocked`";

pub(crate) struct Locked<'a> {
    shared: &'a Shared,
    guard: Option<StateGuard<'a, State>>,
    /// A buffer may be dropped while its owner unwinds. That is no panic of the heap's.
    was_panicking: bool,
    steps: usize,
}

impl Shared {
    /// Fails in a forked child, where a thread that no longer exists may hold the lock, and after a panic under it.
    #[inline]
    pub fn lock(&self) -> Result<Locked<'_>> {
        if self.device().has_forked() {
            return Err(BackendError::Forked.into());
        }
        let heap = Locked::from_guard(self, self.state.lock());
        heap.ensure_sound().map(|()| heap)
    }
}

impl<'a> Locked<'a> {
    #[inline]
    pub(super) fn from_guard(shared: &'a Shared, guard: StateGuard<'a, State>) -> Self {
        Self { shared, guard: Some(guard), was_panicking: thread::panicking(), steps: 0 }
    }

    pub(super) fn into_guard(mut self) -> StateGuard<'a, State> {
        self.guard.take().expect(HELD)
    }

    pub(super) fn shared(&self) -> &'a Shared {
        self.shared
    }

    /// Runs `work` without the lock. If it panics, the heap is none the worse.
    pub(super) fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> Result<T> {
        self.guard = None;
        let result = work();
        (self.guard, self.steps) = (Some(self.shared.state.lock()), 0);
        self.ensure_sound().map(|()| result)
    }

    /// Counts the steps of a long loop, and lets other threads have the lock if it is time. Returns whether they
    /// changed any block or hole.
    #[inline]
    pub(super) fn pace(&mut self, steps: usize) -> Result<bool> {
        self.steps += steps;
        if self.steps < STEPS_PER_HOLD { Ok(false) } else { self.pause() }
    }

    #[cold]
    fn pause(&mut self) -> Result<bool> {
        let (shared, version) = (self.shared, self.version());
        self.unlocked(|| shared.state.let_waiters_in())?;
        Ok(self.version() != version)
    }

    /// Visits an arena's blocks and holes, with pauses. Returns whether other threads changed any meanwhile, in which
    /// case it may have missed those.
    pub(super) fn scan(&mut self, arena: ArenaId, mut visit: impl FnMut(&mut State, Extent)) -> Result<bool> {
        let (mut number, mut was_disturbed) = (0, false);
        while number < self.space[arena].fit().number_limit() {
            if let Some(extent) = self.space[arena].fit().numbered(number) {
                visit(self, extent);
            }
            number += 1;
            was_disturbed |= self.pace(1)?;
        }
        Ok(was_disturbed)
    }

    /// As [`Self::scan`], for the holes of these classes. `visit` may move a hole to a class that is not among them.
    pub(super) fn scan_holes(
        &mut self,
        arena: ArenaId,
        classes: &[Class],
        mut visit: impl FnMut(&mut State, Extent),
    ) -> Result<bool> {
        let fit = self.space[arena].fit();
        if fit.is_indexed() {
            let mut few = SmallVec::<[Extent; 16]>::new();
            for &class in classes {
                for hole in fit.holes(class, 0).take(STEPS_PER_HOLD - few.len()) {
                    few.push(hole);
                }
            }
            if few.len() < STEPS_PER_HOLD {
                few.iter().for_each(|&hole| visit(self, hole));
                return self.pace(2 * few.len());
            }
        }
        self.scan(arena, |state, extent| {
            if extent.class.is_some_and(|class| classes.contains(&class)) {
                visit(state, extent);
            }
        })
    }

    #[inline]
    pub(super) fn ensure_sound(&self) -> Result<()> {
        if self.is_poisoned { Err(poisoned()) } else { Ok(()) }
    }

    /// Whether this thread has begun to panic since it took the lock.
    #[inline]
    pub(super) fn has_panicked(&self) -> bool {
        !self.was_panicking && thread::panicking()
    }

    /// Takes the lock again, after a panic in [`Self::unlocked`].
    pub(super) fn relock(&mut self) {
        self.guard.get_or_insert_with(|| self.shared.state.lock());
    }
}

#[cold]
fn poisoned() -> Error {
    Error::Inconsistent("a panic left a change half made".into())
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_panicked() {
            self.guard.iter_mut().for_each(|state| state.poison());
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.guard.as_ref().expect(HELD)
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_mut().expect(HELD)
    }
}
