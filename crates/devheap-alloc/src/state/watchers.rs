//! Those who must hear of every free or allocation. While there are any, no stream is quiet, so the warm path
//! itself needs to know nothing of them.

use super::State;
use super::lease::event_id;
use crate::Event;
use crate::lock::current_thread;

impl State {
    /// Works out anew which streams may take the warm path, and which may be asked about.
    pub fn refresh_timelines(&mut self) {
        let is_watched = self.outbox.is_recording
            || !self.waiters.is_empty()
            || self.reclaimers.are_busy()
            || self.learner.is_watching()
            || self.settings.idle_limit.is_some();
        self.timelines.refresh(is_watched);
    }

    /// Has this thread woken by the next free. It is not lost if that comes before the thread parks.
    pub fn start_waiting(&mut self) {
        self.waiters.push(current_thread());
        self.refresh_timelines();
    }

    pub fn stop_waiting(&mut self) {
        self.waiters.retain(|thread| thread.id() != current_thread().id());
        self.refresh_timelines();
    }

    pub fn wake_waiters(&self) {
        self.waiters.iter().for_each(|thread| thread.unpark());
    }

    pub fn start_recording(&mut self) {
        self.outbox.is_recording = true;
        let mut live: Vec<_> = self.live_blocks().collect();
        live.sort_by_key(|(arena, block)| (*arena, block.range, block.offset));
        for (arena, block) in live {
            self.outbox.record(Event::Alloc { id: event_id(arena, block.id), size: block.size, stream: 0 });
        }
        self.refresh_timelines();
    }

    pub fn stop_recording(&mut self) {
        self.outbox.is_recording = false;
        self.refresh_timelines();
    }
}
