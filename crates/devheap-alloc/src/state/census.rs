//! Counting where every byte of the budget is, from the arenas themselves.

use std::collections::BTreeMap;

use devheap_core::Extent;

use super::arena::{ArenaId, Memory, Tenure, UNMAPPED};
use super::freed::Parked;
use super::{Place, Request, State};
use crate::{Cause, Dump, Holder, Labelled, OutOfMemory, PendingBytes, Piece, RecoveryStep, Stats};

/// How many labels an out-of-memory error lists.
const LARGEST_LABELS: usize = 5;

impl State {
    pub fn snapshot(&self) -> Stats {
        let pages = self.arenas.iter().flat_map(|arena| arena.memory()).map(|memory| match memory {
            Memory::Range(range, _) => size_of_val(memory) + range.bookkeeping_bytes(),
            Memory::Segment(_) => size_of_val(memory),
        });
        let fits = self.arenas.iter().map(|arena| arena.fit.bookkeeping_bytes());
        let buffers: u64 = self.timelines.slots().map(|slot| self.timelines[slot].usage.buffers).sum();
        Stats {
            frees: self.stats.allocations - buffers,
            stream_waits: self.timelines.stream_waits,
            bookkeeping_bytes: (fits.chain(pages).sum::<usize>() + self.uses.bookkeeping_bytes()) as u64,
            ..self.stats
        }
    }

    pub fn reset_peaks(&mut self) {
        let stats = &mut self.stats;
        (stats.peak_live_bytes, stats.peak_reserved_bytes) = (stats.live_bytes, stats.reserved_bytes);
        self.timelines.slots().for_each(|slot| self.timelines[slot].usage.reset_peak());
        self.pools.iter_mut().for_each(|(_, pool)| pool.usage.reset_peak());
    }

