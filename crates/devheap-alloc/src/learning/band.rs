//! One stream's share of a plan: a spot for each line of its script.
//!
//! Time is a circle, so a block that lives into the next step keeps its spot there. If one is still live when
//! the next step asks for its twin, the circle has two *laps*, and steps take turns between two layouts.

use std::collections::BTreeMap;
use std::ops::Range;

use devheap_core::{ExtentId, RangeId};
use devheap_plan::pack::{Buffer, Options, Problem, pack};

use super::script::Script;
use super::watch::Expected;

const MAX_LAPS: usize = 2;

/// How long a spot rests after other streams have used it, beside how long they were seen to take. They will not
/// always keep the same pace. Without the memory for that, the next block waits for them on the device.
const REST_PERCENTS: [usize; 4] = [150, 100, 50, 0];

/// The packer's effort for each spot.
const EFFORT: u64 = 100;

/// Packing stops within this fraction of the lower bound.
const CLOSE_ENOUGH: u64 = 2048;

#[derive(Debug)]
pub(crate) struct Plan {
    /// By slot.
    pub bands: Vec<Option<Band>>,
    /// The blocks that are live between steps, whose successors will be in the bands.
    pub carried_bytes: u64,
}

impl Plan {
    /// Plans that need ever less memory, as they leave other streams ever less time to finish with a block.
    pub fn candidates(requests: &[Vec<Expected>], alignment: u64) -> impl Iterator<Item = Self> {
        let all = || requests.iter().flatten();
        let has_rests = all().any(|it| it.life.is_some_and(|life| life.resting > 0));
        let carried_bytes = all().filter(|it| it.is_carried).map(|it| it.size).sum();
        REST_PERCENTS.into_iter().take(if has_rests { usize::MAX } else { 1 }).map(move |rest_percent| Self {
            bands: requests.iter().map(|requests| Band::new(requests, rest_percent, alignment)).collect(),
            carried_bytes,
        })
    }
}

/// The region of the planned arena that a band lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Base {
    pub range: RangeId,
    pub address: u64,
}

#[derive(Clone, Copy, Debug)]
struct Spot {
    offset: u64,
    /// The spot whose block should then be next to this one's hole.
    neighbour: u32,
}

/// Where a request should go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Advice {
    spot: usize,
    pub range: RangeId,
    pub address: u64,
    /// Where to start looking.
    pub near: ExtentId,
}

#[derive(Debug)]
pub(crate) struct Band {
    script: Script,
    /// By lap and line.
    spots: Vec<Option<Spot>>,
    /// The latest block in each spot.
    blocks: Vec<ExtentId>,
    /// The first spot of the present lap.
    lap_start: usize,
    pub height: u64,
    /// The offsets of the spots that are held from one step to the next, by their ends.
    carried: Vec<Range<u64>>,
    pub base: Option<Base>,
}

/// A spot's time on the circle. It may end in the next round.
struct Stay {
    time: Range<usize>,
    size: u64,
}

impl Band {
    /// `None` if nothing can be planned.
    fn new(requests: &[Expected], rest_percent: usize, alignment: u64) -> Option<Self> {
        let lines = requests.len();
        let life_of = |request: &Expected| {
            let life = request.life.filter(|life| life.held <= MAX_LAPS * lines)?;
            Some((life.held + (life.resting * rest_percent).div_ceil(100)).min(MAX_LAPS * lines))
        };
        let circle = requests.iter().filter_map(life_of).max()?.next_multiple_of(lines);
        let stays: Vec<_> = (requests.iter().cycle().take(circle).enumerate())
            .filter_map(|(spot, it)| Some(Stay { time: spot..spot + life_of(it)?, size: it.size }))
            .collect();
        let offsets = pack_on_circle(&stays, circle, alignment)?;
        let placed = || stays.iter().zip(&offsets).map(|(stay, &offset)| (stay, offset..offset + stay.size));
        let is_carried = |stay: &Stay| requests[stay.time.start % lines].is_carried;
        let mut carried: Vec<_> =
            placed().filter(|(stay, _)| is_carried(stay)).map(|(_, bytes)| bytes).collect();
        carried.sort_by_key(|bytes| bytes.end);
        Some(Self {
            script: Script::new(requests.iter().map(|it| it.size).collect()),
            spots: spots_of(&stays, &offsets, circle),
            blocks: vec![ExtentId::MIN; circle],
            lap_start: 0,
            height: placed().map(|(_, bytes)| bytes.end).max()?,
            carried,
            base: None,
        })
    }

