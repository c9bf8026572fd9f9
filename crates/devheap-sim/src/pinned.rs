//! The host's side of copies.

use std::collections::HashMap;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use devheap_backend::{BackendError, HostSpan, PinnedHandle, PinnedRegion};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::hazard::{Checked, refuse};
use crate::intervals::Bytes;

/// Owns the memory of a pinned region. It is mapped without a reserve, so that it costs nothing until it is
/// touched, and a simulation can pin more than the machine has.
#[derive(Debug)]
struct Allocation {
    region: PinnedRegion,
}

impl Allocation {
    fn new(handle: PinnedHandle, size: u64) -> Option<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses addresses that are not in use.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size as usize, access, flags) }.ok()?;
        Some(Self { region: PinnedRegion { handle, start: NonNull::new(start.cast())?, size } })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is what `new` mapped, and no queued copy holds it.
        let _ = unsafe { mm::munmap(self.region.start.as_ptr().cast(), self.region.size as usize) };
    }
}

/// The checked host side of one copy.
#[derive(Debug)]
pub(crate) struct HostBytes {
    pub span: HostSpan,
    pub addresses: Bytes,
    /// Keeps pinned memory alive for a queued copy, so that an early release is only a hazard.
    _owner: Option<Arc<Allocation>>,
}

/// The live pinned regions.
#[derive(Debug, Default)]
pub(crate) struct Pinned {
    regions: HashMap<PinnedHandle, Arc<Allocation>>,
    last_handle: u64,
}

impl Pinned {
    pub fn len(&self) -> usize {
        self.regions.len()
    }

    pub fn allocate(&mut self, size: u64) -> Checked<PinnedRegion> {
        if size == 0 || size > isize::MAX as u64 {
            refuse!(Misuse, "the size {size} is not between 1 and isize::MAX");
        }
        self.last_handle += 1;
        let allocation =
            Allocation::new(PinnedHandle(self.last_handle), size).ok_or(BackendError::OutOfMemory)?;
        let region = allocation.region;
        self.regions.insert(region.handle, Arc::new(allocation));
        Ok(region)
    }

    pub fn release(&mut self, region: PinnedRegion) -> Checked<Bytes> {
        if self.regions.get(&region.handle).is_none_or(|live| live.region != region) {
            refuse!(Misuse, "{region:?} is not a live pinned region");
        }
        self.regions.remove(&region.handle);
        let start = region.start.addr().get() as u64;
        Ok(start..start + region.size)
    }

    /// Memory that this device did not pin has to be taken on trust.
    pub fn accessible(&self, span: HostSpan, len: u64) -> Checked<HostBytes> {
        let start = span.start.addr() as u64;
        let Some(end) = start.checked_add(len).filter(|_| !span.start.is_null()) else {
            refuse!(InvalidAccess, "there cannot be {len} host bytes at {start:#x}");
        };
        let owner = span.pinned.map(|(handle, offset)| {
            let Some(owner) = self.regions.get(&handle) else {
                refuse!(InvalidAccess, "{span:?} is in no live pinned region");
            };
            let region = owner.region;
            if offset.checked_add(len).is_none_or(|end| end > region.size) || region.at(offset) != span {
                refuse!(InvalidAccess, "{len} bytes at {span:?} do not lie in {region:?}");
            }
            Ok(owner.clone())
        });
        Ok(HostBytes { span, addresses: start..end, _owner: owner.transpose()? })
    }
}
