//! The coalescing search, which finds room across the borders of classes.
//!
//! Holes of different classes do not merge, because the merged hole would be as restricted as its worst
//! part. A *run* is a row of neighbouring holes and freed blocks that one stream can use all the same.

use devheap_core::{Extent, ExtentId, RangeId};

use super::{Arena, ArenaId, Destination, Pages, UNMAPPED};
use crate::streams::StreamIndex;

/// A quick search starts from this many holes of each class, and goes this far from each.
const PROBES: usize = 32;

/// How many of the unmapped holes that are too small alone are tried with their neighbours.
const GAP_PROBES: usize = 256;

/// The most parts that a run may have, since it is claimed in one hold of the lock. More merge once their work has ended.
const LONGEST_RUN: usize = 1024;

/// Where a request would go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub arena: ArenaId,
    /// The extent at which its run starts.
    pub from: ExtentId,
    pub address: u64,
}

/// A run that holds a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub size: u64,
    pub window: Window,
}

/// A place for a request, and the pages that it lacks.
#[derive(Debug)]
pub(crate) struct Site {
    pub window: Window,
    pub range: RangeId,
    pub gaps: Vec<Pages>,
}

impl Site {
    pub fn missing_bytes(&self) -> u64 {
        self.gaps.iter().map(|gap| gap.size).sum()
    }

    pub fn destination(&self, size: u64) -> Destination {
        let Window { arena, address, .. } = self.window;
        Destination { arena, range: self.range, addresses: address..address + size }
    }
}

/// One request's view of one arena.
pub(crate) struct Search<'a, F> {
    arena: &'a Arena,
    size: u64,
    alignment: u64,
    is_usable: F,
}

impl<'a, F: Fn(&Extent) -> bool> Search<'a, F> {
    /// `is_usable` says which holes and blocks the request may have.
    pub fn new(arena: &'a Arena, size: u64, alignment: u64, is_usable: F) -> Self {
        Self { arena, size, alignment, is_usable }
    }

    /// The smallest single hole, or else the first run that is found around the likeliest few holes and `freed` blocks.
    pub fn quick(&self, freed: impl Iterator<Item = ExtentId>, has_freed: bool) -> Option<Window> {
        let fit = self.arena.fit();
        let classes = || fit.classes().filter(|&class| class != UNMAPPED);
        let singles = classes().filter_map(|class| {
            let surely_aligned = fit.holes(class, self.size.saturating_add(self.alignment)).take(1);
            fit.holes(class, self.size)
                .take(PROBES)
                .chain(surely_aligned)
                .find_map(|hole| self.measure(hole, 1))
        });
        let run = singles.min_by_key(|run| run.size).or_else(|| {
            let is_mixed = classes().nth(1).is_some() || has_freed;
            // A run that is worth finding has a part of some size.
            let holes =
                classes().filter(|_| is_mixed).flat_map(|class| fit.holes(class, self.size / 8).take(PROBES));
            (holes.chain(freed.take(PROBES).map(|id| self.arena.extent(id))).filter(&self.is_usable))
                .find_map(|part| self.measure(self.start_of_run(part), 2 * PROBES))
        });
        run.map(|run| run.window)
    }

    /// The run that starts with this extent, if one does and it holds the request.
    pub fn run_from(&self, start: Extent) -> Option<Run> {
        let is_inside = || self.arena.fit().before(start.id).is_some_and(|before| (self.is_usable)(&before));
        if !(self.is_usable)(&start) || is_inside() { None } else { self.measure(start, LONGEST_RUN) }
    }

    /// The window at exactly this address, which lies in the extent `first`.
    pub fn window_at(&self, first: Extent, address: u64) -> Option<Window> {
        let end = address + self.size;
        let last = self.parts(first, LONGEST_RUN).find(|part| end <= part.end());
        last.map(|_| Window { arena: self.arena.id(), from: first.id, address })
    }

    /// The site that lacks the fewest pages. `surely_enough` is the size of a gap that holds the request alone.
    ///
    /// Streams that grow in one range cut up each other's holes, which can triple the footprint. So if `stream` is
    /// given, it goes to another's range only to save half of its pages.
    pub fn best_site(&self, page: u64, surely_enough: u64, stream: Option<StreamIndex>) -> Option<Site> {
        let fit = self.arena.fit();
        let gaps = fit.holes(UNMAPPED, 0).take_while(|gap| gap.size < surely_enough).take(GAP_PROBES);
        let gaps = gaps.chain(fit.holes(UNMAPPED, surely_enough).take(GAP_PROBES));
        let cost = |site: &Site| match stream.is_none_or(|stream| self.arena.is_range_of(site.range, stream))
        {
            true => Some(site.missing_bytes()),
            false => Some(2 * site.missing_bytes()).filter(|&cost| cost <= self.size),
        };
        let sites = gaps.filter_map(|gap| self.site_at(gap, page));
        sites
            .filter_map(|site| Some((cost(&site)?, site)))
            .min_by_key(|&(cost, _)| cost)
            .map(|(_, site)| site)
    }

    /// The site that lacks the fewest pages among those above all that is mapped in one of the stream's ranges.
    pub fn top_site(&self, page: u64, stream: StreamIndex) -> Option<Site> {
        let fit = self.arena.fit();
        let is_top = |gap: &Extent| fit.after(gap.id).is_none() && self.arena.is_range_of(gap.range, stream);
        let tops = fit.holes(UNMAPPED, self.size).take(GAP_PROBES).filter(is_top);
        tops.filter_map(|gap| self.site_at(gap, page)).min_by_key(Site::missing_bytes)
    }

    /// The site that starts with the usable memory just before an unmapped hole.
    pub fn site_at(&self, gap: Extent, page: u64) -> Option<Site> {
        let (arena, range, start) = (self.arena.id(), gap.range, self.start_of_run(gap));
        let address = start.offset.checked_next_multiple_of(self.alignment)?;
        let (base, end) = (self.arena.memory(range).region.address, address.checked_add(self.size)?);
        let mut gaps = Vec::new();
        for part in self.arena.extents_from(start).take(LONGEST_RUN) {
            if part.class == Some(UNMAPPED) {
                let low = part.offset.max(address - (address - base) % page);
                let high = part.end().min(base.checked_add((end - base).checked_next_multiple_of(page)?)?);
                if low < high {
                    gaps.push(Pages { arena, hole: part.id, range, address: low, size: high - low });
                }
            } else if !(self.is_usable)(&part) {
                return None;
            }
            if part.end() >= end {
                return Some(Site { window: Window { arena, from: start.id, address }, range, gaps });
            }
        }
        None
    }

    /// Goes back from an extent over those before it that the request can use.
    fn start_of_run(&self, from: Extent) -> Extent {
        let earlier = |extent: &Extent| self.arena.fit().before(extent.id).filter(&self.is_usable);
        std::iter::successors(Some(from), earlier).take(PROBES).last().unwrap_or(from)
    }

    /// The run of at most `limit` parts from `start`, if it holds the request.
    fn measure(&self, start: Extent, limit: usize) -> Option<Run> {
        let end = self.parts(start, limit).last()?.end();
        let address = start.offset.checked_next_multiple_of(self.alignment)?;
        let window = Window { arena: self.arena.id(), from: start.id, address };
        (address.checked_add(self.size)? <= end).then_some(Run { size: end - start.offset, window })
    }

    fn parts(&self, start: Extent, limit: usize) -> impl Iterator<Item = Extent> {
        self.arena.extents_from(start).take(limit).take_while(&self.is_usable)
    }
}
