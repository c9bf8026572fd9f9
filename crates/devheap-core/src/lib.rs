//! Placement with no device: arithmetic on offsets, which tests anywhere.
//!
//! Nothing here reads or writes the memory that it manages, so that memory can be a device's. Items that are hidden from
//! these pages are for devheap's heap alone, and may change.

#![forbid(unsafe_code)]

mod best_fit;
mod lru_pool;
mod rounding;

pub use best_fit::{BestFit, Block, Class, Extent, ExtentId, FitError, Inconsistency, RangeId, Tag};
pub use lru_pool::{
    Backing, ForeignPoolBlock, LruCache, LruCounters, LruLimits, LruPool, LruPoolBuilder, PoolBlock,
    PoolError,
};
pub use rounding::{Rounding, SizeClass, SizeClassError};
