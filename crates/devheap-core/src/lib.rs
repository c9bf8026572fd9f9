//! The heap's algorithms for memory of your own: exact [best fit](BestFit) over offsets, and an [LRU pool](LruPool).
//!
//! They need no device. Nothing here reads or writes the memory that it manages, so that memory can be a device's.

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
