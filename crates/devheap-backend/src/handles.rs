//! The names of driver objects. Only the backend that issued a handle knows what its number means,
//! and it may issue the number again once the object is released.

use std::ptr::NonNull;

/// Names a [`Region`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionHandle(pub u64);

/// Names one page of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageHandle(pub u64);

/// Names a [`PinnedRegion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PinnedHandle(pub u64);

/// Names a queue of work that runs in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamHandle(pub u64);

/// Names a point in a stream, which has passed once all work queued before it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MarkerHandle(pub u64);

/// Names a reading of the device's clock, which a stream takes when it gets there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TimestampHandle(pub u64);

/// Contiguous device addresses: a segment, which owns its memory, or a range that pages are mapped
/// into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The driver's name for it.
    pub handle: RegionHandle,
    /// The device address of its first byte, or 0 on a device that exposes no addresses.
    pub address: u64,
    /// Its size in bytes.
    pub size: u64,
}

impl Region {
    /// The `len` bytes that start `offset` bytes into this region.
    pub fn span(&self, offset: u64, len: u64) -> Span {
        Span { region: self.handle, offset, address: self.address + offset, len }
    }
}

/// Bytes of device memory inside one region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The region that holds them.
    pub region: RegionHandle,
    /// Where they start inside the region.
    pub offset: u64,
    /// The region's address plus `offset`.
    pub address: u64,
    /// How many there are.
    pub len: u64,
}

impl Span {
    /// The `len` bytes that start `offset` bytes into this span.
    pub fn part(&self, offset: u64, len: u64) -> Span {
        Span { region: self.region, offset: self.offset + offset, address: self.address + offset, len }
    }
}

/// Host memory that the device can copy to and from while the host goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PinnedRegion {
    /// The driver's name for it.
    pub handle: PinnedHandle,
    /// Its first byte.
    pub start: NonNull<u8>,
    /// Its size in bytes.
    pub size: u64,
}

// SAFETY: this only describes memory that is valid on every thread; reaching it takes `unsafe`.
unsafe impl Send for PinnedRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for PinnedRegion {}

impl PinnedRegion {
    /// The host side of a copy that starts `offset` bytes into this region.
    pub fn at(&self, offset: u64) -> HostSpan {
        let start = self.start.as_ptr().wrapping_add(offset as usize);
        HostSpan { start, pinned: Some((self.handle, offset)) }
    }
}

/// The host side of a copy. Its length is that of the device side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostSpan {
    /// The first byte.
    pub start: *mut u8,
    /// The region and offset, if this backend pinned the memory. Any other memory must work too,
    /// though the copy may then block.
    pub pinned: Option<(PinnedHandle, u64)>,
}

// SAFETY: this only describes memory that is valid on every thread; reaching it takes `unsafe`.
unsafe impl Send for HostSpan {}
// SAFETY: as for `Send`.
unsafe impl Sync for HostSpan {}

/// How urgently the device should run a stream's work. It is a hint, and orders nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// After other streams' work.
    Low,
    /// The driver's default.
    #[default]
    Normal,
    /// Ahead of other streams' work.
    High,
}

/// What another process needs to open an exported segment.
#[derive(Debug)]
#[non_exhaustive]
pub enum Export {
    /// The bytes of a `CUipcMemHandle`.
    CudaIpc([u8; 64]),
    /// A file descriptor for the memory, to be mapped or imported.
    Fd(std::os::fd::OwnedFd),
    /// The segment's address on a simulated device.
    Simulated(u64),
}
