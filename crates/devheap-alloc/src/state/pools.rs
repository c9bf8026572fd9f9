//! Named pools. Most are only an account; one with memory of its own has an arena too.

use std::sync::Arc;

use devheap_backend::BackendError;

use super::State;
use super::arena::{Arena, ArenaId, Tenure};
use crate::{Cause, InvalidRequest, PoolOptions, Result, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolKey(pub(super) usize);

#[derive(Debug)]
pub(super) struct PoolBooks {
    pub name: Arc<str>,
    limit: u64,
    pub usage: Usage,
    pub arena: Option<ArenaId>,
    is_open: bool,
}

impl State {
    pub fn open_pool(&mut self, options: &PoolOptions) -> Result<PoolKey> {
        let arena = (options.reserve > 0).then(|| self.open_arena(Tenure::Pool)).transpose()?;
        if let Some(arena) = arena
            && let Err(error) = self.set_aside(arena, options.reserve)
        {
            self.arenas[arena.index()].tenure = Tenure::Draining;
            _ = self.drain();
            return Err(error);
        }
        let (name, limit) = (options.name.clone(), options.limit);
        Ok(PoolKey(self.pools.insert(PoolBooks {
            name,
            limit,
            usage: Usage::default(),
            arena,
            is_open: true,
        })))
    }

    pub fn close_pool(&mut self, key: PoolKey) -> Result<()> {
        self.pools[key.0].is_open = false;
        if let Some(arena) = self.pools[key.0].arena.take() {
            self.arenas[arena.index()].tenure = Tenure::Draining;
        }
        self.forget_pool_if_unused(key);
        self.wake_waiters();
        Ok(self.drain()?)
    }

    pub(super) fn forget_pool_if_unused(&mut self, key: PoolKey) {
        if !self.pools[key.0].is_open && self.pools[key.0].usage.buffers == 0 {
            self.pools.remove(key.0);
        }
    }

    pub fn pool_usage(&self, key: PoolKey) -> Usage {
        self.pools[key.0].usage
    }

    /// By how much `len` more bytes would take a pool past its limit.
    pub fn excess_in_pool(&self, key: PoolKey, len: u64) -> u64 {
        self.pools[key.0].usage.live_bytes.saturating_add(len).saturating_sub(self.pools[key.0].limit)
    }

    pub(super) fn open_arena(&mut self, tenure: Tenure) -> Result<ArenaId> {
        if self.settings.is_fixed() && self.settings.page_size.is_none() {
            return Err(BackendError::Unsupported(
                "setting part of a fixed reservation aside without virtual memory",
            )
            .into());
        }
        let arena = Arena::new(tenure);
        let is_empty = |arena: &Arena| arena.tenure == Tenure::Draining && arena.fit.total_bytes() == 0;
        if let Some(id) =
            self.arena_ids().skip(ArenaId::BUILT_IN).find(|id| is_empty(&self.arenas[id.index()]))
        {
            self.arenas[id.index()] = arena;
            return Ok(id);
        }
        if self.arenas.len() == usize::from(u16::MAX) {
            return Err(
                InvalidRequest::Setting("a heap has at most 65,000 pools with memory of their own").into()
            );
        }
        self.arenas.push(arena);
        Ok(ArenaId(self.arenas.len() as u16 - 1))
    }

    /// Gives an arena `bytes` more of idle memory, without waiting for any.
    pub fn set_aside(&mut self, arena: ArenaId, bytes: u64) -> Result<()> {
        let size = bytes
            .checked_next_multiple_of(self.settings.granularity)
            .filter(|&it| it <= self.settings.budget);
        let cause = match size {
            None => Cause::NeverFits,
            Some(size) => match self.reserve(arena, size) {
                Ok(true) => return Ok(()),
                Ok(false) if self.headroom() >= size - self.spare_bytes().min(size) => Cause::DriverRefused,
                Ok(false) => Cause::Full,
                Err(error) => {
                    self.release_spare_pages();
                    return Err(error.into());
                }
            },
        };
        self.release_spare_pages();
        Err(Box::new(self.out_of_memory(bytes, cause, Vec::new())).into())
    }
}
