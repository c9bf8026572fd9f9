//! The way of a freed block that cannot simply join its stream's lane.

use devheap_core::SizeClass;
use smallvec::SmallVec;

use super::arena::{ArenaId, Tenure, behind};
use super::graphs::GraphKey;
use super::pending::PendingBlock;
use super::uses::{Entry, Notes};
use super::{Access, Fence, Lease, PackedLease, State};
use crate::Event;

/// A block whose buffer is gone, with all that it may have to wait for.
#[derive(Debug)]
pub(super) struct Freed {
    pub arena: ArenaId,
    pub pending: PendingBlock,
    /// The pools of the graphs that use it.
    graphs: SmallVec<[GraphKey; 1]>,
    /// Set if it may be cached.
    class: Option<SizeClass>,
}

/// Why a freed block is neither a hole nor pending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Parked {
    Cached,
    HeldByGraphs,
}

impl State {
    /// Frees a block that has tracked uses or notes, or whose stream is not quiet. Returns whether the outbox is due.
    #[inline(never)]
    pub(super) fn give_back_slowly(&mut self, lease: PackedLease, len: u64) -> bool {
        let lease = lease.unpack();
        if self.timelines[lease.home].capture.is_some() {
            // Its own stream may have used it without saying so.
            self.note_use(&lease, lease.home, Access::Recorded);
        }
        self.reclaimers.note_change(i128::from(len));
        self.learner.note_freed(&lease);
        self.outbox.record(Event::Free { id: lease.id() });
        let Entry { uses, notes } = self.uses.remove(&self.arenas[lease.arena.index()], &lease.block);
        let notes = notes.map(|notes| *notes).unwrap_or_default();
        if let Some(pool) = notes.pool {
            self.pools[pool.0].usage.remove(len);
            self.forget_pool_if_unused(pool);
        }
        let tenure = self.arenas[lease.arena.index()].tenure;
        if uses.iter().all(|used| used.slot == lease.home) && self.is_free_within_capture(&lease, &notes) {
            let fence = self.timelines.now(lease.home);
            self.arenas[lease.arena.index()].free(lease.block, behind(fence), u64::MAX);
            self.wake_waiters();
            return self.outbox.is_due();
        }

        let (mut others, graphs) = (SmallVec::<[Fence; 2]>::new(), notes.graphs);
        for used in uses.iter().filter(|used| used.slot != lease.home) {
            let fence =
                if used.access == Access::Recorded { self.timelines.now(used.slot) } else { used.fence() };
            if !self.timelines.is_ordered_after(lease.home, fence) {
                others.push(fence);
            }
        }
        let (home, has_others) = (self.mark(&lease, &others), !others.is_empty());
        let size = self.arenas[lease.arena.index()].extent_of(&lease.block).size;
        let pending = PendingBlock { block: lease.block, size, home, others };
        graphs.iter().for_each(|&pool| self.put_before_launch(pool, pending.fences()));
        self.route(Freed { arena: lease.arena, pending, graphs, class: notes.class });
        if has_others {
            self.advance_pending();
        }
        // A drop cannot report a failure, and whatever it leaves is tried again later.
        if tenure == Tenure::Draining {
            _ = self.drain();
        }
        _ = self.release_excess();
        self.wake_waiters();
        self.outbox.is_due()
    }

    /// Whether the block was allocated in the capture that its stream is in, and only that stream has used it.
    fn is_free_within_capture(&self, lease: &Lease, notes: &Notes) -> bool {
        notes.born_in.is_some_and(|capture| {
            self.timelines[lease.home].capture == Some(capture)
                && self.capture_arena(lease.home) == Some(lease.arena)
                && notes.captured.iter().all(|used| used.slot == lease.home)
                && notes.graphs.iter().all(|&pool| pool == capture.pool)
        })
    }

    /// Records markers now where a later one would cover too much, and returns the home stream's fence. A marker that
    /// fails is recorded when it is needed.
    fn mark(&mut self, lease: &Lease, others: &[Fence]) -> Fence {
        let home = self.timelines.now(lease.home);
        if !self.is_capturing() {
            for fence in others {
                let timeline = &mut self.timelines[fence.slot];
                _ = timeline.poll_markers().and_then(|()| timeline.marker_for(fence.tick));
            }
            if self.timelines[lease.home].options.marker_at_every_free {
                self.timelines[lease.home].close();
            }
        }
        home
    }

    /// Sends a block to the first that still needs it: graphs, a capture, the cache, or its streams.
    fn route(&mut self, mut freed: Freed) {
        // A pool's own blocks go back to its arena, for its later captures.
        let holds = |key: &GraphKey| self.graphs.get(key).is_some_and(|books| books.arena != freed.arena);
        freed.graphs.retain(|key| holds(key));
        let is_own_capture = self.arenas[freed.arena.index()].tenure == Tenure::Graphs;
        let capturing = (self.graphs.iter().filter(|_| is_own_capture))
            .find_map(|(&key, books)| (books.arena == freed.arena && books.capture.is_some()).then_some(key));
        if let Some(key) = freed.graphs.pop() {
            self.park(&freed, Parked::HeldByGraphs);
            self.graph_books(key).held.push(freed);
        } else if let Some(key) = capturing {
            self.park(&freed, Parked::HeldByGraphs);
            self.graph_books(key).put_off.push(freed);
        } else if let Some(class) = freed.class.take() {
            self.park(&freed, Parked::Cached);
            let evicted = self.cache.put(class, freed);
            evicted.into_iter().for_each(|(_, freed)| self.unpark_and_route(freed));
        } else {
            self.advance(freed.arena, freed.pending);
        }
    }

    fn park(&mut self, freed: &Freed, why: Parked) {
        self.parked.insert((freed.arena, freed.pending.block.id()), why);
        self.parked_bytes += freed.pending.size;
    }

    pub(super) fn unpark(&mut self, freed: &Freed) {
        self.parked.remove(&(freed.arena, freed.pending.block.id()));
        self.parked_bytes -= freed.pending.size;
    }

    pub(super) fn unpark_and_route(&mut self, freed: Freed) {
        self.unpark(&freed);
        self.route(freed);
    }
}
