//! Which of PyTorch's pools each segment belonged to.
//!
//! The segments at the dump name their pools. Newer releases also name the pool in each event, but 2.11 does not, so
//! there a segment that was released counts as a graph's if its stream had begun a capture before it was made.

use std::collections::HashMap;
use std::sync::Arc;

use super::layout::{Device, Entry, Pool, Segment};
use super::ranges::Ranges;
use crate::Frame;

/// The size of the random generator's seed, which `capture_begin` allocates on the stream that it captures.
const SEED_BYTES: u64 = 8;

/// What is known of a segment's pool while the history is undone.
#[derive(Clone, Copy)]
enum Known {
    Named(Pool),
    /// Only which run of releases it went in. A pool's segments tend to go together.
    ReleasedIn(usize),
}

/// Gives each segment event its pool, and returns the segments that were there before the history.
pub(super) fn assign(device: &mut Device, stacks: &[Vec<Arc<Frame>>]) -> Ranges<Pool> {
    let first_captures = first_captures(&device.entries, stacks);
    let mut segments = Ranges::new();
    for segment in &device.final_segments {
        segments.insert(segment.range(), Known::Named(segment.pool.unwrap_or(Pool::DEFAULT)));
    }
    let mut unnamed_pools = HashMap::new();
    let mut run = 0;
    for (now, entry) in device.entries.iter_mut().enumerate().rev() {
        match entry {
            Entry::Release(segment) => {
                segments.insert(segment.range(), segment.pool.map_or(Known::ReleasedIn(run), Known::Named));
                continue;
            }
            Entry::Grow(segment) => {
                let Segment { stream, pool: named, .. } = *segment;
                segment.pool = named.or(match segments.remove(segment.range()) {
                    Some(Known::Named(pool)) => Some(pool),
                    Some(Known::ReleasedIn(run)) if first_captures.get(&stream).is_some_and(|&at| at < now) => {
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

/// For each stream that was seen to begin a capture, the entry at which it first did.
fn first_captures(entries: &[Entry], stacks: &[Vec<Arc<Frame>>]) -> HashMap<u64, usize> {
    let mut begins_capture = vec![None; stacks.len()];
    let mut first = HashMap::new();
    for (now, entry) in entries.iter().enumerate() {
        if let Entry::Alloc(block) = entry
            && block.size == SEED_BYTES
            && *begins_capture[block.stack as usize].get_or_insert_with(|| {
                stacks[block.stack as usize].iter().any(|frame| &*frame.name == "capture_begin")
            })
        {
            first.entry(block.stream).or_insert(now);
        }
    }
    first
}
