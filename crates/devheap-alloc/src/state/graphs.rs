//! Captures, and the pools of the graphs that they make.
//!
//! Captured work does not run, so it has no ticks. What protects it is that a pool's arena is lent to captures
//! alone, and that other blocks which a capture used are held until the pool closes. Inside a capture, a block
//! is reused only by the stream that freed it, and streams are ordered by markers that are never asked about.

use devheap_backend::BackendError;

use std::collections::BTreeMap;

use super::arena::{ArenaId, IDLE, IN_BOOKS, Tenure, lane, plain};
use super::freed::Freed;
use super::{Fence, Slot, State, Tick};
use crate::{InvalidRequest, Result};

/// Names a pool of graphs. Never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GraphKey(u64);

/// Names a capture. Never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaptureId {
    pub(super) pool: GraphKey,
    number: u64,
}

#[derive(Debug)]
pub(super) struct GraphBooks {
    pub arena: ArenaId,
    pub capture: Option<CaptureId>,
    /// The pool's own blocks that were freed during the capture, and that it cannot use again.
    pub put_off: Vec<Freed>,
    /// Other blocks that its graphs use, and whose buffers are gone.
    pub held: Vec<Freed>,
    /// Real work on bytes that its graphs use, which a launch cannot declare. By stream, the latest tick.
    before_launch: BTreeMap<Slot, Tick>,
    /// Set once it is closed: the work that may include a launch.
    pub launches: Option<Vec<Fence>>,
}

impl State {
    pub fn open_graph_pool(&mut self) -> Result<GraphKey> {
        if self.settings.is_fixed() && self.settings.page_size.is_none() {
            return Err(
                BackendError::Unsupported("graphs in a fixed reservation without virtual memory").into()
            );
        }
        let arena = self.open_arena(Tenure::Graphs)?;
        self.names_given += 1;
        let key = GraphKey(self.names_given);
        self.graphs.insert(
            key,
            GraphBooks {
                arena,
                capture: None,
                put_off: vec![],
                held: vec![],
                before_launch: BTreeMap::new(),
                launches: None,
            },
        );
        Ok(key)
    }

    pub fn reserve_for_graphs(&mut self, key: GraphKey, bytes: u64) -> Result<()> {
        self.set_aside(self.graphs[&key].arena, bytes)
    }

    pub fn close_graph_pool(&mut self, key: GraphKey) -> Result<()> {
        let launches = self.timelines.slots().map(|slot| self.timelines.now(slot)).collect();
        self.graph_books(key).launches = Some(launches);
        self.wake_waiters();
        Ok(self.drain()?)
    }

    /// Lets go of the closed pools whose launches have ended.
    pub(super) fn end_closed_graph_pools(&mut self) {
        let has_ended = |books: &GraphBooks| {
            books
                .launches
                .as_ref()
                .is_some_and(|all| all.iter().all(|&fence| self.timelines.has_passed(fence)))
        };
        let ended: Vec<_> =
            self.graphs.iter().filter(|(_, books)| has_ended(books)).map(|(&key, _)| key).collect();
        for key in ended {
            let books = self.graphs.remove(&key).expect(IN_BOOKS);
            self.arenas[books.arena.index()].tenure = Tenure::Draining;
            books.held.into_iter().for_each(|freed| self.unpark_and_route(freed));
        }
    }

    /// The work that closed pools wait for.
    pub(super) fn launches(&self) -> impl Iterator<Item = Fence> {
        self.graphs.values().flat_map(|books| books.launches.iter().flatten().copied())
    }

    /// Has the pool's launches wait for real work on a block that they use.
    pub(super) fn put_before_launch(&mut self, key: GraphKey, fences: impl Iterator<Item = Fence>) {
        let Some(books) = self.graphs.get_mut(&key) else { return };
        for fence in fences.filter(|&fence| !self.timelines.has_passed(fence)) {
            let tick = books.before_launch.entry(fence.slot).or_default();
            *tick = fence.tick.max(*tick);
        }
    }

