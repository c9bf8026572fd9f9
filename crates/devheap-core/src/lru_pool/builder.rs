use std::fmt;

use super::backing::Observed;
use crate::{Backing, LruCache, LruLimits, LruPool, Rounding, SizeClass};

/// The settings of an [`LruPool`]. Observers are among them, so that none can miss an allocation.
#[must_use]
pub struct LruPoolBuilder<B: Backing> {
    source: Observed<B>,
    limits: LruLimits,
    rounding: Rounding,
}

impl<B: Backing> LruPoolBuilder<B> {
    pub(super) fn new(backing: B) -> Self {
        Self {
            source: Observed { backing, on_allocate: Vec::new(), on_release: Vec::new() },
            limits: LruLimits::blocks(100).auto_resize(true),
            rounding: Rounding::Exact,
        }
    }

    /// How much may be idle. The default is 100 blocks, with auto-resize.
    pub fn limits(self, limits: LruLimits) -> Self {
        Self { limits, ..self }
    }

    /// How sizes are rounded. By default they are not.
    pub fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding, ..self }
    }

    /// Adds an observer of each block that the backing has just allocated. It sees no hits.
    pub fn on_allocate(mut self, observer: impl FnMut(SizeClass, &B::Block) + Send + 'static) -> Self {
        self.source.on_allocate.push(Box::new(observer));
        self
    }

    /// Adds an observer of each block that is about to go back to the backing.
    pub fn on_release(mut self, observer: impl FnMut(SizeClass, &B::Block) + Send + 'static) -> Self {
        self.source.on_release.push(Box::new(observer));
        self
    }

    /// An empty pool.
    pub fn build(self) -> LruPool<B> {
        LruPool::assemble(self.source, LruCache::new(self.limits), self.rounding)
    }
}

impl<B: Backing> fmt::Debug for LruPoolBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { limits, rounding, .. } = self;
        f.debug_struct("LruPoolBuilder")
            .field("limits", limits)
            .field("rounding", rounding)
            .finish_non_exhaustive()
    }
}
