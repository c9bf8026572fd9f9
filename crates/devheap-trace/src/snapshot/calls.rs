//! The calls that a snapshot does not record, worked out from what they did.
//!
//! | Call | What shows it |
//! |---|---|
//! | A capture | Requests in a row that go to one private pool |
//! | The end of a pool's graphs | PyTorch releases one of its segments, which it never does before |
//! | `empty_cache` | Segments are released, and not to make room for the next request |
//!
//! `empty_cache` leaves no mark if PyTorch has nothing to release, though another allocator may have.
//! `torch.cuda.graph` calls it before every capture, so it is assumed there unless PyTorch still had an idle segment.

use std::collections::BTreeMap;
use std::ops::Range;

use super::layout::{Block, Entry, Pool, Segment};
use super::ranges::Ranges;
use super::stacks;
use crate::Call;

/// The size of a segment of small blocks. A capture's own set-up can leave one idle.
const SMALL_SEGMENT_BYTES: u64 = 2 << 20;

/// Follows the history beside its rows. Each `row` is that of the trace's next row.
pub(super) struct Calls {
    calls: Vec<(usize, Call)>,
    segments: Ranges<Pool>,
    /// `None` if there is no private pool, and so no capture.
    occupancy: Option<Occupancy>,
    capture: Option<Capture>,
    /// Whether a private pool was used on the default stream, which cannot be captured.
    has_mem_pool: bool,
}

#[derive(Clone, Copy)]
struct Capture {
    /// Its place among the calls.
    call: usize,
    pool: Pool,
    /// That of its latest request.
    stream: u64,
}

impl Calls {
    pub(super) fn new(segments: Ranges<Pool>, has_private_pools: bool) -> Self {
        let mut bytes_of_pool = BTreeMap::<u32, u64>::new();
        for (range, pool) in segments.iter().filter(|&(_, pool)| pool != Pool::DEFAULT) {
            *bytes_of_pool.entry(pool.number()).or_default() += range.end - range.start;
        }
        let calls =
            bytes_of_pool.into_iter().map(|(pool, bytes)| (0, Call::ReservePool { pool, bytes })).collect();
        let occupancy = has_private_pools.then(|| Occupancy {
            blocks: Ranges::new(),
            maybe_idle: segments.iter().map(|(range, _)| range.start).collect(),
        });
        Self { calls, segments, occupancy, capture: None, has_mem_pool: false }
    }

    pub(super) fn alloc(&mut self, row: usize, block: Block) {
        if let Some(occupancy) = &mut self.occupancy {
            occupancy.blocks.insert(block.range(), ());
            let pool = self.segments.at(block.address).map_or(Pool::DEFAULT, |(_, pool)| pool);
            self.request(row, pool, block.stream);
        }
    }

    /// A failure that names no pool is the capture's, if it is on the same stream.
    pub(super) fn fail(&mut self, row: usize, pool: Option<Pool>, stream: u64) {
        let capture = self.capture.filter(|capture| capture.stream == stream);
        self.request(row, pool.or(capture.map(|capture| capture.pool)).unwrap_or(Pool::DEFAULT), stream);
    }

    pub(super) fn free(&mut self, block: Block) {
        if let Some(occupancy) = &mut self.occupancy {
            occupancy.blocks.remove(block.range());
            occupancy.maybe_idle.push(block.address.saturating_add(block.size / 2));
        }
    }

    /// Delays the free in `row`, and returns what [`Self::complete_free`] takes to say for how long.
    pub(super) fn delay_free(&mut self, row: usize) -> usize {
        self.push(row, Call::DelayFree { until: usize::MAX })
    }

    pub(super) fn complete_free(&mut self, row: usize, delay: usize) {
        self.calls[delay].1 = Call::DelayFree { until: row };
    }

    pub(super) fn grow(&mut self, segment: Segment) {
        self.segments.insert(segment.range(), segment.pool.unwrap_or(Pool::DEFAULT));
    }

    /// `next` is the entry that follows the release.
    pub(super) fn release(&mut self, row: usize, segment: Segment, next: Option<&Entry>) {
        self.capture = None;
        if let Some(pool) = self.segments.remove(segment.range()).filter(|&pool| pool != Pool::DEFAULT) {
            self.push(row, Call::ReleasePool { pool: pool.number() });
        }
        // A release that makes room has the stack of the request that needs it.
        let is_ordinary = |pool: Option<Pool>| pool.is_none_or(|pool| pool == Pool::DEFAULT);
        let makes_room = match next {
            Some(Entry::Release(_)) => return,
            Some(Entry::Oom(failure)) => is_ordinary(failure.pool) && failure.stack == segment.stack,
            Some(Entry::Grow(new)) => {
                is_ordinary(new.pool) && new.stack == segment.stack && new.stack != stacks::EMPTY
            }
            _ => false,
        };
        if !makes_room {
            self.push(row, Call::EmptyCache);
        }
    }

    pub(super) fn has_mem_pool(&self) -> bool {
        self.has_mem_pool
    }

    /// The calls that come before one of the trace's `rows`.
    pub(super) fn finish(mut self, rows: usize) -> Vec<(usize, Call)> {
        self.calls.truncate(self.calls.partition_point(|&(row, _)| row < rows));
        self.calls
    }

    fn request(&mut self, row: usize, pool: Pool, stream: u64) {
        let ongoing = self.capture.take().filter(|capture| capture.pool == pool);
        if pool == Pool::DEFAULT {
            return;
        }
        self.has_mem_pool |= stream == 0;
        let capture = Call::Capture { pool: pool.number(), until: row + 1 };
        let call = match ongoing {
            Some(Capture { call, .. }) => {
                self.calls[call].1 = capture;
                call
            }
            None => {
                let has_idle_segment = self.occupancy.as_mut().is_some_and(|it| it.has_idle(&self.segments));
                // A `MemPool` is no capture, so idle memory must not be out of its reach.
                if (stream == 0 || !has_idle_segment) && self.calls.last() != Some(&(row, Call::EmptyCache)) {
                    self.push(row, Call::EmptyCache);
                }
                self.push(row, capture)
            }
        };
        self.capture = Some(Capture { call, pool, stream });
    }

    fn push(&mut self, row: usize, call: Call) -> usize {
        self.calls.push((row, call));
        self.calls.len() - 1
    }
}

/// Where PyTorch's live blocks are.
struct Occupancy {
    blocks: Ranges<()>,
    /// An address in each segment that has lost a block since it was last found in use.
    maybe_idle: Vec<u64>,
}

impl Occupancy {
    /// Whether the default pool has a large segment with no block in it. An address is ruled out only once.
    fn has_idle(&mut self, segments: &Ranges<Pool>) -> bool {
        let is_idle = |(range, pool): (Range<u64>, Pool)| {
            pool == Pool::DEFAULT
                && range.end - range.start > SMALL_SEGMENT_BYTES
                && self.blocks.last_in(range).is_none()
        };
        while self.maybe_idle.pop_if(|address| !segments.at(*address).is_some_and(is_idle)).is_some() {}
        !self.maybe_idle.is_empty()
    }
}
