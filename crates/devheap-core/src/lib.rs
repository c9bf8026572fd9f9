//! Placement with no device: arithmetic on offsets, which tests anywhere.
//!
//! Nothing here reads or writes the memory that it manages, so that memory can be a device's.

#![forbid(unsafe_code)]

mod best_fit;

pub use best_fit::{BestFit, Block, Class, Extent, ExtentId, FitError, Inconsistency, RangeId, Tag};
