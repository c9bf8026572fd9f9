//! How a buffer holds its block and keeps its heap alive.
//!
//! An `Arc` in each buffer would add an atomic read-modify-write to every allocation and free. Buffers are
//! counted under the lock that they take anyway, and hold one `Arc` between them.
//!
//! The warm path's two calls take and return small values, which travel in registers. The handle is put
//! together and taken apart in the caller's code.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::Result;
use crate::heap::Shared;
use crate::lock::Guard;
use crate::state::{Lease, PackedLease, Slot, State};

/// The tethers of one heap.
#[derive(Default)]
pub(crate) struct Tethers {
    count: u64,
    /// Set while `count` is not 0.
    heap: Option<Arc<Shared>>,
}

impl Tethers {
    #[inline(always)]
    fn add(&mut self, heap: &Arc<Shared>) {
        if self.count == 0 {
            self.hold(heap);
        }
        self.count += 1;
    }

    #[cold]
    fn hold(&mut self, heap: &Arc<Shared>) {
        self.heap = Some(heap.clone());
    }
}

/// A live block, which goes back to its heap on drop.
pub(crate) struct Tether {
    heap: NonNull<Shared>,
    /// `None` if the length is 0.
    lease: Option<Lease>,
    len: u64,
}

// SAFETY: the pointer stands for an `Arc<Shared>`, which is `Send` and `Sync`, as asserted below.
unsafe impl Send for Tether {}
// SAFETY: as for `Send`.
unsafe impl Sync for Tether {}
const _: fn(&Arc<Shared>) -> &(dyn Send + Sync) = |heap| heap;

impl Tether {
    /// Allocates on the warm path, if that can serve the request.
    #[inline(always)]
    pub fn take(heap: &Arc<Shared>, slot: Slot, len: u64) -> Option<Self> {
        let lease = take_counted(heap, slot, len)?;
        Some(Self { heap: NonNull::from(&**heap), lease: Some(lease.unpack()), len })
    }

    #[inline(always)]
    pub fn heap(&self) -> &Shared {
        // SAFETY: this tether is counted, so `Tethers::heap` keeps the heap alive.
        unsafe { self.heap.as_ref() }
    }

    #[inline(always)]
    pub fn lease(&self) -> Option<&Lease> {
        self.lease.as_ref()
    }

    pub fn set_len(&mut self, len: u64) {
        self.len = len;
    }

    #[inline(always)]
    pub fn len(&self) -> u64 {
        self.len
    }
}

#[inline(never)]
fn take_counted(heap: &Arc<Shared>, slot: Slot, len: u64) -> Option<PackedLease> {
    if !heap.driver.is_alive() {
        return None;
    }
    let state = &mut *heap.lock_unforked();
    let lease = state.take(slot, len)?;
    state.tethers.add(heap);
    Some(lease)
}

impl Drop for Tether {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the tether is counted, and is never used again.
        unsafe { untie(self.heap, self.lease.take().map(Lease::pack), self.len) }
    }
}

/// # Safety
///
/// The arguments are those of a counted tether, which this ends.
#[inline(never)]
unsafe fn untie(heap: NonNull<Shared>, lease: Option<PackedLease>, len: u64) {
    // SAFETY: the tether is counted until the lock is held. Whoever ends the last one takes the lock after
    // this guard's unlock, which is this function's last access unless it ends the last one itself.
    let Ok(mut state) = unsafe { heap.as_ref() }.lock() else { return };
    if lease.is_some_and(|lease| state.give_back(lease.unpack(), len)) {
        // SAFETY: the tether is still counted.
        state = deliver(unsafe { heap.as_ref() }, state);
    }
    state.tethers.count -= 1;
    if state.tethers.count == 0 {
        let heap = state.tethers.heap.take();
        drop(state);
        drop(heap);
    }
}

#[cold]
fn deliver<'a>(heap: &'a Shared, state: Guard<'a, State>) -> Guard<'a, State> {
    heap.unlock_and_deliver(state);
    heap.lock_unforked()
}

/// A locked heap, on the way to a [`Tether`].
pub(crate) struct Locked<'a> {
    heap: &'a Arc<Shared>,
    pub state: Guard<'a, State>,
}

impl<'a> Locked<'a> {
    pub fn new(heap: &'a Arc<Shared>) -> Result<Self> {
        Ok(Self { heap, state: heap.lock()? })
    }

    pub fn shared(&self) -> &'a Shared {
        self.heap
    }

    pub fn unlock_and_deliver(self) {
        self.heap.unlock_and_deliver(self.state);
    }

    /// Runs `work` without the lock.
    pub fn unlocked<R>(self, work: impl FnOnce() -> R) -> (Self, R) {
        drop(self.state);
        let result = work();
        (Self { heap: self.heap, state: self.heap.lock_unforked() }, result)
    }

    /// Gives a live block of this heap its owner.
    pub fn tie(&mut self, lease: Option<Lease>, len: u64) -> Tether {
        self.state.tethers.add(self.heap);
        Tether { heap: NonNull::from(&**self.heap), lease, len }
    }
}
