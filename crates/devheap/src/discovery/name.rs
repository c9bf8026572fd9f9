//! The names of backends and devices, as people write them.

use std::fmt;
use std::str::FromStr;

use devheap_alloc::{Error, InvalidRequest};

/// A backend, whether or not its feature is on in this build.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// NVIDIA GPUs.
    Cuda,
    /// Kunlunxin XPUs.
    Xpu,
    /// Any GPU with a Vulkan driver.
    Vulkan,
    /// This machine's RAM, with threads as streams.
    Host,
    /// The simulator.
    Sim,
}

impl BackendKind {
    /// Every backend, with the accelerators first.
    pub const ALL: &[Self] = &[Self::Cuda, Self::Xpu, Self::Vulkan, Self::Host, Self::Sim];

    /// The backends that `auto` tries, in its order.
    pub const ACCELERATORS: &[Self] = &[Self::Cuda, Self::Xpu, Self::Vulkan];

    /// The backend's name, which is also its feature's.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Xpu => "xpu",
            Self::Vulkan => "vulkan",
            Self::Host => "host",
            Self::Sim => "sim",
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for BackendKind {
    type Err = ParseDeviceNameError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.iter().find(|backend| text.eq_ignore_ascii_case(backend.as_str()));
        known.copied().ok_or(ParseDeviceNameError("unknown backend: expected cuda, xpu, vulkan, host or sim"))
    }
}

/// One device of one backend, written `cuda:1`. A bare `cuda` is `cuda:0`, and case does not matter.
///
/// ```
/// use devheap::{BackendKind, DeviceName};
///
/// assert_eq!("cuda:1".parse(), Ok(DeviceName::new(BackendKind::Cuda, 1)));
/// assert_eq!("Vulkan".parse::<DeviceName>()?.to_string(), "vulkan:0");
/// # Ok::<(), devheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeviceName {
    /// The backend.
    pub backend: BackendKind,
    /// Which of the backend's devices, from 0.
    pub ordinal: usize,
}

impl DeviceName {
    /// Names a device, which need not exist.
    pub const fn new(backend: BackendKind, ordinal: usize) -> Self {
        Self { backend, ordinal }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.backend, self.ordinal))
    }
}

impl FromStr for DeviceName {
    type Err = ParseDeviceNameError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (backend, ordinal) = text.split_once(':').unwrap_or((text, "0"));
        let no_number = ParseDeviceNameError("expected a device number after the colon, as in cuda:1");
        Ok(Self::new(backend.parse()?, ordinal.parse().map_err(|_| no_number)?))
    }
}

/// Text that names no backend or device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseDeviceNameError(&'static str);

impl From<ParseDeviceNameError> for Error {
    fn from(error: ParseDeviceNameError) -> Self {
        InvalidRequest::Setting(error.0).into()
    }
}
