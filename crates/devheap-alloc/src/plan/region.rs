//! One stream's share of a plan: a region of addresses, and an offset in it for each request of the stream's step.
//!
//! Steps repeat, so time is a circle, and a block that lives into the next step keeps its offset there. If one is still
//! live when the next step asks for its successor, the circle is two steps long, and steps take turns between two layouts.

use std::collections::BTreeMap;
use std::ops::Range;

use devheap_core::{ExtentId, RangeId};
use devheap_plan::pack::{Buffer, Options, Problem, pack};

use super::profile::Expected;
use super::sequence::Sequence;

const MAX_LAYOUTS: usize = 2;

/// How long an offset is left unused after its block is freed, as a percentage of the time that other streams were seen
/// to need the block for. They will not always keep the same pace, so the first choice allows half as long again. If
/// that takes too much memory the next ones are tried, and a block may then have to wait for those streams on the device.
const MARGIN_PERCENTS: [usize; 4] = [150, 100, 50, 0];

/// The packer's effort for each block.
const EFFORT: u64 = 100;

/// Packing stops within this fraction of the lower bound.
const CLOSE_ENOUGH: u64 = 2048;

#[derive(Debug)]
pub(crate) struct Plan {
    /// By stream.
    pub regions: Vec<Option<PlanRegion>>,
    /// The blocks that are live between steps, whose successors will be in the regions.
    pub carried_bytes: u64,
}

impl Plan {
    /// Plans that need ever less memory, as they leave other streams ever less time to finish with a block.
    pub fn candidates(requests: &[Vec<Expected>], alignment: u64) -> impl Iterator<Item = Self> {
        let all = || requests.iter().flatten();
        let has_pending = all().any(|it| it.life.is_some_and(|life| life.pending > 0));
        let carried_bytes = all().filter(|it| it.is_carried).map(|it| it.size).sum();
        MARGIN_PERCENTS.into_iter().take(if has_pending { usize::MAX } else { 1 }).map(
            move |margin_percent| Self {
                regions: requests
                    .iter()
                    .map(|requests| PlanRegion::new(requests, margin_percent, alignment))
                    .collect(),
                carried_bytes,
            },
        )
    }
}

/// Where a region lies in the planned arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Base {
    pub range: RangeId,
    pub address: u64,
}

#[derive(Clone, Copy, Debug)]
struct Placement {
    offset: u64,
    /// The placement whose block should then be next to this one's hole.
    neighbour: u32,
}

/// Where a request should go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hint {
    index: usize,
    pub range: RangeId,
    pub address: u64,
    /// Where to start looking.
    pub near: ExtentId,
}

#[derive(Debug)]
pub(crate) struct PlanRegion {
    sequence: Sequence,
    /// By layout and request.
    placements: Vec<Option<Placement>>,
    /// The latest block in each placement.
    blocks: Vec<ExtentId>,
    /// The first placement of the present layout.
    layout_start: usize,
    height: u64,
    /// The offsets of the placements that are held from one step to the next, by their ends.
    carried: Vec<Range<u64>>,
    base: Option<Base>,
}

/// A block's time on the circle. It may end in the next round.
struct Lifetime {
    time: Range<usize>,
    size: u64,
}

impl PlanRegion {
    /// `None` if nothing can be planned.
    fn new(requests: &[Expected], margin_percent: usize, alignment: u64) -> Option<Self> {
        let count = requests.len();
        let life_of = |request: &Expected| {
            let life = request.life.filter(|life| life.held <= MAX_LAYOUTS * count)?;
            Some((life.held + (life.pending * margin_percent).div_ceil(100)).min(MAX_LAYOUTS * count))
        };
        let circle = requests.iter().filter_map(life_of).max()?.next_multiple_of(count);
        let lifetimes: Vec<_> = (requests.iter().cycle().take(circle).enumerate())
            .filter_map(|(index, it)| Some(Lifetime { time: index..index + life_of(it)?, size: it.size }))
            .collect();
        let offsets = pack_on_circle(&lifetimes, circle, alignment)?;
        let placed = || {
            lifetimes
                .iter()
                .zip(&offsets)
                .map(|(lifetime, &offset)| (lifetime, offset..offset + lifetime.size))
        };
        let is_carried = |lifetime: &Lifetime| requests[lifetime.time.start % count].is_carried;
        let mut carried: Vec<_> =
            placed().filter(|(lifetime, _)| is_carried(lifetime)).map(|(_, bytes)| bytes).collect();
        carried.sort_by_key(|bytes| bytes.end);
        Some(Self {
            sequence: Sequence::new(requests.iter().map(|it| it.size).collect()),
            placements: placements_of(&lifetimes, &offsets, circle),
            blocks: vec![ExtentId::MIN; circle],
            layout_start: 0,
            height: placed().map(|(_, bytes)| bytes.end).max()?,
            carried,
            base: None,
        })
    }

