//! What the heap tries, in order, when a stream has no hole for a request.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::heap::Shared;
use crate::lock::park;
use crate::state::{Fence, Grown, Lease, Request, Search, Slot, State, Wanted};
use crate::tether::{Locked, Tether};
use crate::{Cause, Error, InvalidRequest, Result, reclaim};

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
    /// Ask the registered reclaimers to free memory.
    Reclaim,
    /// Block until another thread frees memory.
    WaitForFree,
}

impl RecoveryStep {
    pub(crate) const COUNT: usize = Self::WaitForFree as usize + 1;
}

impl fmt::Display for RecoveryStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TakeCompleted => "taking completed memory",
            Self::Grow => "growing",
            Self::WaitOnDevice => "waiting on the device",
            Self::MoveIdle => "moving idle memory",
            Self::WaitOnHost => "waiting for pending work",
            Self::Reclaim => "asking the reclaimers",
            Self::WaitForFree => "waiting for a free",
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
    /// How long the host has waited for pending work.
    waited: Duration,
    /// How much work was known to have ended when the latest attempt began.
    progress_seen: u64,
}

const STEPS: [RecoveryStep; RecoveryStep::COUNT] = [
    RecoveryStep::TakeCompleted,
    RecoveryStep::Grow,
    RecoveryStep::WaitOnDevice,
    RecoveryStep::MoveIdle,
    RecoveryStep::WaitOnHost,
    RecoveryStep::Reclaim,
    RecoveryStep::WaitForFree,
];

/// Allocates a block for each length, one after the other, where the warm path could not.
pub(crate) fn allocate(
    shared: &Arc<Shared>,
    slot: Slot,
    lens: &[u64],
    wanted: &Wanted,
    mut hand_over: impl FnMut(Tether),
) -> Result<()> {
    shared.driver.ensure_alive()?;
    let last = lens.iter().rposition(|&len| len > 0);
    let size = lens[..last.unwrap_or(0)].iter().try_fold(last.map_or(0, |last| lens[last]), |size, len| {
        size.checked_add(len.checked_next_multiple_of(shared.settings.alignment)?)
    });
    let size = size.ok_or(InvalidRequest::SizeOverflow)?;
    let heap = Locked::new(shared)?;
    let request = heap.state.request(slot, lens.iter().sum(), size, wanted)?;
    serve(heap, last.map(|_| request), |heap, mut rest| {
        for (at, &len) in lens.iter().enumerate() {
            let lease = match &mut rest {
                Some(rest) if len > 0 && Some(at) != last => Some(heap.state.split(rest, len)),
                _ => rest.take_if(|_| len > 0),
            };
            lease.iter().for_each(|lease| heap.state.admit(lease, len, &request, wanted));
            hand_over(heap.tie(lease, len));
        }
    })
}

/// Makes a growable block `len` bytes long.
pub(crate) fn extend(shared: &Arc<Shared>, tether: &mut Tether, len: u64) -> Result<()> {
    shared.driver.ensure_alive()?;
    let heap = Locked::new(shared)?;
    let (lease, old_len) = (tether.lease().expect("an empty buffer is replaced, not extended"), tether.len());
    let request = heap.state.request_to_extend(lease, old_len, len);
    serve(heap, request, |heap, pages| heap.state.extend(lease, pages, old_len, len))?;
    tether.set_len(len);
    Ok(())
}

/// Finds the request's block, if there is a request, and has `finish` put it to use before the lock is let go.
fn serve(
    mut heap: Locked<'_>,
    request: Option<Request>,
    finish: impl FnOnce(&mut Locked<'_>, Option<Lease>),
) -> Result<()> {
    let Some(request) = request else {
        finish(&mut heap, None);
        heap.unlock_and_deliver();
        return Ok(());
    };
    let mut recovery = Recovery {
        request,
        tried: Default::default(),
        cause: Cause::NeverFits,
        waited: Duration::ZERO,
        progress_seen: 0,
    };
    let (mut heap, outcome) = recovery.run(heap);
    let result = match outcome {
        Ok(Some(lease)) => {
            finish(&mut heap, Some(lease));
            Ok(())
        }
        failed => {
            let state = &mut heap.state;
            state.release_spare_pages();
            Err(failed.err().unwrap_or_else(|| {
                state.stats.out_of_memory_errors += 1;
                Box::new(state.out_of_memory(request.len, recovery.cause, recovery.steps().collect())).into()
            }))
        }
    };
    heap.unlock_and_deliver();
    recovery.steps().for_each(|step| log::trace!("a request for {} bytes tried {step}", request.len));
    result
}

/// The heap, locked again, and the block if one was found.
type Outcome<'a> = (Locked<'a>, Result<Option<Lease>>);

