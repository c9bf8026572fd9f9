//! How much memory a heap may move when it could grow instead.

/// This many times what is reserved.
const FACTOR: u64 = 2;

/// A move counts as at least this fraction of what is reserved, which bounds the number of small ones.
const LEAST_SHARE: u64 = 32;

/// The allowance is renewed when the peak of live bytes has risen by this fraction.
const RENEWAL_SHARE: u64 = 16;

/// It runs out for a job that keeps doing the same, and not for one that keeps growing.
#[derive(Debug, Default)]
pub(super) struct Allowance {
    spent: u64,
    /// The peak of live bytes when it was last renewed.
    peak: u64,
}

impl Allowance {
    pub fn is_left(&mut self, peak_live: u64, reserved: u64) -> bool {
        if peak_live > self.peak + self.peak / RENEWAL_SHARE {
            *self = Self { spent: 0, peak: peak_live };
        }
        self.spent / FACTOR < reserved
    }

    pub fn spend(&mut self, bytes: u64, reserved: u64) {
        self.spent += bytes.max(reserved / LEAST_SHARE);
    }
}