    /// The bytes of live blocks, with their padding.
    pub fn leased_bytes(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.fit.used_bytes()).sum::<u64>()
            - self.pending.bytes
            - self.parked_bytes
    }

    /// Whether the request could fit at all with the buffers that are live.
    pub fn may_fit_in_the_end(&self, request: &Request) -> bool {
        self.leased_bytes() + request.size <= self.settings.budget
    }

    /// Whether the request is sure to fit once all pending work has ended.
    pub fn must_fit_in_the_end(&self, request: &Request) -> bool {
        let needs_no_hole =
            self.settings.page_size.is_some() || matches!(request.place, Place::Dedicated { .. });
        needs_no_hole && self.fits_beside_immovable(request)
    }

    /// Whether the budget would have room for the request if all that can be moved or released were.
    pub fn fits_beside_immovable(&self, request: &Request) -> bool {
        let size = self.settings.region_size(request);
        size.is_some_and(|size| self.immovable_bytes() + size <= self.settings.budget)
    }

    /// The pages and segments that buffers, graphs and pools hold on to.
    pub(super) fn immovable_bytes(&self) -> u64 {
        let mut spans = Vec::new();
        for (id, extent) in self.pieces() {
            if matches!(self.holder(id, &extent, false), Holder::Buffer(_) | Holder::Graphs | Holder::Pool) {
                let (arena, page) = (&self.arenas[id.index()], self.settings.granularity);
                let region = arena.region(extent.range);
                let (start, end) = (extent.offset - region.address, extent.end() - region.address);
                let span = if arena.is_paged(extent.range) {
                    (start / page * page, end.next_multiple_of(page))
                } else {
                    (0, region.size)
                };
                spans.push(((id, extent.range), span));
            }
        }
        spans.sort_unstable();
        let neighbours = spans.windows(2).filter(|pair| pair[0].0 == pair[1].0);
        let shared: u64 = neighbours.map(|pair| pair[0].1.1.saturating_sub(pair[1].1.0)).sum();
        spans.iter().map(|(_, (start, end))| end - start).sum::<u64>() - shared
    }

    pub fn out_of_memory(
        &self,
        requested_bytes: u64,
        cause: Cause,
        steps_tried: Vec<RecoveryStep>,
    ) -> OutOfMemory {
        let odd_end = self.headroom() % self.settings.granularity;
        let mut figures = OutOfMemory {
            cause,
            requested_bytes,
            budget_bytes: self.settings.budget,
            live_bytes: self.stats.live_bytes,
            padding_bytes: self.leased_bytes() - self.stats.live_bytes,
            pending_bytes: 0,
            graph_bytes: 0,
            pool_bytes: 0,
            stranded_bytes: odd_end,
            free_bytes: self.spare_bytes() + self.headroom() - odd_end,
            largest_hole_bytes: 0,
            reserved_bytes: self.stats.reserved_bytes,
            pending: Vec::new(),
            largest: self.live_by_label().into_iter().take(LARGEST_LABELS).collect(),
            steps_tried,
        };
        let mut pending = BTreeMap::new();
        for (id, extent) in self.pieces() {
            match self.holder(id, &extent, false) {
                Holder::Buffer(_) => {}
                Holder::Pending(stream) => *pending.entry(stream).or_default() += extent.size,
                Holder::Graphs => figures.graph_bytes += extent.size,
                Holder::Pool => figures.pool_bytes += extent.size,
                Holder::Free => {
                    let (arena, page) = (&self.arenas[id.index()], self.settings.granularity);
                    let base = arena.region(extent.range).address;
                    let pages =
                        ((extent.end() - base) / page).saturating_sub((extent.offset - base).div_ceil(page));
                    let free = if arena.is_paged(extent.range) { pages * page } else { extent.size };
                    figures.free_bytes += free;
                    figures.stranded_bytes += extent.size - free;
                    figures.largest_hole_bytes = extent.size.max(figures.largest_hole_bytes);
                }
            }
        }
        figures.pending_bytes = pending.values().sum();
        figures.pending = pending.into_iter().map(|(stream, bytes)| PendingBytes { stream, bytes }).collect();
        figures
    }

    /// Largest first.
    pub fn live_by_label(&self) -> Vec<Labelled> {
        let mut totals = BTreeMap::<_, (u64, u64)>::new();
        for (id, extent) in self.live_blocks() {
            let total = totals.entry(self.label(id, &extent)).or_default();
            *total = (total.0 + extent.size, total.1 + 1);
        }
        let labelled = |(label, (bytes, blocks)): (Option<&str>, _)| Labelled {
            label: label.map(Into::into),
            bytes,
            blocks,
        };
        let mut all: Vec<_> = totals.into_iter().map(labelled).collect();
        all.sort_by_key(|labelled| std::cmp::Reverse(labelled.bytes));
        all
    }

    pub fn dump(&self) -> Dump {
        let mut pieces: Vec<_> = self.pieces().collect();
        pieces.sort_by_key(|(id, extent)| (*id, extent.range, extent.offset));
        let piece = |(id, it): (_, Extent)| Piece {
            address: it.offset,
            bytes: it.size,
            holder: self.holder(id, &it, true),
        };
        Dump { stats: self.snapshot(), pieces: pieces.into_iter().map(piece).collect() }
    }

    fn holder(&self, arena: ArenaId, extent: &Extent, with_label: bool) -> Holder {
        if self.is_live(arena, extent) {
            return Holder::Buffer(self.label(arena, extent).filter(|_| with_label).map(Into::into));
        }
        let mut fences = self.fences_of(arena, extent).filter(|&fence| !self.timelines.has_passed(fence));
        let is_held =
            extent.class.is_none() && self.parked.get(&(arena, extent.id)) == Some(&Parked::HeldByGraphs);
        match self.arenas[arena.index()].tenure {
            Tenure::Graphs => Holder::Graphs,
            _ if is_held => Holder::Graphs,
            Tenure::Pool => Holder::Pool,
            _ => fences.next().map_or(Holder::Free, |fence| Holder::Pending(self.timelines[fence.slot].id)),
        }
    }

    fn label(&self, arena: ArenaId, block: &Extent) -> Option<&str> {
        self.notes(arena, block.id)?.label.as_deref()
    }

    /// Every block, and every hole that has memory.
    fn pieces(&self) -> impl Iterator<Item = (ArenaId, Extent)> {
        let all = self
            .arena_ids()
            .zip(&self.arenas)
            .flat_map(|(id, arena)| arena.fit.extents().map(move |it| (id, it)));
        all.filter(|(_, extent)| extent.class != Some(UNMAPPED))
    }

    pub(super) fn live_blocks(&self) -> impl Iterator<Item = (ArenaId, Extent)> {
        self.pieces().filter(|(id, extent)| self.is_live(*id, extent))
    }

    fn is_live(&self, arena: ArenaId, extent: &Extent) -> bool {
        let key = (arena, extent.id);
        extent.class.is_none() && !self.pending.blocks.contains_key(&key) && !self.parked.contains_key(&key)
    }
}
