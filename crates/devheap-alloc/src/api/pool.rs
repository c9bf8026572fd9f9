//! Named pools.

use std::fmt;
use std::sync::Arc;

use crate::heap::Shared;
use crate::types::PoolId;
use crate::{Heap, Result, Usage};

/// The settings of a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolOptions {
    pub(crate) name: Arc<str>,
    pub(crate) limit: u64,
    pub(crate) reserve: u64,
}

impl PoolOptions {
    /// A pool with no limit and no memory of its own. The name labels its buffers that have no label.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self { name: name.into(), limit: u64::MAX, reserve: 0 }
    }

    /// The most live bytes that the pool may have.
    pub fn limit(self, limit: u64) -> Self {
        Self { limit, ..self }
    }

    /// Memory to set aside at once. The pool then keeps this, and all that it grows by, to itself for as long
    /// as it lives. Without it, the pool's buffers share the heap's memory, which wastes none.
    pub fn reserve(self, reserve: u64) -> Self {
        Self { reserve, ..self }
    }
}

/// A part of a heap's budget with its own limit and figures. Its buffers may outlive it.
#[derive(Clone)]
pub struct Pool(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub shared: Arc<Shared>,
    pub key: PoolId,
    name: Arc<str>,
}

impl Heap {
    /// Creates a pool. Allocate from it with [`AllocOptions::pool`](crate::AllocOptions::pool).
    pub fn pool(&self, options: PoolOptions) -> Result<Pool> {
        let key = self
            .shared
            .change(|heap| heap.open_pool(options.name.clone(), options.limit, options.reserve))?;
        Ok(Pool(Arc::new(Inner { shared: self.shared.clone(), key, name: options.name })))
    }
}

impl Pool {
    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its live buffers.
    pub fn usage(&self) -> Usage {
        self.0.shared.lock().map(|heap| heap.pool_usage(self.0.key)).unwrap_or_default()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        _ = self.shared.change(|heap| {
            heap.close_pool(self.key);
            Ok(())
        });
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.name()).finish()
    }
}
