//! Which of PyTorch's pools each segment belonged to.
//!
//! The segments at the dump name their pools. Newer releases also name the pool in each event, but 2.11 does not.
//! There, a segment that was released counts as a graph's if it is on the stream that `torch.cuda.graph` keeps for
//! its captures.

use std::collections::HashMap;
use std::sync::Arc;

use super::layout::{Block, Device, Entry, Pool, Segment};
use super::ranges::Ranges;
use crate::Frame;

/// What is known of a segment's pool while the history is undone.
#[derive(Clone, Copy)]
enum Known {
    Named(Pool),
    /// Only which run of releases it went in. A pool's segments tend to go together.
    ReleasedIn(usize),
}

/// Gives each segment event its pool, and returns the segments that were there before the history.
pub(super) fn assign(device: &mut Device, stacks: &[Vec<Arc<Frame>>]) -> Ranges<Pool> {
    let mut capture_streams = CaptureStreams::of(&device.entries, stacks);
    let mut segments = Ranges::new();
    for segment in &device.final_segments {
        segments.insert(segment.range(), Known::Named(segment.pool.unwrap_or(Pool::DEFAULT)));
    }
    let mut unnamed_pools = HashMap::new();
    let mut run = 0;
    for entry in device.entries.iter_mut().rev() {
        match entry {
            Entry::Release(segment) => {
                segments.insert(segment.range(), segment.pool.map_or(Known::ReleasedIn(run), Known::Named));
                continue;
            }
            Entry::Grow(segment) => {
                let Segment { stream, pool: named, .. } = **segment;
                segment.pool = named.or(match segments.remove(segment.range()) {
                    Some(Known::Named(pool)) => Some(pool),
                    Some(Known::ReleasedIn(run)) if capture_streams.has_captured(**segment) => {
                        Some(*unnamed_pools.entry((stream, run)).or_insert_with(|| device.pools.unnamed()))
                    }
                    _ => None,
                });
            }
            _ => {}
        }
        run += 1;
    }
    let mut at_start = Ranges::new();
    for (range, known) in segments.iter() {
        at_start.insert(range, if let Known::Named(pool) = known { pool } else { Pool::DEFAULT });
    }
    at_start
}

/// The streams whose first request came from `capture_begin`, which allocates the random generator's seed.
struct CaptureStreams<'a> {
    stacks: &'a [Vec<Arc<Frame>>],
    /// By stack, once it is known.
    begins_capture: Vec<Option<bool>>,
    /// By stream.
    first_stack: HashMap<u64, u32>,
}

impl<'a> CaptureStreams<'a> {
    fn of(entries: &[Entry], stacks: &'a [Vec<Arc<Frame>>]) -> Self {
        let mut first_stack = HashMap::new();
        for entry in entries {
            // The default stream cannot be captured.
            if let Entry::Alloc(Block { stream: stream @ 1.., stack, .. }) = *entry {
                first_stack.entry(stream).or_insert(stack);
            }
        }
        Self { stacks, begins_capture: vec![None; stacks.len()], first_stack }
    }

    /// Whether the segment was made on such a stream, and not for the seed itself.
    fn has_captured(&mut self, segment: Segment) -> bool {
        let first = self.first_stack.get(&segment.stream).copied();
        first.is_some_and(|stack| self.begins_capture(stack)) && !self.begins_capture(segment.stack)
    }

    fn begins_capture(&mut self, stack: u32) -> bool {
        let frames = &self.stacks[stack as usize];
        *self.begins_capture[stack as usize]
            .get_or_insert_with(|| frames.iter().any(|it| &*it.name == "capture_begin"))
    }
}
