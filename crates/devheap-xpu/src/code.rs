//! What the runtime's return values mean. The vendor's `xpu_strerror` is inline, so no library exports it.

use std::ffi::c_int;
use std::{fmt, io};

use devheap_backend::BackendError;

/// Errors arrive negated, though the headers list them as positive, so only magnitudes are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(c_int);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// This call failed, and the next may not.
    Failed,
    OutOfMemory,
    /// A signal ended a wait early.
    Interrupted,
    /// Either a kernel ran for too long, or the driver gave up one round of waiting.
    TimedOut,
    Lost,
    ShutDown,
}

const EINTR: u32 = 4;
const ENOMEM: u32 = 12;
/// Smaller magnitudes are the system's own error numbers.
const FIRST_VENDOR_CODE: u32 = 700;

const CODES: &[(u32, &str, Kind, &str)] = &[
    (701, "INVALID_DEVICE", Kind::Failed, "no such device"),
    // The runtime has no call that starts it, so once it has answered, this means that it has been torn down.
    (702, "UNINIT", Kind::ShutDown, "the runtime is not running"),
    (703, "NODEV", Kind::Lost, "no device is present"),
    (704, "VERSION", Kind::Failed, "the runtime does not match the driver"),
    (705, "NOMEM", Kind::OutOfMemory, "out of device memory"),
    (706, "NOCPUMEM", Kind::OutOfMemory, "out of host memory"),
    (707, "INVALID_PARAM", Kind::Failed, "an argument was refused"),
    (708, "NOXPUFUNC", Kind::Failed, "a kernel was not found"),
    (709, "LDSO", Kind::Failed, "the runtime could not load a library"),
    (710, "LDSYM", Kind::Failed, "the runtime could not find a symbol"),
    (711, "SIMULATOR", Kind::Failed, "the vendor's simulator failed"),
    (712, "NOSUPPORT", Kind::Failed, "this device cannot do that"),
    (713, "ABNORMAL", Kind::Lost, "an earlier fault stopped the device"),
    (714, "KEXCEPTION", Kind::Lost, "a kernel faulted"),
    (715, "TIMEOUT", Kind::TimedOut, "a kernel ran for too long"),
    (716, "BUSY", Kind::Failed, "something else is using it"),
    (717, "USEAFCLOSE", Kind::Failed, "the stream was already destroyed"),
    (718, "UCECC", Kind::Lost, "device memory is corrupt"),
    (719, "OVERHEAT", Kind::Failed, "the device is too hot"),
    (720, "EVENTWAIT", Kind::Lost, "work ahead of an event faulted"),
    (800, "UNEXPECT", Kind::Failed, "a fault inside the runtime"),
    (801, "DEVRESET", Kind::Lost, "the device was reset"),
    (802, "HWEXCEPTION", Kind::Lost, "the hardware faulted"),
    (803, "HBM_INIT", Kind::Lost, "device memory did not start"),
    (804, "DEVINIT", Kind::Lost, "the device did not start"),
    (805, "PEERRESET", Kind::Lost, "the device was reset with its neighbour"),
    (806, "MAXDEV", Kind::Failed, "too many devices"),
    (807, "NOIOC", Kind::Failed, "the driver does not know the request"),
    (808, "DMATIMEOUT", Kind::Lost, "a copy never ended"),
    (809, "DMAABORT", Kind::Failed, "a copy was abandoned"),
    (810, "MCUUNINIT", Kind::Failed, "the firmware is not running"),
    (811, "OLDFW", Kind::Failed, "the firmware needs an update"),
    (812, "PCIE", Kind::Lost, "the link to the device failed"),
    (813, "FAULT", Kind::Failed, "the driver could not reach a host address"),
    (814, "INTERRUPTED", Kind::Interrupted, "a signal arrived"),
    (816, "HOSTMEM_ALREADY_REGISTERED", Kind::Failed, "the memory is pinned already"),
];

impl Code {
    pub const SUCCESS: Self = Self(0);

    fn entry(self) -> Option<&'static (u32, &'static str, Kind, &'static str)> {
        CODES.iter().find(|entry| entry.0 == self.0.unsigned_abs())
    }

    /// `None` for success.
    pub fn kind(self) -> Option<Kind> {
        match self.0.unsigned_abs() {
            0 => None,
            EINTR => Some(Kind::Interrupted),
            ENOMEM => Some(Kind::OutOfMemory),
            _ => Some(self.entry().map_or(Kind::Failed, |entry| entry.2)),
        }
    }

    pub fn check(self, call: &'static str) -> Result<(), BackendError> {
        let Some(kind) = self.kind() else { return Ok(()) };
        Err(match kind {
            Kind::Failed | Kind::Interrupted => BackendError::Failed { call, reason: self.to_string() },
            Kind::OutOfMemory => BackendError::OutOfMemory,
            Kind::TimedOut | Kind::Lost => BackendError::Lost(format!("{call} gave {self}")),
            Kind::ShutDown => BackendError::ShutDown,
        })
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.entry() {
            Some((_, name, _, meaning)) => write!(f, "XPUERR_{name} ({}): {meaning}", self.0),
            None if self.0.unsigned_abs() < FIRST_VENDOR_CODE => {
                io::Error::from_raw_os_error(self.0.abs()).fmt(f)
            }
            None => write!(f, "the unknown code {}", self.0),
        }
    }
}
