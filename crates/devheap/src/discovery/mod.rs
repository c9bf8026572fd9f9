//! Finding devices, and opening one by its name.

mod choice;
mod name;
mod registry;

use std::fmt;
use std::sync::Arc;

use devheap_alloc::{Heap, HeapBuilder, Result};
use devheap_backend::{BackendError, DeviceBackend, DeviceInfo};

pub use self::name::{BackendKind, DeviceName, ParseDeviceNameError};

/// Opens a heap with default settings on the named device.
///
/// The name is a [`DeviceName`], such as `cuda:1` or `vulkan`, or it is `auto`. That tries CUDA, then XPU,
/// then Vulkan, takes the first real device that opens, and logs why it passed the others over. If there is
/// only an emulated one, such as lavapipe, it takes that with a warning. It never takes `host` or `sim`.
///
/// Every call makes a heap of its own. To share one, clone it.
///
/// ```
/// let heap = devheap::open("auto").or_else(|why| {
///     eprintln!("{why}"); // one reason for each backend
///     devheap::open("host")
/// })?;
/// let buffer = heap.stream()?.alloc(1 << 20)?;
/// # Ok::<(), devheap::Error>(())
/// ```
pub fn open(name: &str) -> Result<Heap> {
    builder(name)?.build()
}

/// Opens a device as [`open`] does, and leaves the heap's settings to the caller.
///
/// ```
/// let heap = devheap::builder("host")?.budget(64 << 20).build()?;
/// # Ok::<(), devheap::Error>(())
/// ```
pub fn builder(name: &str) -> Result<HeapBuilder> {
    let backend = if name.eq_ignore_ascii_case("auto") {
        let attempts = BackendKind::ACCELERATORS.iter().flat_map(|&backend| open_each(backend));
        choice::first_usable(attempts, |device| device.info())?
    } else {
        name.parse::<DeviceName>()?.open()?
    };
    Ok(Heap::builder(backend))
}

/// Lists the devices that open, and says why the other backends and devices do not.
///
/// It opens and closes each device in turn. That starts their drivers, so do not call it before a fork.
pub fn devices() -> Devices {
    let mut devices = Devices::default();
    for attempt in BackendKind::ALL.iter().flat_map(|&backend| open_each(backend)) {
        match attempt {
            Ok((name, device)) => devices.available.push(AvailableDevice {
                name,
                info: device.info().clone(),
                page_size: device.virtual_memory().map(|memory| memory.page_size()),
            }),
            Err(unavailable) => devices.unavailable.push(unavailable),
        }
    }
    devices
}

/// What [`devices`] found. Every backend appears in at least one of the lists.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Devices {
    /// In the order of [`BackendKind::ALL`], then by ordinal.
    pub available: Vec<AvailableDevice>,
    /// In the same order.
    pub unavailable: Vec<Unavailable>,
}

/// A device that opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AvailableDevice {
    /// What opens it again.
    pub name: DeviceName,
    /// What it is, and its limits.
    pub info: DeviceInfo,
    /// The size of its pages, if it has virtual memory.
    pub page_size: Option<u64>,
}

/// A backend with no device to offer, or one device that did not open.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unavailable {
    /// The backend.
    pub backend: BackendKind,
    /// The device, unless the whole backend is unavailable.
    pub ordinal: Option<usize>,
    /// Why. For a driver that is missing, it names the libraries that were tried.
    pub reason: BackendError,
}

impl Unavailable {
    /// The backend's name, or the device's.
    #[doc(hidden)]
    pub fn subject(&self) -> String {
        match self.ordinal {
            Some(ordinal) => DeviceName::new(self.backend, ordinal).to_string(),
            None => self.backend.to_string(),
        }
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.subject(), self.reason)
    }
}

type Attempt<Device = Arc<dyn DeviceBackend>> = Result<(DeviceName, Device), Unavailable>;

/// Opens a backend's devices one at a time, as they are asked for. There is at least one attempt.
fn open_each(backend: BackendKind) -> impl Iterator<Item = Attempt> {
    let (count, reason) = match backend.count() {
        Ok(0) => (0, Some(BackendError::Unavailable("the driver reports no device".into()))),
        Ok(count) => (count, None),
        Err(reason) => (0, Some(reason)),
    };
    let whole_backend = reason.map(|reason| Err(Unavailable { backend, ordinal: None, reason }));
    whole_backend.into_iter().chain((0..count).map(move |ordinal| {
        let name = DeviceName::new(backend, ordinal);
        let device = name.open().map_err(|reason| Unavailable { backend, ordinal: Some(ordinal), reason })?;
        Ok((name, device))
    }))
}
