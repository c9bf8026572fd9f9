//! Zeroing and moving bytes without committing the pages that the program has not touched.
//!
//! `calloc` and `realloc` get that from fresh mappings and from `mremap`, and programs count on it.

use std::ops::Range;

use crate::system::{self, HUGE_PAGE};

/// Less than this is simply written, which is faster than asking the system. glibc draws the same line.
pub const SHORTEST_LAZY: usize = 128 << 10;

/// From this length on, glibc gives every buffer a mapping of its own, whatever was freed before.
const ALWAYS_LAZY: usize = 32 << 20;

/// Zeroes the bytes. Pages that are in RAM stay there for reuse, unless there are very many.
///
/// # Safety
///
/// The bytes lie in a private anonymous mapping.
pub unsafe fn zero(bytes: &mut [u8]) {
    match bytes.len() {
        ..SHORTEST_LAZY => bytes.fill(0),
        // SAFETY: the caller's promise.
        SHORTEST_LAZY..ALWAYS_LAZY => unsafe { zero_by_residency(bytes) },
        _ => {
            let [head, huge_pages, tail] = split(bytes, HUGE_PAGE);
            // SAFETY: the caller's promise.
            unsafe {
                zero_by_residency(head);
                discard_or_clear(huge_pages);
                zero_by_residency(tail);
            }
        }
    }
}

/// Copies bytes that are about to be freed, and leaves any contents in their place.
///
/// Very many go a piece at a time: zeros are not written, and each piece's old pages go back to the system, so the
/// move takes hardly more RAM than the bytes did.
///
/// # Safety
///
/// Both lie in private anonymous mappings.
pub unsafe fn move_bytes(from: &mut [u8], to: &mut [u8]) {
    if from.len() < ALWAYS_LAZY {
        return to.copy_from_slice(from);
    }
    // SAFETY: the caller's promise.
    unsafe { zero(to) };
    let [head, huge_pages, tail] = split(from, HUGE_PAGE);
    let mut rest = to;
    for piece in [head].into_iter().chain(huge_pages.chunks_mut(HUGE_PAGE)).chain([tail]) {
        let to = rest.split_off_mut(..piece.len()).expect("both sides are equally long");
        let used = nonzero_part(piece);
        to[used.clone()].copy_from_slice(&piece[used]);
        if piece.len() == HUGE_PAGE {
            // SAFETY: the caller's promise.
            unsafe { system::discard(piece) };
        }
    }
}

/// # Safety
///
/// As for [`zero`].
unsafe fn zero_by_residency(bytes: &mut [u8]) {
    let page_size = system::page_size();
    let [head, mut pages, tail] = split(bytes, page_size);
    clear(head);
    for run in system::residency(pages).chunk_by(PartialEq::eq) {
        let run_bytes = pages.split_off_mut(..run.len() * page_size).expect("there is a flag for each page");
        if run[0] {
            clear(run_bytes);
        } else {
            // They may be in swap, and not new.
            // SAFETY: the caller's promise.
            unsafe { discard_or_clear(run_bytes) };
        }
    }
    clear(tail);
}

/// # Safety
///
/// As for [`zero`].
unsafe fn discard_or_clear(pages: &mut [u8]) {
    // SAFETY: the caller's promise.
    if !unsafe { system::discard(pages) } {
        clear(pages);
    }
}

/// Reading an untouched page maps the system's shared page of zeros, and only writing commits one.
fn clear(bytes: &mut [u8]) {
    let used = nonzero_part(bytes);
    bytes[used].fill(0);
}

/// A range outside which every byte is 0. It takes no time to find where the bytes start and end with data.
fn nonzero_part(bytes: &[u8]) -> Range<usize> {
    static ZEROS: [u8; 1024] = [0; 1024];
    let is_used = |chunk: &[u8]| chunk != &ZEROS[..chunk.len()];
    let chunks = || bytes.chunks(ZEROS.len());
    let Some(first) = chunks().position(is_used) else { return 0..0 };
    let last = chunks().rposition(is_used).unwrap_or(first);
    first * ZEROS.len()..bytes.len().min((last + 1) * ZEROS.len())
}

/// The bytes before the first whole page of this size, the whole pages, and the bytes after them.
fn split(bytes: &mut [u8], page_size: usize) -> [&mut [u8]; 3] {
    let start = bytes.as_ptr().addr();
    let (head, rest) = bytes.split_at_mut(bytes.len().min(start.next_multiple_of(page_size) - start));
    let (pages, tail) = rest.split_at_mut(rest.len() - rest.len() % page_size);
    [head, pages, tail]
}
