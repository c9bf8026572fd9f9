//! Freed blocks that streams other than their home may still touch.
//!
//! A hole can wait for one stream only, so such a block stays allocated until its home stream is ordered
//! after all the others. It then becomes a hole in the home stream's lane.

use std::collections::{BTreeMap, BTreeSet};

use devheap_core::{Block, ExtentId};
use smallvec::SmallVec;

use super::arena::{ArenaId, IN_BOOKS};
use super::{Fence, Slot, State, Tick};

pub(super) type PendingKey = (ArenaId, ExtentId);

#[derive(Debug)]
pub(super) struct PendingBlock {
    pub block: Block,
    pub size: u64,
    pub home: Fence,
    /// The other streams' work. The block is queued under the last of these.
    pub others: SmallVec<[Fence; 2]>,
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
    /// Moves on every pending block whose next fence no longer holds its home stream back.
    pub(super) fn advance_pending(&mut self) {
        if self.is_capturing() {
            // A capture takes all that is in its streams' lanes of its pool for its own.
            return;
        }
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

    pub(super) fn advance(&mut self, arena: ArenaId, mut pending: PendingBlock) {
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
            let (tag, limit) =
                (self.tag_behind(pending.home), self.timelines[pending.home.slot].absorb_limit);
            self.learner.note_vacated(arena, pending.block.id());
            self.arenas[arena.index()].free(pending.block, tag, limit);
        } else {
            self.pending.insert(arena, pending);
        }
    }
}
