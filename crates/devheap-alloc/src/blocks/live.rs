//! Which streams have read or written a live block, and what else is known of it.

use std::sync::Arc;

use devheap_core::SizeClass;
use smallvec::SmallVec;

use crate::streams::{Fence, Fences, StreamIndex, Streams, Tick};
use crate::types::{CaptureId, PoolId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    /// Declared by hand. It orders nothing, and lasts until the free.
    Recorded,
}

impl Access {
    fn conflicts_with(self, later: Self) -> bool {
        matches!((self, later), (Self::Write, _) | (Self::Read, Self::Write))
    }
}

#[derive(Clone, Copy, Debug)]
struct StreamAccess {
    tick: Tick,
    stream: StreamIndex,
    access: Access,
}

impl StreamAccess {
    fn fence(&self) -> Fence {
        Fence { stream: self.stream, tick: self.tick }
    }
}

/// An access by work that was captured, which has no tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct CapturedAccess {
    capture: CaptureId,
    stream: StreamIndex,
    access: Access,
}

#[derive(Debug, Default)]
pub(crate) struct LiveBlock {
    /// The last write, each stream's last read since, and the recorded streams.
    accesses: SmallVec<[StreamAccess; 2]>,
    rare: Option<Box<Rare>>,
}

/// What few blocks have.
#[derive(Debug, Default)]
struct Rare {
    details: Details,
    /// The pools of the graphs that use it.
    graphs: SmallVec<[PoolId; 1]>,
    /// By the captures that are under way.
    captured: Vec<CapturedAccess>,
}

/// What was special about a block's allocation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Details {
    pub label: Option<Arc<str>>,
    pub pool: Option<PoolId>,
    pub is_exportable: bool,
    /// Set if its segment may be cached.
    pub class: Option<SizeClass>,
    pub born_in: Option<CaptureId>,
}

impl LiveBlock {
    /// A block whose first use has to wait for its bytes' former owners.
    pub fn after(former: impl Iterator<Item = Fence>) -> Self {
        let mut block = Self::default();
        for Fence { stream, tick } in former {
            block.accesses.push(StreamAccess { tick, stream, access: Access::Write });
        }
        block
    }

    pub fn details(&self) -> Option<&Details> {
        self.rare.as_ref().map(|rare| &rare.details)
    }

    pub fn details_mut(&mut self) -> &mut Details {
        &mut self.rare.get_or_insert_default().details
    }

    /// The pools of the graphs that use it, some of which may be gone.
    pub fn graphs(&self) -> &[PoolId] {
        self.rare.as_ref().map_or(&[], |rare| &rare.graphs)
    }

    /// The work on it, but for that of recorded streams.
    pub fn fences(&self) -> Fences {
        self.accesses.iter().map(StreamAccess::fence).collect()
    }

    /// The work on other streams that an access has to wait for.
    #[inline]
    pub fn conflicts(&self, stream: StreamIndex, access: Access) -> impl Iterator<Item = Fence> {
        let earlier =
            self.accesses.iter().filter(move |it| it.stream != stream && it.access.conflicts_with(access));
        earlier.map(StreamAccess::fence)
    }

    /// The streams whose work in a capture an access in the same capture has to wait for.
    pub fn captured_conflicts(
        &self,
        capture: CaptureId,
        access: Access,
    ) -> impl Iterator<Item = StreamIndex> {
        let earlier = self.rare.iter().flat_map(|rare| &rare.captured);
        earlier
            .filter(move |it| it.capture == capture && it.access.conflicts_with(access))
            .map(|it| it.stream)
    }

    /// The streams other than this one that have used it. A tick of `None` stands for all that is queued.
    pub fn other_streams(&self, home: StreamIndex) -> impl Iterator<Item = (StreamIndex, Option<Tick>)> {
        let others = self.accesses.iter().filter(move |it| it.stream != home);
        others.map(|it| (it.stream, (it.access != Access::Recorded).then_some(it.tick)))
    }

    /// Whether it was allocated in this capture, and no other stream or graph has used it.
    pub fn is_confined_to(&self, capture: CaptureId, home: StreamIndex) -> bool {
        self.other_streams(home).next().is_none()
            && self.rare.as_ref().is_some_and(|rare| {
                rare.details.born_in == Some(capture)
                    && rare.captured.iter().all(|it| it.stream == home)
                    && rare.graphs.iter().all(|&pool| pool == capture.pool)
            })
    }

    pub(super) fn is_recorded_on(&self, stream: StreamIndex) -> bool {
        self.accesses.iter().any(|it| (it.stream, it.access) == (stream, Access::Recorded))
    }

    /// Notes an access whose work has been queued behind its conflicts, or a recorded one.
    #[inline]
    pub fn note(&mut self, Fence { stream, tick }: Fence, access: Access) {
        // A write has waited for every earlier read and write, so it stands for them from now on.
        let is_replaced = |earlier: &StreamAccess| match access {
            Access::Write => earlier.access != Access::Recorded,
            _ => (earlier.stream, earlier.access) == (stream, access),
        };
        let new = StreamAccess { tick, stream, access };
        match self.accesses.as_mut_slice() {
            [only] if is_replaced(only) => *only = new,
            [first, last] if !is_replaced(first) && is_replaced(last) => *last = new,
            _ => {
                self.accesses.retain(|earlier| !is_replaced(earlier));
                self.accesses.push(new);
            }
        }
    }

    /// Notes an access in a capture, and forgets those of captures that have ended and of pools that no longer `exist`.
    pub fn note_captured(
        &mut self,
        (capture, stream): (CaptureId, StreamIndex),
        access: Access,
        streams: &Streams,
        exists: impl Fn(PoolId) -> bool,
    ) {
        let (rare, new) = (self.rare.get_or_insert_default(), CapturedAccess { capture, stream, access });
        rare.graphs.retain(|pool| exists(*pool));
        rare.captured.retain(|it| *it != new && streams[it.stream].capture() == Some(it.capture));
        rare.captured.push(new);
        self.note_graph(capture.pool);
    }

    pub(super) fn note_graph(&mut self, pool: PoolId) {
        let graphs = &mut self.rare.get_or_insert_default().graphs;
        graphs.retain(|other| *other != pool);
        graphs.push(pool);
    }
}
