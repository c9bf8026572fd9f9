//! How much the heap holds and may hold, and how large a new page may therefore be.

use crate::types::Settings;

/// A new page is at most this fraction of the memory that is left, so pages shrink as the device fills.
const ROOM_SHARE: u64 = 1024;

/// A new page has at most this size on an empty device, and less in proportion as it fills. One small block that lives
/// long can strand a whole page, so the pages of a full device should average less than PyTorch's 20 MiB.
const LARGEST_PAGE: u64 = 40 << 20;

/// The pages of a heap that learns are smaller by this factor, since what long-lived blocks strand is lost to the plan.
const LEARNING_FACTOR: u64 = 4;

/// The backing's figures, of which the heap keeps a copy under its own lock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    pub budget: u64,
    /// The part of the budget that the device's other users left, when the driver was last asked. It is no promise,
    /// either way.
    pub obtainable: u64,
    /// How much of the device stays free for others while idle memory can serve instead.
    pub margin: u64,
    pub reserved: u64,
    /// The reserved bytes in pages that are not mapped.
    pub spare: u64,
    pub bookkeeping: usize,
}

impl Footprint {
    pub(super) fn new(settings: &Settings) -> Self {
        let (budget, margin) = (settings.initial_budget, settings.initial_margin);
        Self { budget, obtainable: budget, margin, reserved: 0, spare: 0, bookkeeping: 0 }
    }

    /// What may still be reserved, within the budget and within `limit`.
    pub fn headroom(&self, limit: u64) -> u64 {
        limit.min(self.budget).saturating_sub(self.reserved)
    }

    /// The most that the heap reserves while it has idle memory to move.
    pub fn soft_limit(&self) -> u64 {
        self.obtainable.saturating_sub(self.margin)
    }

    /// The size of the largest page that should be allocated now.
    pub fn page_limit(&self, settings: &Settings) -> u64 {
        let share = ROOM_SHARE.max(self.obtainable / LARGEST_PAGE)
            * if settings.learns { LEARNING_FACTOR } else { 1 };
        let size = (self.headroom(self.obtainable) / share).min(settings.largest_page);
        (size - size % settings.granularity).max(settings.granularity)
    }
}
