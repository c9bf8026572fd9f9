//! Keeps freed blocks whole, for the next request of the same size class.
//!
//! [`LruCache`] is the policy, and calls nothing. [`LruPool`] joins it to a [`Backing`] allocator.

mod backing;
mod builder;
mod cache;
mod idle;
mod pool;

pub use backing::Backing;
pub use builder::LruPoolBuilder;
pub use cache::{LruCache, LruCounters, LruLimits};
pub use pool::{ForeignPoolBlock, LruPool, PoolBlock, PoolError};
