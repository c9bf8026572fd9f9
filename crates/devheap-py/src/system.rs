//! What the C library's allocator gets from the kernel, for the host heap.

use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub const HUGE_PAGE: usize = 2 << 20;

/// Which pages a buffer should get where it has none yet.
#[derive(Clone, Copy, Debug)]
pub enum Pages {
    /// Whichever its addresses get. That costs no system call.
    Any,
    Huge,
    /// Not the huge ones that an earlier buffer asked for at the same addresses.
    Default,
}

pub fn page_size() -> usize {
    // SAFETY: it only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whether `malloc` would be granted this much at once, under the system's rule for overcommitting.
pub fn would_commit(len: usize) -> bool {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the kernel picks unused addresses, and only those are unmapped.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, access, flags, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, len) == 0
    }
}

/// Advises the kernel on every page that holds one of these bytes.
pub fn advise(start: *mut u8, len: usize, pages: Pages) {
    // Advice can be reversed but not withdrawn, and the reverse also overrules a system that always uses huge pages.
    static HAS_ASKED_FOR_HUGE: AtomicBool = AtomicBool::new(false);
    let advice = match pages {
        Pages::Huge => {
            HAS_ASKED_FOR_HUGE.store(true, Relaxed);
            libc::MADV_HUGEPAGE
        }
        Pages::Default if HAS_ASKED_FOR_HUGE.load(Relaxed) => libc::MADV_NOHUGEPAGE,
        Pages::Default | Pages::Any => return,
    };
    let offset = start.addr() % page_size();
    // SAFETY: it is only advice, and changes no byte.
    unsafe { libc::madvise(start.wrapping_sub(offset).cast(), offset + len, advice) };
}

/// Gives whole pages back to the system, and says whether it took them. It refuses locked ones.
///
/// # Safety
///
/// They lie in a private anonymous mapping, so they read as zeros afterwards.
pub unsafe fn discard(pages: &mut [u8]) -> bool {
    // SAFETY: the pages are borrowed, and the effect is that of writing zeros to them.
    unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_DONTNEED) == 0 }
}

/// Whether each of these whole pages is in RAM. If the system will not say, all are taken to be.
pub fn residency(pages: &[u8]) -> Vec<bool> {
    let mut flags = vec![1; pages.len().div_ceil(page_size())];
    // SAFETY: it writes one byte for each page.
    unsafe { libc::mincore(pages.as_ptr().cast_mut().cast(), pages.len(), flags.as_mut_ptr()) };
    flags.into_iter().map(|flag| flag & 1 == 1).collect()
}
