//! Judges answers from the buffers' description alone. Nothing here shares code with the packer.

use std::ops::Range;

use devheap_plan::pack::{Buffer, Options, Packing, Problem, pack};

/// A buffer, in a form that the tests can read back.
#[derive(Clone, Debug)]
pub struct Spec {
    pub life: Range<i64>,
    pub size: u64,
    pub alignment: u64,
    pub fixed: Option<u64>,
    pub hint: Option<u64>,
    /// When, and which of its bytes it holds then.
    pub gaps: Vec<(Range<i64>, Range<u64>)>,
}

impl Spec {
    pub fn new(life: Range<i64>, size: u64) -> Self {
        Self { life, size, alignment: 1, fixed: None, hint: None, gaps: Vec::new() }
    }

    pub fn buffer(&self) -> Buffer {
        let buffer = Buffer::new(self.life.clone(), self.size).alignment(self.alignment);
        let buffer = self.fixed.into_iter().fold(buffer, Buffer::at);
        let buffer = self.hint.into_iter().fold(buffer, Buffer::hint);
        self.gaps.iter().cloned().fold(buffer, |buffer, (time, bytes)| buffer.partial_gap(time, bytes))
    }

    /// The bytes that it holds at a moment, if it is at `offset`.
    pub fn held(&self, offset: u64, moment: i64) -> Range<u64> {
        let whole = if self.life.contains(&moment) { 0..self.size } else { 0..0 };
        let gap = self.gaps.iter().find(|(time, _)| time.contains(&moment));
        let bytes = gap.map_or(&whole, |(_, bytes)| bytes);
        offset + bytes.start..offset + bytes.end
    }

    pub fn may_be_at(&self, offset: u64) -> bool {
        offset.is_multiple_of(self.alignment) && self.fixed.is_none_or(|fixed| fixed == offset)
    }
}

/// Every moment at which some buffer may take more bytes.
fn moments(specs: &[Spec]) -> Vec<i64> {
    let gaps = specs.iter().flat_map(|spec| &spec.gaps).flat_map(|(time, _)| [time.start, time.end]);
    let mut moments: Vec<_> = specs.iter().map(|spec| spec.life.start).chain(gaps).collect();
    moments.sort_unstable();
    moments.dedup();
    moments
}

pub fn load(specs: &[Spec], moment: i64) -> u64 {
    specs.iter().map(|spec| spec.held(0, moment)).map(|bytes| bytes.end - bytes.start).sum()
}

pub fn peak_live_bytes(specs: &[Spec]) -> u64 {
    moments(specs).into_iter().map(|moment| load(specs, moment)).max().unwrap_or(0)
}

/// A moment at which two of the buffers that have an offset share a byte.
pub fn collision(specs: &[Spec], offsets: impl Fn(usize) -> Option<u64>) -> Option<i64> {
    moments(specs).into_iter().find(|&moment| {
        let mut held: Vec<_> = (specs.iter().enumerate())
            .filter_map(|(at, spec)| Some(spec.held(offsets(at)?, moment)))
            .filter(|bytes| !bytes.is_empty())
            .collect();
        held.sort_unstable_by_key(|bytes| bytes.start);
        held.windows(2).any(|pair| pair[1].start < pair[0].end)
    })
}

pub fn problem(specs: &[Spec]) -> Problem {
    Problem::new(specs.iter().map(Spec::buffer).collect()).unwrap()
}

/// The packer's answer, once it is known to be valid.
#[track_caller]
pub fn packed(specs: &[Spec], options: &Options) -> Packing {
    let problem = problem(specs);
    let packing = pack(&problem, options);
    let Packing { offsets, height, proven_bound, .. } = &packing;
    let placed = || specs.iter().zip(offsets);
    assert_eq!(offsets.len(), specs.len());
    assert!(placed().all(|(spec, &offset)| spec.may_be_at(offset)), "{packing:?} of {specs:?}");
    assert_eq!(collision(specs, |at| Some(offsets[at])), None, "{packing:?} of {specs:?}");
    assert_eq!(*height, placed().map(|(spec, offset)| offset + spec.size).max().unwrap_or(0));
    assert_eq!(problem.peak_live_bytes(), peak_live_bytes(specs));
    assert!(
        [problem.peak_live_bytes(), problem.lower_bound(), *proven_bound, *height].is_sorted(),
        "{packing:?}"
    );
    packing
}

/// The lowest height, by trying every offset for every buffer. Times and heights must be small.
pub fn optimum(specs: &[Spec]) -> u64 {
    let mut order: Vec<_> = specs.iter().collect();
    order.sort_by_key(|spec| (spec.fixed.is_none(), spec.life.start));
    let tallest = specs.iter().map(|spec| spec.fixed.unwrap_or(0) + spec.size);
    let floor = tallest.fold(peak_live_bytes(specs), u64::max);
    (floor..64).find(|&height| can_add(&order, Grid::default(), height)).unwrap()
}

/// A bit for each byte that is taken, at each moment.
type Grid = [u64; 16];

fn can_add(specs: &[&Spec], grid: Grid, height: u64) -> bool {
    let Some((spec, rest)) = specs.split_first() else { return true };
    let mut grids: Vec<Grid> = (0..=height - spec.size)
        .filter(|&offset| spec.may_be_at(offset))
        .filter_map(|offset| with(grid, spec, offset))
        .collect();
    // A buffer that holds nothing leaves the same grid wherever it is.
    grids.dedup();
    grids.into_iter().any(|grid| can_add(rest, grid, height))
}

fn with(mut grid: Grid, spec: &Spec, offset: u64) -> Option<Grid> {
    for moment in spec.life.clone() {
        let bytes = spec.held(offset, moment);
        let (bits, taken) = ((1 << bytes.end) - (1 << bytes.start), &mut grid[moment as usize]);
        if *taken & bits != 0 {
            return None;
        }
        *taken |= bits;
    }
    Some(grid)
}
