use std::fmt;

/// What a device is, and its limits. These never change while it is open.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The backend's name, such as `cuda`.
    pub backend: &'static str,
    /// The device's number among its backend's, as in `cuda:1`, where its driver numbers them.
    pub number: Option<u32>,
    /// The device's own name.
    pub name: String,
    /// The driver's version, in its own terms, or nothing if it has none.
    pub driver_version: String,
    /// Whether the device is software on the host's processor, whose figures say nothing of an accelerator.
    pub is_emulated: bool,
    /// Bytes of device memory.
    pub capacity: u64,
    /// A power of two that divides every region's address, and must divide every block's offset.
    pub alignment: u64,
    /// A power of two, at least `alignment`, that must divide every segment's size.
    pub segment_granularity: u64,
    /// The largest segment that the driver can allocate.
    pub max_segment_size: u64,
    /// How many segments may exist at one time.
    pub max_segments: u64,
    /// Whether uploads and downloads of pinned memory return before they have ended.
    pub asynchronous_copies: bool,
    /// Whether copies touch this backend's own pinned memory only in their turn. A copy may then be queued behind
    /// others that use the same host bytes, on its stream or by a wait, before the host has seen those end.
    pub chained_copies: bool,
    /// Whether a stream's [`Priority`](crate::Priority) has any effect.
    pub stream_priorities: bool,
    /// Whether the device works on in a forked child, with a copy of its memory. It then holds no lock of its own.
    pub survives_fork: bool,
}

impl DeviceInfo {
    /// A device with 256-byte alignment, asynchronous copies that do not chain, no priorities and no
    /// limits but its capacity. A backend overwrites the fields in which it differs.
    pub fn new(backend: &'static str, name: impl Into<String>, capacity: u64) -> Self {
        Self {
            backend,
            number: None,
            name: name.into(),
            driver_version: String::new(),
            is_emulated: false,
            capacity,
            alignment: 256,
            segment_granularity: 256,
            max_segment_size: u64::MAX,
            max_segments: u64::MAX,
            asynchronous_copies: true,
            chained_copies: false,
            stream_priorities: false,
            survives_fork: false,
        }
    }
}

/// Names the device, as in `cuda:0 (NVIDIA H100)`.
impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.number.map(|number| format!(":{number}")).unwrap_or_default();
        write!(f, "{}{number} ({})", self.backend, self.name.escape_debug())
    }
}
