//! The order in which pending blocks can come free.

use std::collections::{BTreeMap, BTreeSet};

use devheap_core::ExtentId;

use super::{EntryKey, FreedBlock};
use crate::space::{ArenaId, BlockId};
use crate::streams::{Fence, StreamIndex, Streams, Tick};

const QUEUED: &str = "a pending block is queued under the last of its other streams";

type Queue = BTreeSet<(Tick, BlockId, EntryKey)>;

#[derive(Debug, Default)]
pub(super) struct PendingQueues {
    /// For each home and other stream, the blocks by the tick of the other that they wait for.
    queues: BTreeMap<(StreamIndex, StreamIndex), Queue>,
    blocks: BTreeSet<BlockId>,
    /// For each stream, how many blocks wait for it, and the latest tick that any of them has waited for.
    waiting: BTreeMap<StreamIndex, (usize, Tick)>,
    bytes: u64,
}

impl PendingQueues {
    pub fn insert(&mut self, key: EntryKey, freed: &FreedBlock) {
        let (id, next) = (freed.allocation.id(), freed.others.last().expect(QUEUED));
        self.queues.entry((freed.home.stream, next.stream)).or_default().insert((next.tick, id, key));
        self.blocks.insert(id);
        for fence in freed.fences() {
            let (count, latest) = self.waiting.entry(fence.stream).or_default();
            (*count, *latest) = (*count + 1, fence.tick.max(*latest));
        }
        self.bytes += freed.size;
    }

    pub fn remove(&mut self, key: EntryKey, freed: &FreedBlock) {
        let (id, next) = (freed.allocation.id(), freed.others.last().expect(QUEUED));
        let pair = (freed.home.stream, next.stream);
        let queue = self.queues.get_mut(&pair).expect(QUEUED);
        queue.remove(&(next.tick, id, key));
        if queue.is_empty() {
            self.queues.remove(&pair);
        }
        self.blocks.remove(&id);
        for fence in freed.fences() {
            let (count, _) = self.waiting.get_mut(&fence.stream).expect(QUEUED);
            *count -= 1;
            if *count == 0 {
                self.waiting.remove(&fence.stream);
            }
        }
        self.bytes -= freed.size;
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn in_arena(&self, arena: ArenaId) -> impl Iterator<Item = ExtentId> {
        let from_first = self.blocks.range(BlockId { arena, extent: ExtentId::MIN }..);
        from_first.map_while(move |id| (id.arena == arena).then_some(id.extent))
    }

    pub fn fences(&self) -> impl Iterator<Item = Fence> {
        self.waiting.iter().map(|(&stream, &(_, tick))| Fence { stream, tick })
    }

    pub fn next_ready(&self, streams: &Streams, from: &mut (StreamIndex, StreamIndex)) -> Option<EntryKey> {
        self.queues.range(*from..).find_map(|(&(home, other), queue)| {
            *from = (home, other);
            let &(tick, _, key) = queue.first()?;
            (tick <= streams.ordered_up_to(home, other)).then_some(key)
        })
    }
}
