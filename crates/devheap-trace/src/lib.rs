//! Allocation traces, which say what a program asked of its allocator, [op graphs](graph) and
//! [lists of buffers to pack](buffers).
//!
//! A trace has two forms. An [`Event`] is what a file says, with the program's own ids. A [`Row`] is
//! the same event ready to replay, with ids turned into small indices. Every [`Trace`] comes from a
//! [`TraceBuilder`], so one that exists is valid, whether it was read or made in code.
//!
//! [`History::read`] also takes PyTorch's memory snapshots and RMM's logs, and makes a trace of them.
//!
//! ```
//! use devheap_trace::{Event, Trace};
//!
//! let read = Trace::read("action,id,size,stream\nalloc,7,4096,0\nfree,7,,\n".as_bytes())?;
//! let made = Trace::from_events([Event::Alloc { id: 7, size: 4096, stream: 0 }, Event::Free { id: 7 }])?;
//! assert_eq!(read.rows(), made.rows());
//! assert_eq!(read.peak_live_bytes(), 4096);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

pub mod buffers;
mod builder;
pub mod destination;
mod error;
pub mod graph;
mod history;
pub mod limits;
mod pickle;
mod read;
mod snapshot;
mod table;
mod text;
pub mod timeline;
mod trace;
mod write;
mod writer;

pub use builder::TraceBuilder;
pub use error::{InvalidEvent, ReadError};
pub use history::{Call, Format, Frame, History, Recorded, RecordedFailure};
pub use trace::{Event, Row, Trace};
pub use writer::TraceWriter;
