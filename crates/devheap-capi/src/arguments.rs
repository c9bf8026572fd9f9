//! Reading and writing through the caller's pointers.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use bytemuck::Pod;

use crate::DEVHEAP_ERROR_UNSUPPORTED;
use crate::error::{Outcome, failure, invalid};

/// Far above any struct to come. A larger `struct_size` was never set.
const MAX_STRUCT_SIZE: usize = 4096;

/// Stores what `make` gives, or null if it fails. Nothing is made that could not be handed over.
///
/// # Safety
///
/// `place` is null or can be written.
#[inline(always)]
pub(crate) unsafe fn produce<T>(place: *mut *mut T, make: impl FnOnce() -> Outcome<*mut T>) -> Outcome {
    if place.is_null() {
        return Err(invalid("the place for the result is null"));
    }
    // SAFETY: the caller's promise.
    unsafe { place.write(ptr::null_mut()) };
    // SAFETY: as above.
    make().map(|result| unsafe { place.write(result) })
}

/// # Safety
///
/// `text` is null, or a string that outlives the result.
pub(crate) unsafe fn string<'a>(text: *const c_char, name: &str) -> Outcome<&'a CStr> {
    if text.is_null() {
        return Err(invalid(format_args!("the {name} is null")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(text) })
}

/// Refuses flags that this version does not know, since ignoring one may not be safe.
pub(crate) fn ensure_known_flags(flags: u64, known: u64) -> Outcome {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(failure(DEVHEAP_ERROR_UNSUPPORTED, format_args!("unknown flags {unknown:#x}"))),
    }
}

/// Reads a struct of any version. Fields that the caller lacks are 0, and those that we lack must be.
///
/// # Safety
///
/// As for [`declared_size`].
pub(crate) unsafe fn read_growable<T: Pod>(theirs: *const T) -> Outcome<T> {
    // SAFETY: the caller's promise.
    let theirs = unsafe { slice::from_raw_parts(theirs.cast::<u8>(), declared_size(theirs)?) };
    let (shared, newer) = theirs.split_at(theirs.len().min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        return Err(failure(DEVHEAP_ERROR_UNSUPPORTED, "an option is set that is newer than this library"));
    }
    let mut ours = T::zeroed();
    bytemuck::bytes_of_mut(&mut ours)[..shared.len()].copy_from_slice(shared);
    Ok(ours)
}

/// Fills a struct of any version, but for its size. Fields that we lack become 0.
///
/// # Safety
///
/// As for [`declared_size`], and the struct can be written.
pub(crate) unsafe fn write_growable<T: Pod>(theirs: *mut T, ours: T) -> Outcome {
    // SAFETY: the caller's promise.
    let size = unsafe { declared_size(theirs) }?;
    let words = bytemuck::cast_slice::<T, u64>(slice::from_ref(&ours));
    for index in 1..size / size_of::<u64>() {
        // SAFETY: the word is inside the caller's struct.
        unsafe { theirs.cast::<u64>().add(index).write_unaligned(words.get(index).copied().unwrap_or(0)) };
    }
    Ok(())
}

/// # Safety
///
/// `theirs` is null, or a struct of 64-bit fields of which the first is its size.
unsafe fn declared_size<T>(theirs: *const T) -> Outcome<usize> {
    if theirs.is_null() {
        return Err(invalid("the struct is null"));
    }
    // SAFETY: the caller's promise.
    let size = unsafe { theirs.cast::<u64>().read_unaligned() };
    let is_possible = |&size: &usize| (8..=MAX_STRUCT_SIZE).contains(&size) && size.is_multiple_of(8);
    let refusal = || invalid(format_args!("struct_size is {size}: set it to the sizeof of the struct"));
    usize::try_from(size).ok().filter(is_possible).ok_or_else(refusal)
}

/// Lets a struct that is nothing but 64-bit integers be copied as bytes.
macro_rules! plain_words {
    ($name:ty) => {
        // SAFETY: such a struct has no padding, and any bits are a value of it.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl bytemuck::Pod for $name {}
    };
}
pub(crate) use plain_words;
