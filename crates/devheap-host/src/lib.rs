//! A device made of ordinary RAM, for Linux.
//!
//! It does for real what an accelerator does, so that a mistake above it has real effects:
//!
//! - A device address is a host pointer. Memory is committed when it is first touched, and goes back
//!   to the system when it is released.
//! - A stream is a thread, and [`HostDevice::launch`] queues a closure on it as a kernel.
//! - Pages are pieces of one `memfd`, mapped into ranges that fault wherever nothing is mapped.
//! - Under `ulimit -v`, it leaves a little of the limit to the rest of the program, and few addresses unmapped.
//!
//! ```
//! use devheap_backend::{DeviceBackend, Priority};
//! use devheap_host::HostDevice;
//!
//! let device = HostDevice::builder().capacity(64 << 20).build()?;
//! let stream = device.create_stream(Priority::Normal)?;
//! let (done, is_done) = std::sync::mpsc::channel();
//!
//! let hold = device.hold(stream)?;
//! device.launch(stream, move || done.send(()).unwrap())?;
//! assert!(is_done.try_recv().is_err());
//! hold.release();
//! is_done.recv()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address_limit;
mod builder;
mod device;
mod memory;
mod os;
mod page_file;
mod page_table;
mod private;
mod streams;
mod timeline;

#[doc(hidden)]
pub use address_limit::AddressLimit;
pub use builder::HostDeviceBuilder;
use devheap_backend::BackendError;
pub use device::HostDevice;
pub use private::PrivateDevice;
pub use streams::Hold;

fn unknown_handle(call: &'static str) -> BackendError {
    BackendError::Failed { call, reason: "the handle is released, or not from this device".into() }
}
