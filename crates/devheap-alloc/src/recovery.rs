//! What the heap tries, in order, when a stream has no hole for a request.

use std::fmt;
use std::time::{Duration, Instant};

use crate::state::{Fence, Grown, Lease, Reach, Request, State};
use crate::tether::Locked;
use crate::{Cause, Error, Result};

/// A wait for one stream is broken off this often, to see whether another stream or thread has helped.
const WAIT_SLICE: Duration = Duration::from_millis(2);

/// One thing that the heap tries when it has no hole for a request, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum RecoveryStep {
    /// Take memory whose work has completed, or is already ordered before the stream's.
    TakeCompleted,
    /// Take more memory from the driver.
    Grow,
    /// Take another stream's memory behind a wait on the device.
    WaitOnDevice,
    /// Move idle pages to where they are needed, or release idle segments.
    MoveIdle,
    /// Block until pending work ends.
    WaitOnHost,
}

impl RecoveryStep {
    pub(crate) const COUNT: usize = Self::WaitOnHost as usize + 1;
}

impl fmt::Display for RecoveryStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TakeCompleted => "taking completed memory",
            Self::Grow => "growing",
            Self::WaitOnDevice => "waiting on the device",
            Self::MoveIdle => "moving idle memory",
            Self::WaitOnHost => "waiting for pending work",
        })
    }
}

/// One request's way through the steps.
struct Recovery {
    request: Request,
    tried: [bool; RecoveryStep::COUNT],
    /// Why the latest attempt failed.
    cause: Cause,
}

const STEPS: [RecoveryStep; RecoveryStep::COUNT] = [
    RecoveryStep::TakeCompleted,
    RecoveryStep::Grow,
    RecoveryStep::WaitOnDevice,
    RecoveryStep::MoveIdle,
    RecoveryStep::WaitOnHost,
];

/// Serves a request for `len` bytes that the warm path could not.
pub(crate) fn recover(mut heap: Locked<'_>, request: Request, len: u64) -> Result<(Locked<'_>, Lease)> {
    let settings = &heap.shared().settings;
    let mut recovery = Recovery { request, tried: Default::default(), cause: Cause::NeverFits };
    let mut lease = None;
    if settings.can_ever_fit(&request) {
        lease = recovery.try_at_once(&mut heap.state)?;
        if lease.is_none() && heap.state.leased_bytes() + request.size <= settings.budget {
            (heap, lease) = recovery.wait_on_host(heap)?;
        }
    }
    if let Some(lease) = lease {
        return Ok((heap, lease));
    }
    let state = &mut heap.state;
    state.release_spare_pages();
    state.stats.out_of_memory_errors += 1;
    let tried = STEPS.into_iter().filter(|&step| recovery.tried[step as usize]).collect();
    Err(Error::OutOfMemory(Box::new(state.out_of_memory(len, recovery.cause, tried))))
}

impl Recovery {
    /// The steps that do not block.
    fn try_at_once(&mut self, state: &mut State) -> Result<Option<Lease>> {
        let request = &{ self.request };
        self.begin(state, RecoveryStep::TakeCompleted);
        if let Some(lease) = state.take_run(request, Reach::Nearby)? {
            return Ok(Some(lease));
        }
        state.poll_others(request.slot)?;
        if let Some(lease) = state.take_run(request, Reach::Nearby)? {
            return Ok(Some(lease));
        }

        self.begin(state, RecoveryStep::Grow);
        if let Some(lease) = self.outcome(state.grow(request)?) {
            return Ok(Some(lease));
        }

        self.begin(state, RecoveryStep::WaitOnDevice);
        for reach in [Reach::Ordered, Reach::Waitable] {
            if let Some(lease) = state.take_run(request, reach)? {
                return Ok(Some(lease));
            }
        }

        self.begin(state, RecoveryStep::MoveIdle);
        state.poll_all()?;
        match state.take_run(request, Reach::Ordered)? {
            None => Ok(self.outcome(state.rearrange(request)?)),
            lease => Ok(lease),
        }
    }

    /// Waits for the streams that hold freed memory, in turn and without the lock, and tries the other
    /// steps again after each wait.
    fn wait_on_host<'a>(&mut self, mut heap: Locked<'a>) -> Result<(Locked<'a>, Option<Lease>)> {
        let deadline = Instant::now().checked_add(heap.shared().settings.wait_limit);
        let mut targets = Self::targets(&heap.state);
        let mut counted = Vec::new();
        for turn in 0.. {
            let state = &mut *heap.state;
            targets.retain(|&fence| !state.timelines.has_passed(fence));
            // Other threads may free more all the time. That is worth waiting for only if it must help.
            if targets.is_empty() && state.must_fit_in_the_end(&self.request) {
                targets = Self::targets(state);
            }
            let Some(&Fence { slot, .. }) = targets.get(turn % targets.len().max(1)) else { break };
            let left =
                deadline.map_or(WAIT_SLICE, |deadline| deadline.saturating_duration_since(Instant::now()));
            let Some((tick, marker)) = state.timelines[slot].oldest_marker().filter(|_| !left.is_zero())
            else {
                self.cause = Cause::PendingWork;
                break;
            };
            self.begin(state, RecoveryStep::WaitOnHost);
            if !counted.contains(&(slot, tick)) {
                counted.retain(|&(earlier, _)| earlier != slot);
                counted.push((slot, tick));
                state.stats.host_waits += 1;
            }
            let passed;
            (heap, passed) = heap.unlocked(|| marker.wait(Some(left.min(WAIT_SLICE))));
            if passed? {
                heap.state.timelines[slot].note_passed(tick);
            }
            if let Some(lease) = self.try_at_once(&mut heap.state)? {
                return Ok((heap, Some(lease)));
            }
        }
        Ok((heap, None))
    }

    fn targets(state: &State) -> Vec<Fence> {
        let slots = state.streams_holding_memory().into_iter();
        slots.filter_map(|slot| Some(Fence { slot, tick: state.timelines[slot].outstanding()? })).collect()
    }

    fn begin(&mut self, state: &mut State, step: RecoveryStep) {
        if !std::mem::replace(&mut self.tried[step as usize], true) {
            log::trace!("{} bytes: {step}", self.request.size);
            state.stats.recoveries[step as usize] += 1;
        }
    }

    fn outcome(&mut self, grown: Grown) -> Option<Lease> {
        match grown {
            Grown::Served(lease) => return Some(lease),
            Grown::OverBudget => self.cause = Cause::Full,
            Grown::Refused => self.cause = Cause::DriverRefused,
        }
        None
    }
}
