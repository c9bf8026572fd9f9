//! Recounts the books, and compares them with the running totals.

use super::State;
use super::arena::{IDLE, Memory, UNMAPPED, fence_of};
use crate::{Error, Result};

impl State {
    pub fn check(&self) -> Result<()> {
        let ensure =
            |holds: bool, rule: &str| holds.then_some(()).ok_or_else(|| Error::Inconsistent(rule.into()));
        for arena in &self.arenas {
            arena.fit.check().map_err(|error| Error::Inconsistent(error.to_string()))?;
            let held = arena.memory().map(|memory| match memory {
                Memory::Range(range, _) => range.mapped_bytes(),
                Memory::Segment(segment) => segment.region().size,
            });
            let backed = arena.fit.extents().filter(|it| it.class != Some(UNMAPPED)).map(|it| it.size);
            ensure(held.sum::<u64>() == arena.reserved, "an arena's regions differ from its total")?;
            ensure(
                backed.sum::<u64>() == arena.reserved,
                "an arena's blocks and holes differ from its total",
            )?;
            ensure(arena.fit.holes(IDLE, 0).all(|hole| hole.stamp == 0), "an idle hole has a tick")?;
            let mut fences = arena.fit.extents().filter_map(|hole| fence_of(&hole));
            let is_swept =
                |slot: u16, tick| self.swept.get(usize::from(slot)).is_some_and(|&swept| tick <= swept);
            ensure(!fences.any(|it| is_swept(it.slot.0, it.tick)), "a sweep would miss a hole")?;
        }
        let stats = self.snapshot();
        let reserved = self.arenas.iter().map(|arena| arena.reserved).sum::<u64>() + self.spare_bytes();
        let pending = self.pending.blocks.values().map(|pending| pending.size).sum::<u64>();
        let by_stream = self.timelines.slots().map(|slot| self.timelines[slot].usage.live_bytes).sum::<u64>();
        let (blocks, bytes) =
            self.live_blocks().fold((0, 0), |(blocks, bytes), (_, it)| (blocks + 1, bytes + it.size));
        ensure(reserved == stats.reserved_bytes, "the arenas differ from the reserved total")?;
        ensure(reserved <= self.settings.budget, "more is reserved than the budget")?;
        ensure(pending == self.pending.bytes, "the pending blocks differ from their total")?;
        ensure(by_stream == stats.live_bytes, "the streams' live bytes differ from the heap's")?;
        ensure(bytes == self.leased_bytes(), "the live blocks differ from their total")?;
        ensure(blocks == stats.allocations - stats.frees, "the live blocks differ from their count")
    }
}
