//! What the heap tries, in order, when a stream has no hole for a request.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::heap::Shared;
use crate::state::{Fence, Grown, Lease, Request, Search, State};
use crate::tether::{Locked, Tether};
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

enum Attempt {
    Search(Search),
    PollOthersAndSearch,
    PollAllAndSearch,
    Grow,
    Rearrange,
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
pub(crate) fn recover(shared: &Arc<Shared>, request: Request, len: u64) -> Result<Tether> {
    let mut recovery = Recovery { request, tried: Default::default(), cause: Cause::NeverFits };
    let (mut heap, outcome) = recovery.run(Locked::new(shared)?);
    let result = match outcome {
        Ok(Some(lease)) => Ok(heap.tie(Some(lease), len)),
        failed => {
            let state = &mut heap.state;
            state.release_spare_pages();
            Err(failed.err().unwrap_or_else(|| {
                state.stats.out_of_memory_errors += 1;
                Box::new(state.out_of_memory(len, recovery.cause, recovery.steps().collect())).into()
            }))
        }
    };
    drop(heap);
    recovery.steps().for_each(|step| log::trace!("a request for {len} bytes tried {step}"));
    shared.driver.report();
    result
}

impl Recovery {
    fn run<'a>(&mut self, mut heap: Locked<'a>) -> (Locked<'a>, Result<Option<Lease>>) {
        let settings = &heap.shared().settings;
        if !settings.can_ever_fit(&self.request) {
            return (heap, Ok(None));
        }
        match self.try_at_once(&mut heap.state) {
            Ok(None) if heap.state.leased_bytes() + self.request.size <= settings.budget => {
                self.wait_on_host(heap)
            }
            outcome => (heap, outcome),
        }
    }

    /// The steps that do not block, each with a fresh search.
    fn try_at_once(&mut self, state: &mut State) -> Result<Option<Lease>> {
        const ANYWHERE: Search = Search { any_arena: true, ..Search::QUICK };
        const THOROUGH: Search = Search { thorough: true, ..ANYWHERE };
        const ATTEMPTS: [(RecoveryStep, Attempt); 9] = [
            (RecoveryStep::TakeCompleted, Attempt::Search(Search::QUICK)),
            (RecoveryStep::TakeCompleted, Attempt::PollOthersAndSearch),
            (RecoveryStep::Grow, Attempt::Grow),
            (RecoveryStep::WaitOnDevice, Attempt::Search(ANYWHERE)),
            (RecoveryStep::WaitOnDevice, Attempt::Search(Search { may_wait: true, ..ANYWHERE })),
            (RecoveryStep::MoveIdle, Attempt::PollAllAndSearch),
            (RecoveryStep::MoveIdle, Attempt::Rearrange),
            // These two take time in proportion to the number of holes, so they come last.
            (RecoveryStep::TakeCompleted, Attempt::Search(THOROUGH)),
            (RecoveryStep::WaitOnDevice, Attempt::Search(Search { may_wait: true, ..THOROUGH })),
        ];
        let request = &{ self.request };
        for (step, attempt) in ATTEMPTS {
            self.begin(state, step);
            let lease = match attempt {
                Attempt::Search(search) => state.take_run(request, search)?,
                Attempt::PollOthersAndSearch => {
                    state.poll_others(request.slot)?;
                    state.take_run(request, Search::QUICK)?
                }
                Attempt::PollAllAndSearch => {
                    state.poll_all()?;
                    state.take_run(request, ANYWHERE)?
                }
                Attempt::Grow => self.outcome(state.grow(request)?),
                Attempt::Rearrange => self.outcome(state.rearrange(request)?),
            };
            if lease.is_some() {
                return Ok(lease);
            }
        }
        Ok(None)
    }

    /// Waits for the streams that hold freed memory, in turn and without the lock, and tries the other
    /// steps again after each wait.
    fn wait_on_host<'a>(&mut self, mut heap: Locked<'a>) -> (Locked<'a>, Result<Option<Lease>>) {
        let deadline = Instant::now().checked_add(heap.shared().settings.wait_limit);
        let mut targets = Target::all(&mut heap.state);
        for turn in 0.. {
            let state = &mut *heap.state;
            targets.retain(|target| !state.timelines.has_passed(target.fence));
            // Other threads may free more all the time. That is worth waiting for only if it must help.
            if targets.is_empty() && state.must_fit_in_the_end(&self.request) {
                targets = Target::all(state);
            }
            let at = turn % targets.len().max(1);
            let Some(target) = targets.get_mut(at) else { break };
            let slot = target.fence.slot;
            let left =
                deadline.map_or(WAIT_SLICE, |deadline| deadline.saturating_duration_since(Instant::now()));
            let Some((tick, marker)) =
                state.timelines[slot].marker_after(target.skip).filter(|_| !left.is_zero())
            else {
                self.cause = Cause::PendingWork;
                break;
            };
            self.begin(state, RecoveryStep::WaitOnHost);
            state.stats.host_waits += u64::from(!std::mem::replace(&mut target.is_counted, true));
            let passed;
            (heap, passed) = heap.unlocked(|| marker.wait(Some(left.min(WAIT_SLICE))));
            if passed == Ok(true) {
                heap.state.timelines[slot].note_passed(tick);
                (target.skip, target.is_counted) = (target.skip.saturating_mul(2).saturating_add(1), false);
            }
            match passed.map_err(Error::from).and_then(|_| self.try_at_once(&mut heap.state)) {
                Ok(None) => {}
                outcome => return (heap, outcome),
            }
        }
        (heap, Ok(None))
    }

    fn steps(&self) -> impl Iterator<Item = RecoveryStep> {
        STEPS.into_iter().filter(|&step| self.tried[step as usize])
    }

    fn begin(&mut self, state: &mut State, step: RecoveryStep) {
        if !std::mem::replace(&mut self.tried[step as usize], true) {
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

/// Work that holds freed memory, and that the host may wait for.
struct Target {
    fence: Fence,
    /// How many markers to pass over. It doubles, so that the host waits for little more than it has to
    /// and still searches only a few times.
    skip: usize,
    is_counted: bool,
}

impl Target {
    fn all(state: &mut State) -> Vec<Self> {
        let slots = state.streams_holding_memory();
        let target = |slot| {
            let tick = state.timelines[slot].outstanding()?;
            state.seal(slot);
            Some(Self { fence: Fence { slot, tick }, skip: 0, is_counted: false })
        };
        slots.into_iter().filter_map(target).collect()
    }
}
