//! Placement with no device: arithmetic on offsets, which tests anywhere.
//!
//! Nothing here reads or writes the memory that it manages, so that memory can be a device's.

#![forbid(unsafe_code)]
