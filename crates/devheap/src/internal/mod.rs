//! What [`Registry`](crate::Registry), the bindings and the command share. It is no part of the API, and may change.

mod address_map;
mod buffer_table;
pub mod pytorch;
mod stream_table;

pub use self::buffer_table::{BufferTable, UseError};
pub use self::stream_table::StreamTable;
