//! Ranges of addresses: how large a new one is, and when one goes back.
//!
//! Addresses cost no memory, but a process has only so many: about 128 TiB, a few GiB under `ulimit -v`, and 4 GiB of
//! sparse ones on some Vulkan drivers. The CUDA context, thread stacks and `malloc` need them too.

use std::collections::BTreeSet;

use devheap_backend::Result;
use devheap_core::{Extent, ExtentId};

use super::arena::{Arena, ArenaId, IDLE, Memory, UNMAPPED, plain};
use super::growth::unless_refused;
use super::{Slot, State};

/// A new range has this many times the addresses that its stream has in use. Holes do not merge across the end of a
/// range, so there should be few: with 64 the benchmark's traces reserve 0.3% more memory, and with 16 1% more.
const SPARE_FACTOR: u64 = 256;

/// A range's spare addresses are at most this fraction of the device's largest range, which is small where
/// addresses are scarce.
const SPARE_SHARE: u64 = 32;

impl State {
    /// Reserves at least `least` addresses for a stream to grow in. `None` if the driver does not have that many.
    pub(super) fn add_range(&mut self, arena: ArenaId, slot: Slot, least: u64) -> Result<Option<Extent>> {
        if least > self.settings.largest_region {
            return Ok(None);
        }
        self.release_empty_ranges_of(arena);
        let roomy = least + self.spare_addresses(arena, slot, least);
        let mut range = unless_refused(self.driver.reserve_range(roomy))?;
        if range.is_none() {
            // Addresses are running out, so the heap leaves others all that it can.
            self.release_empty_ranges();
            range = unless_refused(self.driver.reserve_range(least))?;
        }
        let arena = &mut self.arenas[arena.index()];
        let hole = range.map(|range| arena.add(Memory::Range(range, slot), plain(UNMAPPED)));
        Ok(hole.and_then(|hole| arena.fit.extent(hole)))
    }

    /// How many addresses a new range gets beyond the `least` that are needed now.
    fn spare_addresses(&self, arena: ArenaId, slot: Slot, least: u64) -> u64 {
        if arena == ArenaId::GROWABLE {
            return 0;
        }
        let settings = &self.settings;
        let in_use = self.arenas[arena.index()].mapped_for(slot)
            + least.max(settings.growth_unit.unwrap_or(0)).min(settings.budget);
        let spare = in_use
            .saturating_mul(SPARE_FACTOR)
            .min(2 * settings.budget)
            .min(settings.largest_region / SPARE_SHARE)
            .min(settings.largest_region - least);
        spare - spare % settings.granularity
    }

    /// Gives back the ranges that hold nothing but idle pages, which become spare.
    pub(super) fn release_idle_ranges(&mut self) -> Result<()> {
        let mut in_use = BTreeSet::new();
        for (id, arena) in self.arena_ids().zip(&self.arenas) {
            let used = arena.fit.extents().filter(|extent| !matches!(extent.class, Some(IDLE | UNMAPPED)));
            in_use.extend(used.map(|extent| (id, extent.range)));
        }
        let mut idle = self.idle_pages(None, Arena::gives_up_idle_memory);
        idle.retain(|pages| !in_use.contains(&(pages.arena, pages.range)));
        unless_refused(self.unmap_up_to(idle, u64::MAX))?;
        self.release_empty_ranges();
        Ok(())
    }

    /// Gives back the ranges that moves or failed requests have left empty.
    pub(super) fn release_empty_ranges(&mut self) {
        self.arena_ids().for_each(|arena| self.release_empty_ranges_of(arena));
    }

    fn release_empty_ranges_of(&mut self, arena: ArenaId) {
        if !self.is_capturing() {
            let gaps: Vec<_> = self.arenas[arena.index()].fit.holes(UNMAPPED, 0).map(|gap| gap.id).collect();
            gaps.into_iter().for_each(|gap| self.release_range_if_empty(arena, gap));
        }
    }

    pub(super) fn release_range_if_empty(&mut self, arena: ArenaId, gap: ExtentId) {
        let arena = &mut self.arenas[arena.index()];
        let whole =
            arena.fit.extent(gap).filter(|gap| gap.class == Some(UNMAPPED) && arena.fills_its_region(gap));
        if let Some(Memory::Range(range, _)) = whole.map(|whole| arena.remove(&whole)) {
            self.driver.release_range(range);
        }
    }
}
