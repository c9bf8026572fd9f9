//! Streams that take turns.
//!
//! A server gives each request the next stream of a pool, so the memory that a request needs is in the free list of an
//! earlier one. Searching every list at every allocation would take time in proportion to the number of streams. So a miss
//! makes idle the whole lists of the streams whose turn has ended, and the allocations after it find them on the warm path.

use super::request::{Place, Request};
use super::{Locked, State};
use crate::space::{Allocation, ArenaId, free_list};
use crate::streams::StreamIndex;
use crate::types::Result;

/// With no more streams than this, each keeps its list. The search is then quick, and they cut up one another's holes less.
const FEW_STREAMS: usize = 4;

/// One miss passes over this many streams whose turn has not ended, before it falls back to the search.
const PROBES: usize = 8;

/// How many of a stream's holes are counted.
const HOLE_PROBES: usize = 64;

impl Locked<'_> {
    /// Ends the turns that have ended, oldest first, and serves the request from their memory if it can.
    pub(super) fn take_after_ending_turns(&mut self, request: &Request) -> Result<Option<Allocation>> {
        if request.place != Place::Shared
            || self.streams.indexes().len() <= FEW_STREAMS
            || self.streams.is_capturing()
        {
            return Ok(None);
        }
        let mut probes = PROBES;
        for _ in 0..self.streams.active_count() {
            let Some(stream) = self.streams.next_active().filter(|_| probes > 0) else { break };
            if stream != request.stream && self.has_ended_turn(stream)? {
                let has_used_memory = self.streams[stream].usage().peak_live_bytes > 0;
                self.streams.deactivate(stream, has_used_memory);
                self.sweep(stream)?;
            } else {
                probes -= 1;
            }
        }
        Ok(self.take_hole(request))
    }
}

impl State {
    /// Whether a stream's work has ended, and it has freed more than it has kept.
    fn has_ended_turn(&mut self, stream: StreamIndex) -> Result<bool> {
        if self.streams[stream].policy().is_private() || !self.streams.has_finished(stream)? {
            return Ok(false);
        }
        let (live, holes) = (
            self.streams[stream].usage().live_bytes,
            self.space[ArenaId::LARGE].fit().holes(free_list(stream), 0),
        );
        let keeps_little = live == 0 || live <= holes.take(HOLE_PROBES).map(|hole| hole.size).sum();
        if !keeps_little {
            self.streams[stream].stop_taking_turns();
        }
        Ok(keeps_little)
    }
}
