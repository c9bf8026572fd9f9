//! How a buffer keeps its heap alive.
//!
//! An `Arc` in each buffer would add an atomic read-modify-write to every allocation and free. Buffers are
//! counted under the lock that they take anyway, and hold one `Arc` between them.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::heap::Shared;
use crate::lock::Guard;
use crate::state::State;

/// The tethers of one heap.
#[derive(Default)]
pub(crate) struct Tethers {
    count: u64,
    /// Set while `count` is not 0.
    heap: Option<Arc<Shared>>,
}

impl Tethers {
    #[cold]
    fn hold(&mut self, heap: &Arc<Shared>) {
        self.heap = Some(heap.clone());
    }
}

/// A value that keeps its heap alive, and is handed to the heap's books when it is dropped.
pub(crate) struct Tether<T: Returnable> {
    heap: NonNull<Shared>,
    pub value: T,
}

pub(crate) trait Returnable {
    fn give_back(&mut self, state: &mut State);
}

// SAFETY: the pointer stands for an `Arc<Shared>`, and `Shared` is `Send` and `Sync`, as asserted below.
unsafe impl<T: Returnable + Send> Send for Tether<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Returnable + Sync> Sync for Tether<T> {}
const _: fn(&Arc<Shared>) -> &(dyn Send + Sync) = |heap| heap;

/// A locked heap, to which a value from its books can be tied.
pub(crate) struct Locked<'a> {
    heap: &'a Arc<Shared>,
    pub state: Guard<'a, State>,
}

impl<'a> Locked<'a> {
    #[inline(always)]
    pub fn new(heap: &'a Arc<Shared>) -> Self {
        Self { heap, state: heap.lock() }
    }

    pub fn shared(&self) -> &'a Shared {
        self.heap
    }

    /// Runs `work` without the lock.
    pub fn unlocked<R>(self, work: impl FnOnce() -> R) -> (Self, R) {
        drop(self.state);
        let result = work();
        (Self::new(self.heap), result)
    }

    #[inline(always)]
    pub fn tie<T: Returnable>(mut self, value: T) -> Tether<T> {
        let tethers = &mut self.state.tethers;
        if tethers.count == 0 {
            tethers.hold(self.heap);
        }
        tethers.count += 1;
        Tether { heap: NonNull::from(&**self.heap), value }
    }
}

impl<T: Returnable> Tether<T> {
    #[inline(always)]
    pub fn heap(&self) -> &Shared {
        // SAFETY: this tether is counted, so `Tethers::heap` keeps the heap alive.
        unsafe { self.heap.as_ref() }
    }
}

impl<T: Returnable> Drop for Tether<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this tether is counted until the lock is held. Whoever drops the last takes the lock after
        // this guard's unlock, which is its last access.
        let mut state: Guard<'_, State> = unsafe { self.heap.as_ref() }.lock();
        self.value.give_back(&mut state);
        state.tethers.count -= 1;
        if state.tethers.count == 0 {
            let heap = state.tethers.heap.take();
            drop(state);
            drop(heap);
        }
    }
}
