//! Handles that can be checked.
//!
//! To C a handle is a pointer, which keeps the kinds apart. In truth it is a serial number that is never used
//! again, and whose low bits name a slot of a table. Looking one up takes no lock and follows nothing that the
//! caller gave, so a destroyed or made-up handle is an error.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::error::{Failure, Outcome, failure, invalid};
use crate::{DEVHEAP_ERROR_IN_USE, DEVHEAP_ERROR_UNSUPPORTED};

const SLOTS: usize = 1 << 14;

/// Shared by all kinds, and started far from any address or small integer.
static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(0xD << (usize::BITS - 4));

pub(crate) struct Table<T>([Slot<T>; SLOTS]);

/// Claimed by setting `object`, and published by setting `serial`.
struct Slot<T> {
    serial: AtomicUsize,
    object: AtomicPtr<T>,
}

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self([const { Slot { serial: AtomicUsize::new(0), object: AtomicPtr::new(ptr::null_mut()) } }; SLOTS])
    }
}

/// What C holds handles to. Objects that depend on it hold clones of its `Arc`.
pub(crate) trait Object: Send + Sync + Sized + 'static {
    const KIND: &str;
    /// What to do about the other objects that keep it from being destroyed.
    const IN_USE: &str;

    fn table() -> &'static Table<Self>;

    fn into_handle(self) -> Outcome<*mut Self> {
        let object = Arc::new(self);
        for _ in 0..SLOTS {
            let serial = NEXT_SERIAL.fetch_add(1, Relaxed);
            let (slot, pointer) = (&Self::table().0[serial % SLOTS], Arc::as_ptr(&object).cast_mut());
            if slot.object.compare_exchange(ptr::null_mut(), pointer, AcqRel, Relaxed).is_ok() {
                std::mem::forget(object);
                slot.serial.store(serial, Release);
                return Ok(ptr::without_provenance_mut(serial));
            }
        }
        let message = format!("a process has at most {SLOTS} {}s at one time", Self::KIND);
        Err(failure(DEVHEAP_ERROR_UNSUPPORTED, message))
    }

    /// Lends the table's own reference, which leaves the count alone.
    ///
    /// # Safety
    ///
    /// The object is not destroyed while the result is in use.
    #[inline(always)]
    unsafe fn find(handle: *mut Self) -> Outcome<ManuallyDrop<Arc<Self>>> {
        let slot = &Self::table().0[handle.addr() % SLOTS];
        if handle.is_null() || slot.serial.load(Acquire) != handle.addr() {
            return Err(unknown(Self::KIND, handle.addr()));
        }
        // SAFETY: a published slot owns one count of this `Arc`, until it is destroyed.
        Ok(ManuallyDrop::new(unsafe { Arc::from_raw(slot.object.load(Relaxed)) }))
    }

    /// # Safety
    ///
    /// No other thread is using the object.
    unsafe fn destroy(handle: *mut Self) -> Outcome {
        // SAFETY: the caller's promise.
        let object = unsafe { Self::find(handle) }?;
        if Arc::strong_count(&object) > 1 {
            return Err(failure(DEVHEAP_ERROR_IN_USE, Self::IN_USE));
        }
        let slot = &Self::table().0[handle.addr() % SLOTS];
        slot.serial.store(0, Relaxed);
        slot.object.store(ptr::null_mut(), Release);
        drop(ManuallyDrop::into_inner(object));
        Ok(())
    }
}

#[cold]
fn unknown(kind: &str, handle: usize) -> Box<Failure> {
    match handle {
        0 => invalid(format_args!("the {kind} is null")),
        _ => invalid(format_args!("{handle:#x} is no {kind}, or one that has been destroyed")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Object for usize {
        const KIND: &str = "number";
        const IN_USE: &str = "";

        fn table() -> &'static Table<Self> {
            static TABLE: Table<usize> = Table::new();
            &TABLE
        }
    }

    #[test]
    fn a_full_table_refuses_until_a_slot_is_free_and_old_handles_stay_dead() {
        let handles: Vec<_> = (0..SLOTS).map(|number| number.into_handle().unwrap()).collect();
        assert!(SLOTS.into_handle().is_err());
        // SAFETY: no other thread has these handles.
        unsafe {
            usize::destroy(handles[7]).unwrap();
            assert_eq!(**usize::find(SLOTS.into_handle().unwrap()).unwrap(), SLOTS);
            assert!(usize::find(handles[7]).is_err());
            assert_eq!(**usize::find(handles[8]).unwrap(), 8);
        }
    }
}
