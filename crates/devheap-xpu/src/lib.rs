//! Kunlunxin XPUs, through the vendor's runtime. It is loaded when a device is opened, so a build needs no SDK.
//!
//! The runtime has segments, pinned memory, streams and events, and little else. What is missing is made from
//! those, and which way is taken depends on the symbols that the library exports, not on its name:
//!
//! | | XRE5 | XRE4 |
//! |---|---|---|
//! | A marker has passed | when `xpu_event_query` says 0 | when a waiter thread returns from `xpu_event_wait` |
//! | A copy | is queued, unless its host memory is not pinned | waits for its stream, then runs at once |
//! | A fill | is a small upload, doubled by copies on the device | the same |
//! | A stream is idle | never known | never known |
//!
//! Only the meaning of an error code depends on the version that the runtime reports.
//!
//! Any thread may call, and keeps its current device. Use this crate through the `devheap` facade, with its `xpu`
//! feature.

mod api;
mod code;
mod device;
mod info;
mod latch;
mod marker;
mod memory;
mod runtime;
mod stream;
mod streams;
mod transfer;
mod waiter;

pub use device::XpuDevice;

/// The runtime's `XPUStream`. Null is the device's default stream.
pub type RawStream = *mut std::ffi::c_void;
