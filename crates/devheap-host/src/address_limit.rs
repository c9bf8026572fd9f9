//! The limit that `ulimit -v` puts on a process's addresses.
//!
//! Every mapping counts against it, even one with no memory behind it, and so do thread stacks and `malloc`.

use std::{fmt, fs};

use bytesize::ByteSize;
use devheap_backend::{BackendError, Result};

use crate::os;

/// This fraction of the limit is left for the rest of the program, which aborts when `malloc` fails.
const HEADROOM_SHARE: u64 = 128;

/// Ranges may leave about this fraction of the limit unmapped.
const UNMAPPED_SHARE: u64 = 8;

/// The process's limit on addresses, and how near it was when this was read.
#[derive(Clone, Copy, Debug)]
pub struct AddressLimit {
    limit: u64,
    used: u64,
}

impl AddressLimit {
    /// `None` if there is no limit.
    pub fn current() -> Option<Self> {
        let limit = os::address_limit()?;
        // Where `/proc` is hidden, only the kernel's own refusals are left.
        let sizes = fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let pages: u64 = sizes.split(' ').next().and_then(|pages| pages.parse().ok()).unwrap_or(0);
        Some(Self { limit, used: pages * os::page_size() })
    }

    /// The limit itself.
    pub fn bytes(self) -> u64 {
        self.limit
    }

    /// How many more addresses a host device may take.
    pub fn available_bytes(self) -> u64 {
        (self.limit - self.limit / HEADROOM_SHARE).saturating_sub(self.used)
    }

    /// Whether another range may be reserved, beside ranges that have this many addresses with nothing mapped.
    /// Those serve no segment, stack or pinned buffer, and a heap that is refused a range takes a segment.
    pub(crate) fn allows_range_beside(self, unmapped_bytes: u64) -> bool {
        unmapped_bytes < self.limit / UNMAPPED_SHARE
    }
}

impl fmt::Display for AddressLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, available) = (ByteSize(self.limit), ByteSize(self.available_bytes()));
        write!(
            f,
            "the process's address space is limited to {limit} (ulimit -v) and has {available} available"
        )
    }
}

/// The limit, if it has no room for `len` more addresses.
pub(crate) fn exceeded_by(len: u64) -> Option<AddressLimit> {
    AddressLimit::current().filter(|limit| len > limit.available_bytes())
}

pub(crate) fn ensure_room(len: u64) -> Result<()> {
    exceeded_by(len).map_or(Ok(()), |_| Err(BackendError::OutOfMemory))
}

/// The largest range. A heap reserves less ahead where this is small.
pub(crate) fn max_range_size(page_size: u64) -> u64 {
    /// Small enough that a hundred devices fit in a 47-bit address space.
    const WITHOUT_A_LIMIT: u64 = 1 << 40;
    os::address_limit()
        .map_or(WITHOUT_A_LIMIT, |limit| limit.min(WITHOUT_A_LIMIT).next_multiple_of(page_size))
}
