//! When each block was allocated and freed, from a history that may lack its start or whole kinds of event.
//!
//! A block lives until its `free_requested`. If other streams use it, its memory is pending from then until its
//! `free_completed`. A block that is freed, or is there at the end, with no `alloc` was live before the history.

use std::collections::{BTreeMap, HashSet};

use super::layout::{Block, Device, Entry};

/// A block from its allocation to its free. Times are indices of entries, and the number of entries is the end.
#[derive(Clone, Copy)]
pub(super) struct Life {
    pub(super) block: Block,
    /// `None` if it was live before the history.
    pub(super) start: Option<usize>,
    /// `None` if it is live at the end.
    pub(super) end: Option<usize>,
    /// When its memory could be used again, if that was not at once.
    pub(super) pending_until: Option<usize>,
}

#[derive(Default)]
pub(super) struct Lives {
    pub(super) all: Vec<Life>,
    /// Blocks that were allocated during the history, with no event to say so.
    pub(super) missing_allocs: usize,
    /// Blocks that were freed, with no event to say so.
    pub(super) missing_frees: usize,
}

impl Lives {
    pub(super) fn of(device: &Device) -> Self {
        let Device { entries, final_blocks, .. } = device;
        let has_frees =
            entries.iter().any(|entry| matches!(entry, Entry::FreeRequested(_) | Entry::FreeCompleted(_)));
        let has_allocs = entries.iter().any(|entry| matches!(entry, Entry::Alloc(_)));
        let mut walk =
            Walk { final_blocks, lives: Self::default(), live: BTreeMap::new(), used: HashSet::new() };
        for (now, entry) in entries.iter().enumerate() {
            match *entry {
                Entry::Alloc(block) => {
                    if !has_frees {
                        walk.displace_overlapped(block, now);
                    }
                    walk.begin(block, Some(now), now);
                }
                Entry::FreeRequested(block) => walk.request_free(block, now),
                Entry::FreeCompleted(block) => walk.complete_free(block, now),
                Entry::Grow(_) | Entry::Release(_) | Entry::Oom(_) => {}
            }
        }
        let mut lives = walk.finish(entries.len());
        if !has_allocs && lives.missing_allocs > 0 {
            lives.start_freed_blocks_late();
        }
        lives
    }

    /// The blocks that were live before the history.
    pub(super) fn before_history(&self) -> impl Iterator<Item = &Life> {
        self.all.iter().filter(|life| life.start.is_none())
    }

    /// Where `alloc` was not recorded, a free does not show that its block was there from the start.
    fn start_freed_blocks_late(&mut self) {
        for life in self.all.iter_mut().filter(|life| life.start.is_none() && life.end.is_some()) {
            life.start = life.end;
            self.missing_allocs += 1;
        }
    }
}

struct Walk<'a> {
    final_blocks: &'a BTreeMap<u64, Block>,
    lives: Lives,
    live: BTreeMap<u64, Tenant>,
    /// Every address that has held a block so far.
    used: HashSet<u64>,
}

/// The block that is at an address now.
#[derive(Clone, Copy)]
struct Tenant {
    life: usize,
    free_requested: Option<usize>,
}

impl Walk<'_> {
    fn begin(&mut self, block: Block, start: Option<usize>, now: usize) {
        let tenant = Tenant { life: self.lives.all.len(), free_requested: None };
        self.lives.all.push(Life { block, start, end: None, pending_until: None });
        self.used.insert(block.address);
        if let Some(previous) = self.live.insert(block.address, tenant) {
            self.end_unseen(previous, Some(now));
        }
    }

    /// Begins a block that has no `alloc`. It was there from the start, unless another has had its address since.
    fn begin_unseen(&mut self, block: Block, now: usize) {
        let address = block.address;
        let start = self.used.contains(&address).then_some(now);
        self.lives.missing_allocs += usize::from(start.is_some());
        self.begin(block, start, now);
    }

    /// Ends a block that is gone with no `free_completed`: when its free was requested, or else at `latest`.
    fn end_unseen(&mut self, tenant: Tenant, latest: Option<usize>) {
        self.lives.missing_frees += usize::from(tenant.free_requested.is_none());
        self.lives.all[tenant.life].end = tenant.free_requested.or(latest);
    }

    fn request_free(&mut self, block: Block, now: usize) {
        let address = block.address;
        if self.live.get(&address).is_none_or(|tenant| tenant.free_requested.is_some()) {
            self.begin_unseen(block, now);
        }
        self.live.entry(address).and_modify(|tenant| tenant.free_requested = Some(now));
    }

    fn complete_free(&mut self, block: Block, now: usize) {
        let address = block.address;
        if !self.live.contains_key(&address) {
            self.begin_unseen(block, now);
        }
        if let Some(tenant) = self.live.remove(&address) {
            let (life, end) = (&mut self.lives.all[tenant.life], tenant.free_requested.unwrap_or(now));
            (life.end, life.pending_until) = (Some(end), (now > end + 1).then_some(now));
        }
    }

    /// Where no free was recorded, a block is known to be gone when another takes some of its bytes.
    fn displace_overlapped(&mut self, block: Block, now: usize) {
        while let Some((&address, &tenant)) = self.live.range(..block.range().end).next_back()
            && self.lives.all[tenant.life].block.range().end > block.address
            && !self.is_final(tenant)
        {
            self.live.remove(&address);
            self.end_unseen(tenant, Some(now));
        }
    }

    fn is_final(&self, tenant: Tenant) -> bool {
        let Block { address, size, .. } = self.lives.all[tenant.life].block;
        self.final_blocks.get(&address).is_some_and(|last| last.size == size)
    }

    /// Squares the history with the state at the time of the dump.
    fn finish(mut self, end: usize) -> Lives {
        for (&address, &block) in self.final_blocks {
            match self.live.get(&address).map(|tenant| &mut self.lives.all[tenant.life]) {
                Some(life) if life.start.is_none() => life.block.stack = block.stack,
                Some(_) => {}
                None => self.begin_unseen(block, end),
            }
        }
        for (address, tenant) in std::mem::take(&mut self.live) {
            if !self.final_blocks.contains_key(&address) {
                self.end_unseen(tenant, None);
            } else if tenant.free_requested.is_some() {
                let life = &mut self.lives.all[tenant.life];
                (life.end, life.pending_until) = (tenant.free_requested, Some(end));
            }
        }
        self.lives
    }
}
