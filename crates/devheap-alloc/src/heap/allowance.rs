//! How often a heap may move memory when it could grow instead.

const MOVES: u32 = 16;

/// The allowance is renewed when the peak of live bytes has risen by this fraction.
const RENEWAL_SHARE: u64 = 16;

/// It runs out for a job that keeps doing the same, and not for one that keeps growing.
#[derive(Debug, Default)]
pub(super) struct Allowance {
    moves_left: u32,
    /// The peak of live bytes when it was last renewed.
    peak: u64,
}

impl Allowance {
    pub fn is_left(&mut self, peak_live: u64) -> bool {
        if peak_live > self.peak + self.peak / RENEWAL_SHARE {
            *self = Self { moves_left: MOVES, peak: peak_live };
        }
        self.moves_left > 0
    }

    pub fn spend(&mut self) {
        self.moves_left -= 1;
    }
}
