//! The problem as the skyline search sees it: fewer sections, smaller numbers, and flat-bottomed blocks.

use std::ops::Range;

use crate::pack::problem::{Item, Problem};

/// The search keeps a list for each section, and logs each pair that meets. Past this many entries, one descent
/// would take longer than anyone waits.
const MAX_ENTRIES: usize = 1 << 22;

/// Heights and offsets are in `unit`s.
pub(in crate::pack) struct Model {
    /// Every offset of a fully lowered packing is a multiple of these bytes.
    pub(super) unit: u64,
    /// In the order of the problem's items.
    pub(super) blocks: Vec<Block>,
    /// In the order of their first sections.
    pub(super) slabs: Vec<Slab>,
    /// For each section and for the end of time, the first slab that starts there or later.
    first_slab: Vec<usize>,
    /// For each section, the blocks with a slab in it.
    pub(super) members: Vec<Vec<u32>>,
    /// Whether no slab holds more than its piece. Only then does a failure prove anything.
    pub(super) is_exact: bool,
}

pub(super) struct Block {
    pub bytes: u64,
    pub alignment: u64,
    pub fixed: Option<u64>,
    pub slabs: Vec<Slab>,
    /// From its first section to its last.
    pub hull: Range<usize>,
    /// The offsets at which it would hit a fixed block, in the order of their starts.
    pub forbidden: Vec<Range<u64>>,
}

impl Block {
    /// The lowest offset from this one on that is not forbidden.
    pub fn clear_from(&self, offset: u64) -> u64 {
        self.forbidden.iter().fold(
            offset,
            |offset, forbidden| if forbidden.contains(&offset) { forbidden.end } else { offset },
        )
    }
}

/// A piece, extended down to its block's offset.
#[derive(Clone, Copy)]
pub(super) struct Slab {
    block: u32,
    start: u32,
    end: u32,
    /// Whether its block has no other.
    pub is_whole: bool,
    pub height: u64,
}

impl Slab {
    pub fn block(&self) -> usize {
        self.block as usize
    }

    pub fn sections(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn meets(&self, sections: &Range<usize>) -> bool {
        (self.start as usize) < sections.end && sections.start < self.end as usize
    }
}

impl Model {
    /// `None` if the problem is too large for an exact search.
    pub fn new(problem: &Problem) -> Option<Self> {
        let pieces = || problem.items.iter().flat_map(|item| &item.pieces);
        let kept_before = cliques_before(problem);
        let (grain, unit) = grain_and_unit(&problem.items);
        let block = |(at, item): (usize, &Item)| {
            let slabs: Vec<_> = (item.pieces.iter())
                .map(|piece| Slab {
                    block: at as u32,
                    start: kept_before[piece.sections.start],
                    end: kept_before[piece.sections.end],
                    is_whole: item.pieces.len() == 1,
                    height: piece.bytes.end.next_multiple_of(grain) / unit,
                })
                .collect();
            let hull =
                slabs.first().zip(slabs.last()).map_or(0..0, |(a, z)| a.start as usize..z.end as usize);
            let alignment = item.alignment.div_ceil(unit);
            let fixed = item.fixed.map(|offset| offset / unit);
            Block { bytes: item.size, alignment, fixed, slabs, hull, forbidden: Vec::new() }
        };
        let mut blocks: Vec<_> = problem.items.iter().enumerate().map(block).collect();
        let mut slabs: Vec<_> = blocks.iter().flat_map(|block| &block.slabs).copied().collect();
        slabs.sort_by_key(|slab| slab.start);
        let sections = kept_before[problem.loads.len()];
        let first_slab: Vec<_> = (0..=sections).map(|at| slabs.partition_point(|it| it.start < at)).collect();
        let entries = |(at, slab): (usize, &Slab)| first_slab[slab.end as usize] - at + slab.sections().len();
        if slabs.iter().enumerate().map(entries).fold(blocks.len(), usize::saturating_add) > MAX_ENTRIES {
            return None;
        }
        let mut members = vec![Vec::new(); sections as usize];
        for slab in &slabs {
            members[slab.sections()].iter_mut().for_each(|members| members.push(slab.block));
        }
        if blocks.iter().any(|block| block.fixed.is_some()) {
            forbid_fixed_offsets(&mut blocks, &slabs);
        }
        let is_exact = pieces().all(|piece| piece.bytes.start == 0);
        Some(Self { unit, blocks, slabs, first_slab, members, is_exact })
    }

    pub(super) fn sections(&self) -> usize {
        self.members.len()
    }

    pub(super) fn slabs_starting_in(&self, sections: &Range<usize>) -> &[Slab] {
        &self.slabs[self.first_slab[sections.start]..self.first_slab[sections.end]]
    }

    /// The next capacity at which some block may lie a unit higher. Those in between are no easier.
    pub(super) fn capacity_after(&self, capacity: u64) -> u64 {
        let step = |block: &Block| self.unit - (capacity - block.bytes) % self.unit;
        capacity + self.blocks.iter().filter(|it| !it.slabs.is_empty()).map(step).min().unwrap_or(1)
    }
}

fn forbid_fixed_offsets(blocks: &mut [Block], slabs: &[Slab]) {
    for (at, first) in slabs.iter().enumerate() {
        for second in slabs[at + 1..].iter().take_while(|second| second.start < first.end) {
            for (free, fixed) in [(first, second), (second, first)] {
                if let (None, Some(offset)) = (blocks[free.block()].fixed, blocks[fixed.block()].fixed) {
                    let forbidden = (offset + 1).saturating_sub(free.height)..offset + fixed.height;
                    blocks[free.block()].forbidden.push(forbidden);
                }
            }
        }
    }
    blocks.iter_mut().for_each(|block| block.forbidden.sort_by_key(|forbidden| forbidden.start));
}

/// For each boundary of the problem's sections, how many of those before it are kept. A section whose pieces are
/// all in a neighbour too says nothing new.
fn cliques_before(problem: &Problem) -> Vec<u32> {
    let boundaries = problem.loads.len() + 1;
    let (mut starts, mut ends) = (vec![false; boundaries], vec![false; boundaries]);
    for piece in problem.items.iter().flat_map(|item| &item.pieces) {
        (starts[piece.sections.start], ends[piece.sections.end]) = (true, true);
    }
    let (mut kept, mut has_grown) = (0, false);
    (0..boundaries)
        .map(|at| {
            kept += u32::from(ends[at] && has_grown);
            has_grown = starts[at] || (has_grown && !ends[at]);
            kept
        })
        .collect()
}

/// The grain divides every alignment, so heights can be rounded up to it for free. The unit divides every rounded
/// height and fixed offset, and each alignment either divides it or is a multiple of it.
fn grain_and_unit(items: &[Item]) -> (u64, u64) {
    let alignments = || items.iter().map(|item| item.alignment);
    let grain = alignments().fold(0, gcd).max(1);
    let heights = items.iter().flat_map(|item| &item.pieces).map(|it| it.bytes.end.next_multiple_of(grain));
    let unit = heights.chain(items.iter().filter_map(|item| item.fixed)).fold(0, gcd).max(1);
    if alignments().all(|alignment| unit % alignment == 0) {
        (grain, unit)
    } else {
        (grain, alignments().filter(|&alignment| alignment > 1).fold(unit, gcd))
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
