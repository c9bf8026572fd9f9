//! What the C library's allocator gets from the kernel, for the host heap.

use std::ptr;

pub const HUGE_PAGE: usize = 2 << 20;

/// From this length on, glibc's `calloc` never reuses memory, so programs count on zeros that cost nothing.
const ALWAYS_LAZY: usize = 32 << 20;

/// Whether `malloc` would be granted this much at once, under the system's rule for overcommitting.
pub fn would_commit(len: usize) -> bool {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel picks unused addresses, and only those are unmapped.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, access, flags, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, len) == 0
    }
}

/// Zeroes memory. Whole huge pages are dropped, to come back zeroed when they are touched, unless
/// they are few and in RAM already, where writing is faster.
///
/// # Safety
///
/// The bytes are the caller's alone, and lie in a private anonymous mapping.
pub unsafe fn zero(start: *mut u8, len: usize) {
    let head = (start.addr().next_multiple_of(HUGE_PAGE) - start.addr()).min(len);
    let whole = (len - head) / HUGE_PAGE * HUGE_PAGE;
    let pages = start.wrapping_add(head);
    let is_lazy = whole > 0 && (len >= ALWAYS_LAZY || !is_resident(pages.wrapping_add(whole - HUGE_PAGE)));
    // SAFETY: all three parts are within the caller's bytes. The kernel refuses to drop locked pages.
    unsafe {
        if is_lazy && libc::madvise(pages.cast(), whole, libc::MADV_DONTNEED) == 0 {
            start.write_bytes(0, head);
            pages.add(whole).write_bytes(0, len - head - whole);
        } else {
            start.write_bytes(0, len);
        }
    }
}

fn is_resident(page: *mut u8) -> bool {
    let mut flags = 0;
    // SAFETY: the kernel checks the address, and writes one byte for one page.
    unsafe { libc::mincore(page.cast(), 1, &mut flags) == 0 && flags & 1 == 1 }
}
