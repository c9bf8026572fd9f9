//! Serving a request from a new segment, and how large that is.

use super::grow_pages::Grown;
use super::request::{Place, Request};
use super::resizer::Resizer;
use crate::space::{ArenaId, Window};
use crate::types::{Cause, Result};

const FIRST_SEGMENT: u64 = 2 << 20;

/// A new segment is about this fraction of its arena.
const GROWTH_SHARE: u64 = 16;

impl Resizer<'_, '_> {
    /// Why the driver has refused a segment of `size` bytes: if it has the memory, it lacks the addresses.
    pub fn cause_of_refusal(&mut self, size: u64) -> Result<Cause> {
        let device = self.shared().device();
        let has_memory = self.unlocked(|| device.available_bytes())??.is_none_or(|free| size <= free);
        Ok(if has_memory { Cause::OutOfAddresses } else { Cause::DriverRefused })
    }

    /// Serves the request from a new segment, which has `wanted` bytes or more if the driver allows.
    pub fn grow_by_segment(&mut self, request: &Request, wanted: u64, limit: u64) -> Result<Grown> {
        let arena = request.arena();
        let Some(least) = request.segment_size(&self.settings) else { return Ok(Err(Cause::DriverRefused)) };
        let (preferred, exportable) = match request.place {
            Place::Dedicated { exportable, .. } => (least, exportable),
            _ => (self.next_segment_size(request, wanted, limit).max(least), false),
        };
        if preferred > self.headroom(limit) {
            return Ok(Err(Cause::Full));
        }
        let mut hole = self.add_segment(arena, preferred, exportable)?;
        if hole.is_none() && preferred > least {
            hole = self.add_segment(arena, least, exportable)?;
        }
        let Some(hole) = hole else { return Ok(Err(Cause::DriverRefused)) };
        let window =
            Window { arena, from: hole.id, address: hole.offset.next_multiple_of(request.alignment) };
        let allocation = self.claim(window, request)?;
        if arena != ArenaId::DEDICATED {
            self.keep_rest_for(&allocation, hole.size);
        }
        Ok(Ok(allocation))
    }

    /// Segments grow with the arena, so that their number is logarithmic in its size and the unused end of
    /// the last is a small share of it.
    ///
    /// That share yields to the soft limit and to `limit`. A size that was asked for, or that the device's limit on their
    /// number calls for, yields only to the budget: a segment that is cut short splits the memory for good.
    fn next_segment_size(&self, request: &Request, wanted: u64, limit: u64) -> u64 {
        let (headroom, unit) = (self.headroom(u64::MAX), self.settings.segment_unit());
        let mut size = self.settings.growth_unit.unwrap_or_else(|| {
            let share = self.space[request.arena()].reserved_bytes() / GROWTH_SHARE;
            let most = self.headroom(limit.min(self.footprint.soft_limit()));
            // Sizes repeat, so a whole number of such blocks is the likeliest to fill it.
            (share - share % request.size).max(FIRST_SEGMENT).min(most - most % unit)
        });
        // Once half of the allowed segments are used, the rest must be large enough to reach the budget.
        let used = self.backing().segment_count();
        let left = self.shared().device().info().max_segments - used;
        if left <= used {
            size = size.max(headroom / left.max(1));
        }
        let most = headroom.min(self.settings.largest_segment);
        size.max(wanted).min(most - most % unit).next_multiple_of(unit)
    }
}
