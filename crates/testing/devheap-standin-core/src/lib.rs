//! The machinery inside the stand-in drivers. Tests use `devheap-standin` instead.
//!
//! A library is one static [`Driver`] and a set of [`entry_points!`] that spell out its vendor's rules.
//! Each library links its own copy of this crate, so no state is shared between them.
//!
//! Streams run on threads, but no verdict on a release depends on their timing. Every piece of work
//! has a place on a vector [`Clock`], and the driver remembers how far it has *told the host* that each
//! stream has come. Memory may be released only when all work that touches it lies behind that point.

mod bytes;
mod controls;
mod driver;
mod ffi;
mod fork;
mod handles;
mod machine;
mod memory;
mod pinned;
mod settings;
mod streams;
mod work;
mod worker;

pub use bytes::{Bytes, Charge};
pub use controls::{Controls, Injection, Intercept, Outstanding};
pub use driver::{Call, Driver, current_thread};
pub use ffi::{In, Out};
pub use handles::Handles;
pub use machine::{Failure, Machine, Outcome, Vendor, require, violation};
pub use memory::{Access, Mapping, Memory, Origin, is_device_address};
pub use pinned::PinnedMemory;
pub use settings::Settings;
pub use streams::{Clock, StreamId, Streams};
pub use work::{DeviceMemory, Kernel, Launch, Parameter, Touch, Work};

/// How many devices every stand-in offers.
pub const DEVICES: usize = 2;