    pub fn order_launch(&mut self, key: GraphKey, slot: Slot) -> Result<()> {
        self.ensure_not_captured(slot, "launching a graph on it")?;
        let mut fences = self.graphs[&key].before_launch.iter().map(|(&slot, &tick)| Fence { slot, tick });
        Ok(fences.try_for_each(|fence| self.timelines.order_after(slot, fence))?)
    }

    pub fn is_capturing(&self) -> bool {
        self.timelines.captures > 0
    }

    pub(super) fn capture_arena(&self, slot: Slot) -> Option<ArenaId> {
        Some(self.graphs[&self.timelines[slot].capture?.pool].arena)
    }

    pub fn begin_capture(&mut self, slot: Slot, pool: GraphKey) -> Result<CaptureId> {
        if self.graphs[&pool].capture.is_some() {
            return Err(InvalidRequest::Capturing("beginning a second capture into one pool").into());
        }
        self.poll_all()?;
        self.names_given += 1;
        let id = CaptureId { pool, number: self.names_given };
        self.join_capture(slot, id)?;
        // What real work may still touch is of no use to a graph, which may be launched on any stream.
        let arena = self.graphs[&pool].arena;
        self.timelines.slots().for_each(|slot| self.arenas[arena.index()].seal(slot));
        self.graph_books(pool).capture = Some(id);
        self.timelines.captures += 1;
        self.refresh_timelines();
        Ok(id)
    }

    pub fn join_capture(&mut self, slot: Slot, id: CaptureId) -> Result<()> {
        self.ensure_not_captured(slot, "capturing it again")?;
        self.timelines[slot].enter_capture(id)?;
        self.uses.give_recorded_to(slot, id.pool);
        self.refresh_timelines();
        Ok(())
    }

    /// It is too late for a marker, so the stream's real work stays under its open tick until the capture ends.
    pub fn note_joined(&mut self, slot: Slot, id: CaptureId) -> Result<()> {
        self.ensure_not_captured(slot, "capturing it again")?;
        self.timelines[slot].device_stream()?.declare_capture(true)?;
        self.timelines[slot].capture = Some(id);
        self.uses.give_recorded_to(slot, id.pool);
        self.refresh_timelines();
        Ok(())
    }

    pub fn end_capture(&mut self, id: CaptureId) {
        let arena = self.graphs[&id.pool].arena;
        for slot in self.timelines.slots() {
            if self.timelines[slot].capture == Some(id) {
                self.timelines[slot].leave_capture();
                let fit = &mut self.arenas[arena.index()].fit;
                while let Some(hole) = fit.largest_hole(lane(slot)) {
                    fit.retag(hole.id, plain(IDLE)).expect(IN_BOOKS);
                }
            }
        }
        self.timelines.captures -= 1;
        self.refresh_timelines();
        self.graph_books(id.pool).capture = None;
        std::mem::take(&mut self.graph_books(id.pool).put_off)
            .into_iter()
            .for_each(|freed| self.unpark_and_route(freed));
        self.wake_waiters();
    }

    /// Holds a stream's later work behind all that another has queued.
    pub fn wait_for_stream(&mut self, slot: Slot, other: Slot) -> Result<()> {
        match (self.timelines[slot].capture, self.timelines[other].capture) {
            (None, None) => {
                let fence = self.timelines.now(other);
                Ok(self.timelines.order_after(slot, fence)?)
            }
            (one, another) if one == another => Ok(self.timelines.order_in_capture(slot, other)?),
            _ => Err(InvalidRequest::Capturing("a wait between it and a stream outside the capture").into()),
        }
    }

    pub fn ensure_not_captured(&self, slot: Slot, what: &'static str) -> Result<()> {
        if self.timelines[slot].capture.is_some() {
            Err(InvalidRequest::Capturing(what).into())
        } else {
            Ok(())
        }
    }

    pub(super) fn graph_books(&mut self, key: GraphKey) -> &mut GraphBooks {
        self.graphs.get_mut(&key).expect(IN_BOOKS)
    }
}
