//! Which bytes are taken, and when.

use std::iter::successors;
use std::ops::Range;

/// A set of bytes, as sorted runs that do not touch.
#[derive(Clone, Debug, Default)]
pub(crate) struct ByteSet(Vec<Range<u64>>);

impl ByteSet {
    /// Returns whether any of the bytes were new.
    pub fn insert(&mut self, bytes: Range<u64>) -> bool {
        let runs = &mut self.0;
        let first = runs.partition_point(|run| run.end < bytes.start);
        if runs.get(first).is_some_and(|run| run.start <= bytes.start && bytes.end <= run.end) {
            return false;
        }
        let touched = runs[first..].iter().take_while(|run| run.start <= bytes.end).count();
        if touched == 0 {
            runs.insert(first, bytes);
        } else {
            runs[first] = bytes.start.min(runs[first].start)..bytes.end.max(runs[first + touched - 1].end);
            runs.drain(first + 1..first + touched);
        }
        true
    }

    pub fn runs(&self) -> &[Range<u64>] {
        &self.0
    }
}

/// Offsets up to `end`, cut into ranges of `max_range` bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Space {
    pub end: u64,
    pub max_range: u64,
}

impl Space {
    /// The lowest offset from `offset` on where `size` bytes, at most a range, lie within one range.
    pub fn next_offset(self, offset: u64, size: u64) -> Option<u64> {
        let to_boundary = self.max_range - offset % self.max_range;
        let offset = if size <= to_boundary { offset } else { offset.checked_add(to_boundary)? };
        (offset.checked_add(size)? <= self.end).then_some(offset)
    }

    /// The lowest offset where `size` bytes avoid every list of sorted runs in `taken`.
    pub fn first_fit(self, size: u64, mut taken: Vec<&[Range<u64>]>) -> Option<u64> {
        let mut offset = self.next_offset(0, size)?;
        loop {
            let tried = offset;
            for runs in &mut taken {
                *runs = &runs[runs.partition_point(|run| run.end <= offset)..];
                while let Some(run) = runs.first().filter(|run| run.start < offset + size) {
                    offset = self.next_offset(offset.max(run.end), size)?;
                    *runs = &runs[1..];
                }
            }
            if offset == tried {
                return Some(offset);
            }
            taken.retain(|runs| !runs.is_empty());
        }
    }
}

/// Long lifetimes are stored in this many pieces, where they merge with their neighbours. Higher up the
/// tree, neighbours would land in different nodes, and a search would step over them one by one.
const BLOCKS: usize = 16;

/// The bytes taken at each instant, as a segment tree whose nodes merge what they hold, so that a
/// search steps over a whole stack of neighbours at once.
pub(crate) struct Occupancy {
    /// Taken during the whole of a node's time.
    throughout: Vec<ByteSet>,
    /// What a node and those below it hold.
    within: Vec<ByteSet>,
}

impl Occupancy {
    pub fn new(instants: usize) -> Self {
        let nodes = vec![ByteSet::default(); 2 * instants.next_power_of_two()];
        Self { throughout: nodes.clone(), within: nodes }
    }

    pub fn insert(&mut self, time: Range<usize>, bytes: Range<u64>) {
        let widest = (self.within.len() / 2 / BLOCKS).max(1);
        for node in tiles(self.leaves(time), widest) {
            self.throughout[node].insert(bytes.clone());
            for above in path_to_root(node) {
                if !self.within[above].insert(bytes.clone()) {
                    break;
                }
            }
        }
    }

    /// Lists of sorted runs that together hold every byte taken at some instant of `time`.
    pub fn taken(&self, time: Range<usize>) -> impl Iterator<Item = &[Range<u64>]> {
        let leaves = self.leaves(time);
        let edges = path_to_root(leaves.start).zip(path_to_root(leaves.end - 1));
        let above = edges.flat_map(|(left, right)| [Some(left), (right != left).then_some(right)]).flatten();
        (tiles(leaves, usize::MAX).map(|node| self.within[node].runs()))
            .chain(above.map(|node| self.throughout[node].runs()))
            .filter(|runs| !runs.is_empty())
    }

    fn leaves(&self, time: Range<usize>) -> Range<usize> {
        let first_leaf = self.within.len() / 2;
        first_leaf + time.start..first_leaf + time.end
    }
}

fn path_to_root(node: usize) -> impl Iterator<Item = usize> {
    successors(Some(node), |&node| (node > 1).then_some(node / 2))
}

/// The fewest nodes, of at most `widest` leaves each, that cover exactly these leaves.
pub(crate) fn tiles(mut leaves: Range<usize>, widest: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let level = leaves.len().min(widest).checked_ilog2()?.min(leaves.start.trailing_zeros());
        let node = leaves.start >> level;
        leaves.start += 1 << level;
        Some(node)
    })
}