impl Recovery {
    fn run<'a>(&mut self, heap: Locked<'a>) -> Outcome<'a> {
        let request = &self.request;
        if !heap.shared().settings.can_ever_fit(request) {
            return (heap, Ok(None));
        }
        // Past the pool's limit even with nothing else in it.
        if request.pool.is_some_and(|pool| {
            heap.state.excess_in_pool(pool, request.len) > heap.state.pool_usage(pool).live_bytes
        }) {
            self.cause = Cause::PoolLimit;
            return (heap, Ok(None));
        }
        let mut outcome = self.try_what_is_freed(heap);
        for step in [Self::reclaim, Self::wait_for_free] {
            if let (heap, Ok(None)) = outcome {
                outcome = step(self, heap);
            }
        }
        outcome
    }

    /// The steps that need no buffer to be dropped.
    fn try_what_is_freed<'a>(&mut self, mut heap: Locked<'a>) -> Outcome<'a> {
        match self.try_at_once(&mut heap.state) {
            Ok(None) if self.cause != Cause::PoolLimit && heap.state.may_fit_in_the_end(&self.request) => {
                if !heap.state.is_capturing() {
                    let since = Instant::now();
                    let outcome = self.wait_on_host(heap, since);
                    self.waited += since.elapsed();
                    return outcome;
                }
                if self.cause == Cause::Full && heap.state.fits_beside_immovable(&self.request) {
                    self.cause = Cause::Capturing;
                }
                (heap, Ok(None))
            }
            outcome => (heap, outcome),
        }
    }

    fn reclaim<'a>(&mut self, mut heap: Locked<'a>) -> Outcome<'a> {
        let (shared, mut asked) = (heap.shared(), 0);
        while let Some((number, reclaim)) = heap.state.reclaimers.next_from(asked) {
            self.begin(&mut heap.state, RecoveryStep::Reclaim);
            let (state, request) = (&heap.state, &self.request);
            let over_budget = (state.leased_bytes() + request.size).saturating_sub(shared.settings.budget);
            let over_limit = request.pool.map_or(0, |pool| state.excess_in_pool(pool, request.len));
            let lacking =
                Some(over_budget.max(over_limit)).filter(|&bytes| bytes > 0).unwrap_or(request.size);
            let has_freed;
            // The copy is moved in, so that it is never dropped under the lock.
            (heap, has_freed) = heap.unlocked(move || reclaim::call(shared, &reclaim, lacking));
            asked = number + u64::from(!has_freed);
            match self.try_what_is_freed(heap) {
                (locked, Ok(None)) => heap = locked,
                outcome => return outcome,
            }
        }
        (heap, Ok(None))
    }

    /// The lock has been held since the last attempt, so no free can come before this thread is listed.
    fn wait_for_free<'a>(&mut self, mut heap: Locked<'a>) -> Outcome<'a> {
        let (since, limit) = (Instant::now(), heap.shared().settings.retry_limit);
        while let Some(left) = limit.checked_sub(since.elapsed()).filter(|left| !left.is_zero()) {
            self.begin(&mut heap.state, RecoveryStep::WaitForFree);
            // Nothing tells this thread when work ends, so while some holds memory it looks by itself.
            let nap = if self.cause == Cause::PendingWork { left.min(WAIT_SLICE) } else { left };
            heap.state.start_waiting();
            (heap, ()) = heap.unlocked(|| park(nap));
            heap.state.stop_waiting();
            match self.try_what_is_freed(heap) {
                (locked, Ok(None)) => heap = locked,
                outcome => return outcome,
            }
        }
        (heap, Ok(None))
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
        if state.timelines[request.slot].capture != request.capture {
            return Err(InvalidRequest::Capturing(
                "an allocation that waits across the capture's start or end",
            )
            .into());
        }
        if request.pool.is_some_and(|pool| state.excess_in_pool(pool, request.len) > 0) {
            self.cause = Cause::PoolLimit;
            return Ok(None);
        }
        if let Some(lease) = state.take_plainly(request) {
            return Ok(Some(lease));
        }
        self.progress_seen = state.progress();
        for (step, attempt) in ATTEMPTS {
            self.begin(state, step);
            let lease = match attempt {
                Attempt::Search(search) => state.take_run(request, search)?,
                Attempt::PollOthersAndSearch => {
                    state.poll_others(request.slot)?;
                    state.take_run(request, Search::QUICK)?.or_else(|| state.take_plainly(request))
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
    fn wait_on_host<'a>(&mut self, mut heap: Locked<'a>, since: Instant) -> Outcome<'a> {
        let deadline = since.checked_add(heap.shared().settings.wait_limit.saturating_sub(self.waited));
        let mut targets = Target::all(&mut heap.state);
        for turn in 0.. {
            let state = &mut *heap.state;
            if state.is_capturing() {
                self.cause = Cause::Capturing;
                break;
            }
            targets.retain(|target| !state.timelines.has_passed(target.fence));
            // Other threads may free more all the time. That is worth waiting for only if it must help.
            if targets.is_empty() && state.must_fit_in_the_end(&self.request) {
                targets = Target::all(state);
            }
            let at = turn % targets.len().max(1);
            let Some(target) = targets.get_mut(at) else {
                // The latest attempt may have learnt that work had ended only after it had searched.
                if std::mem::replace(&mut self.progress_seen, state.progress()) == self.progress_seen {
                    break;
                }
                match self.try_at_once(state) {
                    Ok(None) => continue,
                    outcome => return (heap, outcome),
                }
            };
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
