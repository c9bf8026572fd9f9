//! Learning what the device has finished, and making that memory idle.

use devheap_backend::Result;

use super::arena::{Arena, IDLE, IN_BOOKS, lane, plain, sealed, slot_of};
use super::timeline::Timeline;
use super::{Slot, State, Tick};

impl State {
    /// Asks every stream that memory waits for, and makes idle what has come free.
    pub fn poll_all(&mut self) -> Result<()> {
        self.poll(None, |_| true)
    }

    /// As [`Self::poll_all`], but leaves their lanes to the streams that keep their memory.
    pub(super) fn poll_without_waiting(&mut self) -> Result<()> {
        self.poll(None, |timeline| !timeline.options.keeps_its_memory)
    }

    /// Asks the other streams, but leaves every stream its lane. Were that memory idle, all would take
    /// pieces of it whenever they fitted best, and not only when they had nothing else.
    pub fn poll_others(&mut self, slot: Slot) -> Result<()> {
        self.poll(Some(slot), Timeline::is_retired)
    }

    /// Asks about the markers that pending blocks wait for, and leaves every stream its lane.
    pub(super) fn poll_pending(&mut self) -> Result<()> {
        if !self.pending.blocks.is_empty() {
            self.timelines.slots().try_for_each(|slot| self.timelines[slot].poll_markers())?;
            self.advance_pending();
        }
        Ok(())
    }

    fn poll(&mut self, except: Option<Slot>, is_swept: fn(&Timeline) -> bool) -> Result<()> {
        if self.is_capturing() {
            return Ok(());
        }
        for slot in self.timelines.slots() {
            let timeline = &mut self.timelines[slot];
            match timeline.is_outstanding() {
                true if Some(slot) == except => timeline.poll_markers()?,
                true => timeline.poll()?,
                false => {}
            }
        }
        self.advance_pending();
        for slot in self.timelines.slots() {
            if is_swept(&self.timelines[slot]) {
                self.sweep(slot)?;
            }
        }
        self.drain()
    }

    /// Makes idle the holes of a lane whose ticks have passed. A hole enters a lane before its tick has
    /// passed, so there is nothing to find until another tick does.
    pub(super) fn sweep(&mut self, slot: Slot) -> Result<()> {
        let (at, passed) = (usize::from(slot.0), self.timelines[slot].passed());
        self.swept.resize(self.swept.len().max(at + 1), Tick(0));
        if self.swept[at] == passed {
            return Ok(());
        }
        let has_holes = |arena: &Arena| arena.fit.classes().any(|class| slot_of(class) == Some(slot));
        if self.timelines[slot].options.keeps_its_memory && self.arenas.iter().any(has_holes) {
            self.outlast_the_device()?;
        }
        let passed = self.timelines[slot].passed();
        self.swept[at] = passed;
        for arena in &mut self.arenas {
            let holes = [lane(slot), sealed(slot)].into_iter().flat_map(|class| arena.fit.holes(class, 0));
            let over = holes.filter(|hole| hole.stamp <= passed.0);
            for hole in over.map(|hole| hole.id).collect::<Vec<_>>() {
                arena.fit.retag(hole, plain(IDLE)).expect(IN_BOOKS);
            }
        }
        Ok(())
    }

    /// The one wait under the lock: nothing may be freed between its start and the sweep.
    fn outlast_the_device(&mut self) -> Result<()> {
        for slot in self.timelines.slots() {
            let timeline = &mut self.timelines[slot];
            if !timeline.is_retired() {
                let now = timeline.now();
                timeline.marker_for(now)?;
            }
            if let Some((tick, marker)) = timeline.marker_after(usize::MAX)
                && marker.wait(None)?
            {
                timeline.note_passed(tick);
            }
        }
        self.stats.host_waits += 1;
        self.driver.call(|backend| backend.synchronize_unknown_streams())
    }

    /// A number that changes whenever more work is known to have ended.
    pub fn progress(&self) -> u64 {
        self.timelines.slots().map(|slot| self.timelines[slot].passed().0).fold(0, u64::wrapping_add)
    }

    /// Keeps a busy stream's frees from renewing the ticks of the holes that it has now.
    pub fn seal(&mut self, slot: Slot) {
        self.arenas.iter_mut().for_each(|arena| arena.seal(slot));
    }

    /// The streams that freed memory waits for.
    pub fn streams_holding_memory(&self) -> Vec<Slot> {
        let has_holes = |class| self.arenas.iter().any(|arena| arena.fit.largest_hole(class).is_some());
        let has_lane = |&slot: &Slot| has_holes(lane(slot)) || has_holes(sealed(slot));
        let fences = self.pending.blocks.values().flat_map(|pending| pending.fences()).chain(self.launches());
        let mut slots: Vec<_> = (self.timelines.slots().filter(has_lane))
            .chain(fences.filter(|&fence| !self.timelines.has_passed(fence)).map(|fence| fence.slot))
            .collect();
        slots.sort_unstable();
        slots.dedup();
        slots
    }
}
