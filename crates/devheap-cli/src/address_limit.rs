//! Living within `ulimit -v`.

use devheap::host::AddressLimit;

/// Makes all threads share one arena of `malloc`'s, if addresses are limited.
///
/// glibc otherwise reserves 64 MiB for each thread, up to eight for each core, and each stream of the host backend
/// is a thread. This is a setting of the whole process, so it is the command's to make and not the library's.
pub(crate) fn spare_addresses() {
    if AddressLimit::current().is_some() {
        #[cfg(target_env = "gnu")]
        // SAFETY: it only changes which arenas later threads get.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1);
        }
    }
}
