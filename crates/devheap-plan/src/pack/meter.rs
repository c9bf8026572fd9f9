//! Counting work, so that a search ends at the same point on every machine.

/// Work is counted in steps of about a nanosecond, such as one turn of an inner loop.
pub(super) const STEPS_PER_UNIT: u64 = 1000;

const STEPS_BETWEEN_ASKING: u64 = 1000 * STEPS_PER_UNIT;

/// The steps that one turn of a search may take.
pub(super) struct Meter<'a> {
    spent: u64,
    limit: u64,
    next_asking: u64,
    stop: &'a dyn Fn() -> bool,
}

impl<'a> Meter<'a> {
    pub fn new(limit: u64, stop: &'a dyn Fn() -> bool) -> Self {
        Self { spent: 0, limit, next_asking: 0, stop }
    }

    /// Counts work, and returns whether the search may go on.
    #[inline]
    pub fn spend(&mut self, steps: u64) -> bool {
        self.spent += steps;
        if self.spent >= self.next_asking {
            self.next_asking = self.spent + STEPS_BETWEEN_ASKING;
            if (self.stop)() {
                self.limit = 0;
            }
        }
        self.spent < self.limit
    }

    pub fn spent(&self) -> u64 {
        self.spent
    }
}
