//! A step that repeats gets a plan.
//!
//! The heap [watches](watch) the requests between the caller's marks. Once two steps in a row are alike, it packs the
//! second into a [band](band) of addresses for each stream, and moves its idle memory there. Later requests are
//! matched with the stream's [script](script), and take their spots in the band.
//!
//! A plan is only advice. A band is part of an arena like any other, so a spot is lent only if the books show
//! that its bytes are free and ordered before the stream. A wrong plan costs time, never safety.
//!
//! This file has the chores at a mark, which are done without the lock. `state::learner` decides on them.

mod band;
mod script;
mod watch;

use std::time::{Duration, Instant};

pub(crate) use band::{Advice, Band, Base, Plan};
pub(crate) use watch::{Lesson, Watch};

use crate::heap::Shared;
use crate::state::Chore;
use crate::{Event, Heap, Result};

/// How long a mark waits for queued work before it leaves the moving of memory to the next.
const SETTLING_LIMIT: Duration = Duration::from_secs(2);

impl Heap {
    /// Marks the end of an iteration, for the recording if there is one, and for a heap that
    /// [learns](crate::HeapBuilder::learn).
    ///
    /// A mark at which the heap takes up a plan or drops one takes longer: it packs the step, waits up to two seconds
    /// for queued work, and moves idle memory. Other threads can allocate meanwhile. But the memory of a stream that
    /// [keeps it](crate::StreamOptions::keeps_its_memory) moves only after a wait for the whole device, as ever.
    pub fn mark_step(&self) {
        if let Err(error) = self.shared.end_step() {
            // The plan is advice, and a broken device fails the next allocation too.
            log::debug!("a step's mark left its chores undone: {error}");
        }
    }

    /// The most requests that a planned step can have, if learning has given up on a step that had more.
    #[doc(hidden)]
    pub fn exceeded_step_limit(&self) -> Result<Option<usize>> {
        Ok(self.shared.lock()?.has_seen_too_long_a_step().then_some(watch::MAX_REQUESTS))
    }
}

impl Shared {
    fn end_step(&self) -> Result<()> {
        let chore = self.change(|state| {
            state.outbox.record(Event::Step);
            Ok(state.end_step()?)
        })?;
        match chore {
            None => Ok(()),
            Some(Chore::Study(lesson)) => self.study(&lesson),
            Some(Chore::Furnish) => self.furnish(),
            Some(Chore::Vacate) => self.make_freed_memory_idle().map(drop),
        }
    }

    fn study(&self, lesson: &Lesson) -> Result<()> {
        let Some(requests) = lesson.repeated_requests() else { return Ok(()) };
        let mut since = Instant::now();
        for plan in Plan::candidates(&requests, self.settings.alignment) {
            let planning_time = since.elapsed();
            let is_adopted = self.change(|state| {
                state.stats.planning_time += planning_time;
                Ok(state.adopt(plan))
            })?;
            if is_adopted {
                return self.furnish();
            }
            since = Instant::now();
        }
        log::debug!("a step repeats, but its plan would need more memory than best fit");
        self.lock()?.give_up_watching();
        Ok(())
    }

    /// Gives the bands their memory, a piece at a time so that other threads get the lock.
    fn furnish(&self) -> Result<()> {
        if self.make_freed_memory_idle()? {
            while self.change(|state| Ok(state.furnish_some()?))? {}
        }
        Ok(())
    }

    /// Returns whether it could. What a dropped plan held then goes back to the driver.
    fn make_freed_memory_idle(&self) -> Result<bool> {
        let has_settled = self.settle()?;
        if has_settled {
            self.change(|state| Ok(state.poll_all()?))?;
        }
        Ok(has_settled)
    }

    /// Waits for the work that holds freed memory, and says whether it has ended.
    fn settle(&self) -> Result<bool> {
        let since = Instant::now();
        let Some(markers) = self.change(|state| Ok(state.markers_to_settle()?))? else { return Ok(false) };
        for (fence, marker) in markers {
            let has_passed = marker.wait(Some(SETTLING_LIMIT.saturating_sub(since.elapsed())))?;
            let mut state = self.lock()?;
            state.stats.host_waits += 1;
            // A wait would spoil a capture that has begun meanwhile.
            if !has_passed || state.is_capturing() {
                return Ok(false);
            }
            state.timelines[fence.slot].note_passed(fence.tick);
        }
        Ok(true)
    }
}
