//! What the heap tries, in order, when a stream has no hole for a request.

mod step;
mod waits;

use std::time::{Duration, Instant};

pub use step::RecoveryStep;
use step::STEPS;

use crate::state::{Grown, Lease, Planned, Request, Search, State};
use crate::tether::Locked;
use crate::{Cause, InvalidRequest, Result, reclaim};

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
    /// Whether the request has departed from a plan.
    has_strayed: bool,
}

/// Finds the request's block, if there is a request, and has `finish` put it to use before the lock is let go.
pub(crate) fn serve(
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
        has_strayed: false,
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
    fn run<'a>(&mut self, mut heap: Locked<'a>) -> Outcome<'a> {
        let request = &self.request;
        if !heap.state.settings.can_ever_fit(request) {
            return (heap, Ok(None));
        }
        // Past the pool's limit even with nothing else in it.
        if request.pool.is_some_and(|pool| {
            heap.state.excess_in_pool(pool, request.len) > heap.state.pool_usage(pool).live_bytes
        }) {
            self.cause = Cause::PoolLimit;
            return (heap, Ok(None));
        }
        match heap.state.consult_plan(request) {
            Planned::Served(lease) => return (heap, Ok(Some(lease))),
            planned => self.has_strayed = matches!(planned, Planned::Strayed),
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
            let over_budget = (state.leased_bytes() + request.size).saturating_sub(state.settings.budget);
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
                Attempt::Grow if self.has_strayed => self.outcome(state.grow_beside_plan(request)?),
                Attempt::Grow => self.outcome(state.grow(request)?),
                Attempt::Rearrange => self.outcome(state.rearrange(request)?),
            };
            if lease.is_some() {
                return Ok(lease);
            }
        }
        Ok(None)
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
            Grown::NoAddresses => self.cause = Cause::OutOfAddresses,
        }
        None
    }
}
