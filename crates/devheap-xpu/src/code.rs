//! What the runtime's return values mean. The vendor's `xpu_strerror` is inline, so no library exports it.
//!
//! XRE4 returns the vendor's own codes, from 701 up, and the system's error numbers below those. XRE5 sits on a
//! driver that is modelled on CUDA's. It translates some of that driver's codes into the vendor's, such as 705 for
//! out of memory, and passes others on, such as 600 for "not ready" and 801 for "not supported". The two sets
//! overlap, so a number means nothing without the runtime's generation.

use std::ffi::c_int;
use std::{fmt, io};

use devheap_backend::BackendError;

/// Errors arrive negated, though the headers list them as positive, so only magnitudes are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Code(c_int);

/// Whose numbers a runtime returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    Xre4,
    Xre5,
}

/// A code other than success, and the generation that gives it its meaning.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    code: c_int,
    generation: Generation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// This call failed, and the next may not.
    Failed,
    OutOfMemory,
    /// The work that a query asked about has not ended.
    NotReady,
    /// A signal ended a wait early.
    Interrupted,
    /// Either a kernel ran for too long, or the driver gave up one round of waiting.
    TimedOut,
    Lost,
    ShutDown,
}

/// A magnitude, its name, its kind and its meaning.
type Entry = (u32, &'static str, Kind, &'static str);

const EINTR: u32 = 4;
const ENOMEM: u32 = 12;
/// On XRE4, smaller magnitudes are the system's own error numbers.
const FIRST_VENDOR_CODE: u32 = 700;

const VENDOR_CODES: &[Entry] = &[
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

/// CUDA's codes, which XRE5 is read by first. A number that is also the vendor's is here only if CUDA means a fault
/// by it, or the vendor's meaning would give a healthy device up.
const CUDA_CODES: &[Entry] = &[
    (1, "INVALID_VALUE", Kind::Failed, "an argument was refused"),
    (2, "OUT_OF_MEMORY", Kind::OutOfMemory, "out of memory"),
    (3, "NOT_INITIALIZED", Kind::Failed, "the driver has not started"),
    (4, "DEINITIALIZED", Kind::ShutDown, "the driver is shutting down"),
    (100, "NO_DEVICE", Kind::Failed, "no device is present"),
    (101, "INVALID_DEVICE", Kind::Failed, "no such device"),
    (201, "INVALID_CONTEXT", Kind::Failed, "the thread has no usable context"),
    (214, "ECC_UNCORRECTABLE", Kind::Lost, "device memory is corrupt"),
    (400, "INVALID_HANDLE", Kind::Failed, "the stream or event does not exist"),
    (600, "NOT_READY", Kind::NotReady, "the work has not ended"),
    (700, "ILLEGAL_ADDRESS", Kind::Lost, "a kernel used an illegal address"),
    (702, "LAUNCH_TIMEOUT", Kind::Lost, "a kernel ran for too long"),
    (709, "CONTEXT_IS_DESTROYED", Kind::Lost, "the device's context was destroyed"),
    (710, "ASSERT", Kind::Lost, "a kernel's assertion failed"),
    (716, "MISALIGNED_ADDRESS", Kind::Lost, "a kernel used a misaligned address"),
    (717, "INVALID_ADDRESS_SPACE", Kind::Lost, "a kernel used an address of the wrong kind"),
    (719, "LAUNCH_FAILED", Kind::Lost, "a kernel faulted"),
    (801, "NOT_SUPPORTED", Kind::Failed, "this device cannot do that"),
    (802, "SYSTEM_NOT_READY", Kind::Failed, "the system is not ready to run work"),
    (803, "SYSTEM_DRIVER_MISMATCH", Kind::Failed, "the runtime does not match the driver"),
    (900, "STREAM_CAPTURE_UNSUPPORTED", Kind::Failed, "a stream is capturing a graph"),
    (999, "UNKNOWN", Kind::Failed, "the driver gave no reason"),
];

/// XRE5's driver gives these, which have no public name, for a card that hung and was reset.
const XRE5_HANGS: [u32; 2] = [299, 721];

impl Code {
    /// `None` for success.
    pub fn failure(self, generation: Generation) -> Option<Failure> {
        (self.0 != 0).then_some(Failure { code: self.0, generation })
    }
}

impl Failure {
    pub fn kind(self) -> Kind {
        match (self.entry(), self.system_error()) {
            (Some((_, entry)), _) => entry.2,
            (None, Some(EINTR)) => Kind::Interrupted,
            (None, Some(ENOMEM)) => Kind::OutOfMemory,
            (None, _) if self.is_hang() => Kind::Lost,
            (None, _) => Kind::Failed,
        }
    }

    pub fn to_error(self, call: &'static str) -> BackendError {
        match self.kind() {
            Kind::Failed | Kind::NotReady | Kind::Interrupted => {
                BackendError::Failed { call, reason: self.to_string() }
            }
            Kind::OutOfMemory => BackendError::OutOfMemory,
            Kind::TimedOut | Kind::Lost => BackendError::Lost(format!("{call} gave {self}")),
            Kind::ShutDown => BackendError::ShutDown,
        }
    }

    /// The prefix of the code's name, and its entry.
    fn entry(self) -> Option<(&'static str, &'static Entry)> {
        let find = |table: &'static [Entry]| table.iter().find(|entry| entry.0 == self.code.unsigned_abs());
        let cuda = find(CUDA_CODES).filter(|_| self.generation == Generation::Xre5);
        cuda.map(|entry| ("CUDA_ERROR_", entry)).or_else(|| Some(("XPUERR_", find(VENDOR_CODES)?)))
    }

    fn is_hang(self) -> bool {
        self.generation == Generation::Xre5 && XRE5_HANGS.contains(&self.code.unsigned_abs())
    }

    fn system_error(self) -> Option<u32> {
        let magnitude = self.code.unsigned_abs();
        (self.generation == Generation::Xre4 && magnitude < FIRST_VENDOR_CODE).then_some(magnitude)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.entry(), self.system_error()) {
            (Some((prefix, (_, name, _, meaning))), _) => {
                write!(f, "{prefix}{name} ({}): {meaning}", self.code)
            }
            (None, Some(number)) => io::Error::from_raw_os_error(number as i32).fmt(f),
            (None, None) if self.is_hang() => write!(f, "the code {}: the device hung", self.code),
            (None, None) => write!(f, "the unknown code {}", self.code),
        }
    }
}
