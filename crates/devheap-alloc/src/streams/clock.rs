//! What a stream has waited for, directly or by way of other streams.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::{Fence, StreamIndex, Tick};

/// By stream, the latest tick whose work ends before some point.
pub(super) type VectorClock = SmallVec<[Tick; 4]>;

/// A stream's vector clock after the waits of each of its ticks that had any, oldest first. The older ones are for those
/// who wait for this stream: they learn what its marker stands for, and nothing later.
#[derive(Debug, Default)]
pub(super) struct ClockHistory(VecDeque<(Tick, VectorClock)>);

impl ClockHistory {
    pub fn latest(&self, other: StreamIndex) -> Tick {
        self.0.back().and_then(|(_, clock)| clock.get(usize::from(other.0))).copied().unwrap_or_default()
    }

    /// What the stream had waited for when `tick` was closed.
    pub fn by(&self, tick: Tick) -> VectorClock {
        let last = self.0.partition_point(|&(at, _)| at <= tick).checked_sub(1);
        last.map(|last| self.0[last].1.clone()).unwrap_or_default()
    }

    /// Notes a wait that was queued in the open tick `now`, for a fence that stands for `implied` too.
    pub fn add(&mut self, now: Tick, fence: Fence, implied: &VectorClock) {
        let mut clock = self.0.back().map(|(_, clock)| clock.clone()).unwrap_or_default();
        let other = usize::from(fence.stream.0);
        clock.resize(clock.len().max(implied.len()).max(other + 1), Tick(0));
        clock.iter_mut().zip(implied).for_each(|(known, &implied)| *known = implied.max(*known));
        clock[other] = clock[other].max(fence.tick);
        match self.0.back_mut() {
            Some(last) if last.0 == now => last.1 = clock,
            _ => self.0.push_back((now, clock)),
        }
    }

    /// Nobody waits for a tick that has passed.
    pub fn forget_before(&mut self, passed: Tick) {
        while self.0.get(1).is_some_and(|&(at, _)| at <= passed) {
            self.0.pop_front();
        }
    }
}
