//! Notices calls from a forked child, without a lock, and lets the parent see them.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

unsafe extern "C" {
    fn mmap(
        address: *mut c_void,
        len: usize,
        protection: i32,
        flags: i32,
        file: i32,
        offset: i64,
    ) -> *mut c_void;
}

const READ_WRITE: i32 = 0x1 | 0x2;
const SHARED_ANONYMOUS: i32 = 0x01 | 0x20;

#[derive(Debug)]
pub(crate) struct ForkCheck {
    owner: AtomicU32,
    /// Lives in a page that children share with the parent.
    child_calls: &'static AtomicU64,
}

impl ForkCheck {
    pub(crate) fn new() -> Self {
        // SAFETY: an anonymous mapping at an address of the kernel's choice disturbs nothing.
        let page = unsafe {
            mmap(std::ptr::null_mut(), size_of::<AtomicU64>(), READ_WRITE, SHARED_ANONYMOUS, -1, 0)
        };
        assert_ne!(page as isize, -1, "cannot map a shared page");
        // SAFETY: the page is aligned, zeroed and never unmapped.
        Self { owner: AtomicU32::new(0), child_calls: unsafe { AtomicU64::from_ptr(page.cast()) } }
    }

    /// Whether this process may call. The first one to do so owns the driver.
    pub(crate) fn admit(&self) -> bool {
        let process = std::process::id();
        let owner = self.owner.compare_exchange(0, process, SeqCst, SeqCst).err().unwrap_or(process);
        if owner != process {
            self.child_calls.fetch_add(1, SeqCst);
        }
        owner == process
    }

    pub(crate) fn child_calls(&self) -> &AtomicU64 {
        self.child_calls
    }
}
