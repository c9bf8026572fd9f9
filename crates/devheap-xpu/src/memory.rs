//! Segments and pinned memory, at an alignment that the runtime does not promise.

use std::ptr::NonNull;

use devheap_backend::{BackendError, PinnedHandle, PinnedRegion, Region, RegionHandle, Result};

use crate::api::{MAIN_MEMORY, Pointer};
use crate::runtime::{Runtime, call, clean_up};

pub const ALIGNMENT: u64 = 256;

/// The handle is the runtime's pointer, which lies below the address if that had to be aligned.
///
/// After a refusal, `before_retry` says whether to ask once more.
pub fn allocate_segment(
    runtime: &Runtime,
    size: u64,
    before_retry: impl Fn() -> Result<bool>,
) -> Result<Region> {
    let ask = |size| {
        let mut base = Pointer::default();
        // SAFETY: it writes one pointer.
        unsafe { call!(runtime, xpu_malloc(&mut base, size, MAIN_MEMORY)) }.map(|()| base)
    };
    let allocate = |size| match ask(size) {
        Err(BackendError::OutOfMemory) if before_retry()? => ask(size),
        outcome => outcome,
    };
    // SAFETY: it is given only what `allocate` has just returned.
    let free = |base| unsafe { call!(runtime, xpu_free(base)) };
    let (base, start) = aligned(size, allocate, free)?;
    Ok(Region { handle: RegionHandle(base.address()), address: start.address(), size })
}

/// # Safety
///
/// It came from [`allocate_segment`], and nothing touches it again.
pub unsafe fn release_segment(runtime: &Runtime, segment: Region) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { call!(runtime, xpu_free(Pointer::at(segment.handle.0))) }
}

/// Zeroed memory, whose handle is as a segment's.
pub fn allocate_pinned(runtime: &Runtime, size: u64) -> Result<PinnedRegion> {
    let allocate = |size| {
        let mut base = Pointer::default();
        // SAFETY: it writes one pointer.
        unsafe { call!(runtime, xpu_host_alloc(&mut base, size, 0)) }.map(|()| base)
    };
    // SAFETY: it is given only what `allocate` has just returned.
    let free = |base| unsafe { call!(runtime, xpu_host_free(base)) };
    let (base, start) = aligned(size, allocate, free)?;
    let start = NonNull::new(start.0.cast::<u8>()).ok_or(BackendError::OutOfMemory)?;
    // SAFETY: `size` bytes from `start` on were just allocated.
    unsafe { start.write_bytes(0, size as usize) };
    Ok(PinnedRegion { handle: PinnedHandle(base.address()), start, size })
}

/// # Safety
///
/// It came from [`allocate_pinned`], and nothing touches it again.
pub unsafe fn release_pinned(runtime: &Runtime, pinned: PinnedRegion) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { call!(runtime, xpu_host_free(Pointer::at(pinned.handle.0))) }
}

/// Returns an allocation, and the aligned start of `size` bytes in it.
///
/// It asks for the exact size first: the driver works in pages, so padding would cost one more each time.
fn aligned(
    size: u64,
    allocate: impl Fn(u64) -> Result<Pointer>,
    free: impl Fn(Pointer) -> Result<()>,
) -> Result<(Pointer, Pointer)> {
    let mut base = allocate(size)?;
    if !base.address().is_multiple_of(ALIGNMENT) {
        clean_up("free misaligned XPU memory", || free(base));
        base = allocate(size.checked_add(ALIGNMENT).ok_or(BackendError::OutOfMemory)?)?;
    }
    Ok((base, base.plus(base.address().wrapping_neg() % ALIGNMENT)))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn only_a_misaligned_allocation_is_made_again_with_padding() {
        for address in 4096..4096 + 2 * ALIGNMENT {
            let (sizes, freed) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
            let allocate = |size| {
                sizes.borrow_mut().push(size);
                Ok(Pointer::at(address))
            };
            let free = |base: Pointer| {
                freed.borrow_mut().push(base.address());
                Ok(())
            };
            let (base, start) = aligned(1024, allocate, free).unwrap();
            assert_eq!((base.address(), start.address()), (address, address.next_multiple_of(ALIGNMENT)));
            let expected = match address % ALIGNMENT {
                0 => (vec![1024], vec![]),
                _ => (vec![1024, 1024 + ALIGNMENT], vec![address]),
            };
            assert_eq!((sizes.take(), freed.take()), expected);
        }
    }
}
