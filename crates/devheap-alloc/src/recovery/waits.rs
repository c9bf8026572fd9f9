//! The steps that block the host. They let go of the lock meanwhile.

use std::time::{Duration, Instant};

use super::{Outcome, Recovery, RecoveryStep};
use crate::lock::park;
use crate::state::{Fence, State};
use crate::tether::Locked;
use crate::{Cause, Error};

/// A wait for one stream is broken off this often, to see whether another stream or thread has helped.
const WAIT_SLICE: Duration = Duration::from_millis(2);

impl Recovery {
    /// Waits for the streams that hold freed memory, in turn and without the lock, and tries the other
    /// steps again after each wait.
    pub(super) fn wait_on_host<'a>(&mut self, mut heap: Locked<'a>, since: Instant) -> Outcome<'a> {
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

    /// The lock has been held since the last attempt, so no free can come before this thread is listed.
    pub(super) fn wait_for_free<'a>(&mut self, mut heap: Locked<'a>) -> Outcome<'a> {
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
