//! Freed blocks that streams other than their home may still touch.
//!
//! A hole can wait for one stream only, so such a block stays allocated until its home stream is ordered
//! after all the others. It then becomes a hole in the home stream's lane.

use std::collections::{BTreeMap, BTreeSet};

use devheap_core::{Block, ExtentId};
use smallvec::SmallVec;

use super::arena::{ArenaId, IDLE, IN_BOOKS, plain};
use super::{Access, Fence, PackedLease, Slot, State, Tick};

pub(super) type PendingKey = (ArenaId, ExtentId);

#[derive(Debug)]
pub(super) struct PendingBlock {
    pub block: Block,
    pub size: u64,
    pub home: Fence,
    /// The other streams' work. The block is queued under the last of these.
    others: SmallVec<[Fence; 2]>,
}

impl PendingBlock {
    pub fn fences(&self) -> impl Iterator<Item = Fence> + '_ {
        self.others.iter().copied().chain([self.home])
    }
}

#[derive(Debug, Default)]
pub(super) struct Pending {
    pub blocks: BTreeMap<PendingKey, PendingBlock>,
    /// For each home and other stream, the blocks in the order in which they can come free.
    queues: BTreeMap<(Slot, Slot), BTreeSet<(Tick, PendingKey)>>,
    pub bytes: u64,
}

impl Pending {
    fn insert(&mut self, arena: ArenaId, pending: PendingBlock) {
        let (key, next) = ((arena, pending.block.id()), *pending.others.last().expect(IN_BOOKS));
        self.queues.entry((pending.home.slot, next.slot)).or_default().insert((next.tick, key));
        self.bytes += pending.size;
        self.blocks.insert(key, pending);
    }

    pub fn in_arena(&self, arena: ArenaId) -> impl Iterator<Item = ExtentId> {
        self.blocks
            .range((arena, ExtentId::MIN)..)
            .map_while(move |(key, _)| (key.0 == arena).then_some(key.1))
    }

    pub fn remove(&mut self, key: PendingKey) -> PendingBlock {
        let pending = self.blocks.remove(&key).expect(IN_BOOKS);
        let next = pending.others.last().expect(IN_BOOKS);
        let pair = (pending.home.slot, next.slot);
        let queue = self.queues.get_mut(&pair).expect(IN_BOOKS);
        queue.remove(&(next.tick, key));
        if queue.is_empty() {
            self.queues.remove(&pair);
        }
        self.bytes -= pending.size;
        pending
    }
}

impl State {
    /// Frees a block that has tracked uses, or whose home stream cannot free quietly.
    #[inline(never)]
    pub(super) fn give_back_used(&mut self, lease: PackedLease) {
        let lease = lease.unpack();
        let arena = &self.arenas[lease.arena.index()];
        let (uses, size) = (self.uses.remove(arena, &lease.block), arena.extent_of(&lease.block).size);
        let mut others = SmallVec::<[Fence; 2]>::new();
        for used in uses.iter().filter(|used| used.slot != lease.home) {
            let fence =
                if used.access == Access::Recorded { self.timelines.now(used.slot) } else { used.fence() };
            if !self.timelines.is_ordered_after(lease.home, fence) {
                others.push(fence);
            }
        }
        // A later marker would cover later work too. If one fails, it is recorded when it is needed.
        for fence in &others {
            let timeline = &mut self.timelines[fence.slot];
            _ = timeline.poll_markers().and_then(|()| timeline.marker_for(fence.tick));
        }
        let timeline = &mut self.timelines[lease.home];
        let tick = timeline.now();
        if timeline.options.marker_at_every_free {
            timeline.close();
        }
        let others_were_polled = !others.is_empty();
        self.advance(
            lease.arena,
            PendingBlock { block: lease.block, size, home: Fence { slot: lease.home, tick }, others },
        );
        if others_were_polled {
            self.advance_pending();
        }
    }

    /// Moves on every pending block whose next fence no longer holds its home stream back.
    pub(super) fn advance_pending(&mut self) {
        let mut from = (Slot(0), Slot(0));
        while let Some((&(home, other), queue)) = self.pending.queues.range(from..).next() {
            match queue.first() {
                Some(&(tick, key)) if tick <= self.timelines.ordered_up_to(home, other) => {
                    let pending = self.pending.remove(key);
                    self.advance(key.0, pending);
                }
                _ => from = (home, Slot(other.0 + 1)),
            }
        }
    }

    fn advance(&mut self, arena: ArenaId, mut pending: PendingBlock) {
        let timelines = &mut self.timelines;
        pending.others.retain(|&mut fence| {
            let ordered = timelines.is_ordered_after(pending.home.slot, fence);
            if ordered && !timelines.has_passed(fence) {
                // The home stream's wait stands in for the fence, so its tick must cover that wait.
                pending.home = timelines.now(pending.home.slot);
            }
            !ordered
        });
        if pending.others.is_empty() {
            let arena = &mut self.arenas[arena.index()];
            if timelines.has_passed(pending.home) {
                arena.fit.free_as(pending.block, plain(IDLE)).expect(IN_BOOKS);
            } else {
                arena.free(pending.block, pending.home, timelines[pending.home.slot].absorb_limit);
            }
        } else {
            self.pending.insert(arena, pending);
        }
    }
}