    pub fn lines(&self) -> usize {
        self.script.len()
    }

    /// The first spot past this offset that is held from one step to the next.
    pub fn carried_from(&self, offset: u64) -> Option<Range<u64>> {
        self.carried.get(self.carried.partition_point(|bytes| bytes.end <= offset)).cloned()
    }

    pub fn start_next_lap(&mut self) {
        self.script.rewind();
        self.lap_start = (self.lap_start + self.lines()) % self.spots.len();
    }

    /// The advice for the next line, if it has this size. [`Self::took_expected`] moves on.
    #[inline(always)]
    pub fn expect(&self, size: u64) -> Option<Advice> {
        self.advice_for(self.script.expects(size)?)
    }

    #[inline(always)]
    pub fn took_expected(&mut self, advice: Advice, block: ExtentId) {
        self.script.advance();
        self.took(advice, block);
    }

    /// Finds a request's line, and moves on.
    pub fn follow(&mut self, size: u64) -> Option<usize> {
        self.script.follow(size)
    }

    pub fn has_spot_for(&self, line: usize) -> bool {
        self.spots[self.lap_start + line].is_some()
    }

    #[inline(always)]
    pub fn advice_for(&self, line: usize) -> Option<Advice> {
        let spot = self.lap_start + line;
        let (Spot { offset, neighbour }, Base { range, address }) = (self.spots[spot]?, self.base?);
        Some(Advice { spot, range, address: address + offset, near: self.blocks[neighbour as usize] })
    }

    #[inline(always)]
    pub fn took(&mut self, advice: Advice, block: ExtentId) {
        self.blocks[advice.spot] = block;
    }
}

fn pack_on_circle(stays: &[Stay], circle: usize, alignment: u64) -> Option<Vec<u64>> {
    let buffer = |stay: &Stay| {
        let [start, end, circle] = [stay.time.start, stay.time.end, circle].map(|time| time as i64);
        let size = stay.size / alignment;
        if end <= circle {
            Buffer::new(start..end, size)
        } else {
            Buffer::new(0..circle, size).gap(end - circle..start)
        }
    };
    let problem = Problem::new(stays.iter().map(buffer).collect()).ok()?;
    let goal = problem.lower_bound() + problem.lower_bound() / CLOSE_ENOUGH;
    let packing = pack(&problem, &Options::new().capacity(goal).effort(EFFORT * stays.len() as u64));
    packing.height.checked_mul(alignment)?;
    Some(packing.offsets.into_iter().map(|offset| offset * alignment).collect())
}

/// Goes round twice, so that the second round starts with what the first left live.
fn spots_of(stays: &[Stay], offsets: &[u64], circle: usize) -> Vec<Option<Spot>> {
    let mut spots = vec![None; circle];
    let (mut by_offset, mut by_end) = (BTreeMap::new(), BTreeMap::new());
    // In an empty band, the one hole has the name of the block that was freed last.
    let mut freed_last = 0;
    for round in [0, circle] {
        for (stay, &offset) in stays.iter().zip(offsets) {
            let spot = stay.time.start as u32;
            while let Some(ended) = by_end
                .first_entry()
                .filter(|it| matches!(*it.key(), (end, _) if end <= round + stay.time.start))
            {
                freed_last = by_offset.remove(&ended.remove()).unwrap_or(freed_last);
            }
            let beside = by_offset.range(..offset).next_back().or_else(|| by_offset.range(offset..).next());
            spots[stay.time.start] =
                Some(Spot { offset, neighbour: beside.map_or(freed_last, |(_, &spot)| spot) });
            by_offset.insert(offset, spot);
            by_end.insert((round + stay.time.end, spot), offset);
        }
    }
    spots
}
