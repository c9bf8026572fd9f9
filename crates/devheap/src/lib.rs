//! Accelerator memory for ML engines: handed out across streams, fast, tight and never reused too early.
//!
//! ```
//! use devheap::{Heap, host::HostDevice};
//!
//! let heap = Heap::builder(HostDevice::new()?).budget(64 << 20).build()?;
//! let (compute, copy) = (heap.stream()?, heap.stream()?);
//!
//! let mut staging = heap.pinned(1 << 20)?;
//! staging.fill(7);
//! let mut weights = copy.alloc(1 << 20)?;
//! let upload = copy.upload(&mut weights, staging)?;
//!
//! let mut out = compute.alloc(1 << 20)?;
//! compute.copy(&mut out, &weights)?; // waits for the upload, on the device
//! drop(weights); // returns at once; the bytes are reused only after the copy
//!
//! let result = compute.download(&out, upload.wait()?)?.wait()?;
//! assert!(result.iter().all(|&byte| byte == 7));
//! # Ok::<(), devheap::Error>(())
//! ```
//!
//! Kernels go through [`Stream::submit`], which orders and protects their reads and writes in the same
//! way. Code that holds raw addresses declares other streams' uses with [`Buffer::record_use`].

#[cfg(doctest)]
mod compile_fail;
mod discovery;
mod registry;
#[cfg(feature = "trace")]
mod trace_file;

pub use devheap_alloc::*;
pub use devheap_backend as backend;
#[cfg(feature = "exec")]
pub use devheap_exec as exec;
#[cfg(feature = "host")]
pub use devheap_host as host;
pub use devheap_plan::pack;
#[cfg(feature = "sim")]
pub use devheap_sim as sim;

pub use self::discovery::{
    AvailableDevice, BackendKind, DeviceName, Devices, ParseDeviceNameError, Unavailable, builder, devices,
    open,
};
pub use self::registry::{Registry, RegistryError};
#[cfg(feature = "trace")]
pub use self::trace_file::{RecordError, TraceFile, record_to_file};
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "vulkan")]
pub mod vulkan;
#[cfg(feature = "xpu")]
pub mod xpu;
