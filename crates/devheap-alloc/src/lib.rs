//! The heap: device memory that is handed out across streams and never reused too early.
//!
//! The handles that users hold ([`Heap`], [`Stream`], [`Buffer`]) are thin. All the books are one
//! `State` behind one lock, and all policy is safe code in the `state` module. Calls to the backend
//! go through `driver`, except for copies, whose soundness rests on what `transfer` has borrowed.
//!
//! Use this crate through the `devheap` facade.

#![deny(unsafe_code)]

mod buffer;
mod builder;
mod cross_heap;
#[allow(unsafe_code)]
mod driver;
mod error;
mod heap;
mod lock;
mod out_of_memory;
#[allow(unsafe_code)]
mod pinned;
mod recovery;
mod state;
mod stats;
mod stream;
mod submit;
#[allow(unsafe_code)]
mod tether;
#[allow(unsafe_code)]
mod transfer;
mod view;

pub use buffer::Buffer;
pub use builder::HeapBuilder;
pub use error::{Error, InvalidRequest, Result};
pub use heap::Heap;
pub use out_of_memory::{Cause, OutOfMemory, PendingBytes};
pub use pinned::Pinned;
pub use recovery::RecoveryStep;
pub use stats::Stats;
pub use stream::{Stream, StreamId, StreamOptions};
pub use submit::Job;
pub use transfer::{Ticket, TransferError};
pub use view::{Readable, View, ViewMut, Writable};
