//! The heap: device memory that is handed out across streams and never reused too early.
//!
//! The handles that users hold ([`Heap`], [`Stream`], [`Buffer`]) are thin. All the books are one
//! `State` behind one lock, and all policy is safe code in the `state` module. Calls to the backend
//! go through `driver`, except for copies, whose soundness rests on what `transfer` has borrowed.
//!
//! Use this crate through the `devheap` facade.

#![deny(unsafe_code)]

mod allocate;
mod buffer;
mod builder;
#[allow(unsafe_code)]
mod capture;
mod cross_heap;
#[allow(unsafe_code)]
mod driver;
mod dump;
mod error;
#[allow(unsafe_code)]
mod forking;
mod growable;
mod heap;
#[cfg(test)]
mod interleavings;
mod learning;
#[cfg_attr(test, path = "lock_model.rs")]
mod lock;
mod marker;
mod options;
mod out_of_memory;
mod outbox;
#[allow(unsafe_code)]
mod pinned;
mod pool;
mod reclaim;
mod recording;
mod recovery;
mod settings;
mod state;
mod stats;
mod strategy;
mod stream;
mod submit;
#[allow(unsafe_code)]
mod tether;
#[allow(unsafe_code)]
mod transfer;
mod view;
mod workspace;

pub use buffer::Buffer;
pub use builder::HeapBuilder;
pub use capture::{Capture, Graph, GraphPool};
pub use devheap_core::{LruLimits, Rounding};
pub use dump::{Dump, Holder, Labelled, Leaks, Piece};
pub use error::{Error, InvalidRequest, Result};
pub use growable::Growable;
pub use heap::Heap;
pub use marker::{Marker, Timestamp};
pub use options::AllocOptions;
pub use out_of_memory::{Cause, OutOfMemory, PendingBytes};
pub use outbox::DriverEvent;
pub use pinned::Pinned;
pub use pool::{Pool, PoolOptions};
pub use reclaim::Reclaimer;
pub use recording::{Event, Recording, Sink};
pub use recovery::RecoveryStep;
pub use stats::{Stats, Usage};
pub use strategy::{Release, Reservation, Strategy};
pub use stream::{Stream, StreamId, StreamOptions};
pub use submit::{Job, Use};
pub use transfer::{Ticket, TransferError};
pub use view::{Readable, View, ViewMut, Writable};
pub use workspace::{Part, Workspace};