    pub fn height(&self) -> u64 {
        self.height
    }

    /// `None` until it has addresses.
    pub fn base(&self) -> Option<Base> {
        self.base
    }

    pub fn set_base(&mut self, base: Option<Base>) {
        self.base = base;
    }

    pub fn requests(&self) -> usize {
        self.sequence.len()
    }

    /// The first placement past this offset that is held from one step to the next.
    pub fn carried_from(&self, offset: u64) -> Option<Range<u64>> {
        self.carried.get(self.carried.partition_point(|bytes| bytes.end <= offset)).cloned()
    }

    pub fn start_next_step(&mut self) {
        self.sequence.rewind();
        self.layout_start = (self.layout_start + self.requests()) % self.placements.len();
    }

    /// The hint for the next position, if it has this size. [`Self::took_expected`] moves on.
    #[inline(always)]
    pub fn expect(&self, size: u64) -> Option<Hint> {
        self.hint_for(self.sequence.expects(size)?)
    }

    #[inline(always)]
    pub fn took_expected(&mut self, hint: Hint, block: ExtentId) {
        self.sequence.advance();
        self.took(hint, block);
    }

    /// Finds a request's position, and moves on.
    pub fn follow(&mut self, size: u64) -> Option<usize> {
        self.sequence.follow(size)
    }

    pub fn is_planned(&self, position: usize) -> bool {
        self.placements[self.layout_start + position].is_some()
    }

    #[inline(always)]
    pub fn hint_for(&self, position: usize) -> Option<Hint> {
        let index = self.layout_start + position;
        let (Placement { offset, neighbour }, Base { range, address }) =
            (self.placements[index]?, self.base?);
        Some(Hint { index, range, address: address + offset, near: self.blocks[neighbour as usize] })
    }

    #[inline(always)]
    pub fn took(&mut self, hint: Hint, block: ExtentId) {
        // The hint may be from a plan that was replaced while the lock was let go.
        if let Some(latest) = self.blocks.get_mut(hint.index) {
            *latest = block;
        }
    }
}

fn pack_on_circle(lifetimes: &[Lifetime], circle: usize, alignment: u64) -> Option<Vec<u64>> {
    let buffer = |lifetime: &Lifetime| {
        let [start, end, circle] = [lifetime.time.start, lifetime.time.end, circle].map(|time| time as i64);
        let size = lifetime.size / alignment;
        if end <= circle {
            Buffer::new(start..end, size)
        } else {
            Buffer::new(0..circle, size).gap(end - circle..start)
        }
    };
    let problem = Problem::new(lifetimes.iter().map(buffer).collect()).ok()?;
    let goal = problem.lower_bound() + problem.lower_bound() / CLOSE_ENOUGH;
    let packing = pack(&problem, &Options::new().capacity(goal).effort(EFFORT * lifetimes.len() as u64));
    packing.height.checked_mul(alignment)?;
    Some(packing.offsets.into_iter().map(|offset| offset * alignment).collect())
}

/// Goes round twice, so that the second round starts with what the first left live.
fn placements_of(lifetimes: &[Lifetime], offsets: &[u64], circle: usize) -> Vec<Option<Placement>> {
    let mut placements = vec![None; circle];
    let (mut by_offset, mut by_end) = (BTreeMap::new(), BTreeMap::new());
    // In an empty region, the one hole has the name of the block that was freed last.
    let mut freed_last = 0;
    for round in [0, circle] {
        for (lifetime, &offset) in lifetimes.iter().zip(offsets) {
            let index = lifetime.time.start as u32;
            while let Some(ended) = by_end
                .first_entry()
                .filter(|it| matches!(*it.key(), (end, _) if end <= round + lifetime.time.start))
            {
                freed_last = by_offset.remove(&ended.remove()).unwrap_or(freed_last);
            }
            let beside = by_offset.range(..offset).next_back().or_else(|| by_offset.range(offset..).next());
            placements[lifetime.time.start] =
                Some(Placement { offset, neighbour: beside.map_or(freed_last, |(_, &index)| index) });
            by_offset.insert(offset, index);
            by_end.insert((round + lifetime.time.end, index), offset);
        }
    }
    placements
}
