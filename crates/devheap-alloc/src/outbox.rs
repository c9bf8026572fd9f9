//! What observers and recordings are told. Events are collected under the heap's lock, in order, and delivered
//! outside it by one thread at a time.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::heap::Shared;
use crate::lock::{Guard, ThreadId, current_thread};
use crate::state::State;
use crate::{Event, Sink};

/// A recording is delivered in batches of this many events.
const BATCH: usize = 4096;

/// Threads stop for a slow sink once this many events wait, which bounds their memory.
const BACKLOG: usize = 16 * BATCH;

/// Device memory that a heap took from its driver or gave back: one segment or page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverEvent {
    /// Memory was allocated.
    Allocated {
        /// How much.
        bytes: u64,
    },
    /// Memory was released.
    Released {
        /// How much.
        bytes: u64,
    },
}

pub(crate) type Observer = Arc<dyn Fn(DriverEvent) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Outbox {
    pub observers: Vec<Observer>,
    driver_events: Vec<DriverEvent>,
    pub is_recording: bool,
    /// Set until a new sink has had its first call.
    pub is_starting: bool,
    events: Vec<Event>,
    /// Taken out while a thread delivers.
    pub tape: Option<Tape>,
    deliverer: Option<ThreadId>,
}

/// A sink, until its first failure.
pub(crate) struct Tape {
    pub sink: Box<dyn Sink>,
    pub outcome: io::Result<()>,
}

impl Tape {
    pub fn run(&mut self, call: impl FnOnce(&mut dyn Sink) -> io::Result<()>) {
        if self.outcome.is_ok() {
            let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut *self.sink)));
            self.outcome = outcome.unwrap_or_else(|_| Err(io::Error::other("the sink panicked")));
        }
    }
}

impl Outbox {
    pub fn observe(&mut self, event: DriverEvent) {
        if !self.observers.is_empty() {
            self.driver_events.push(event);
        }
    }

    pub fn record(&mut self, event: Event) {
        if self.is_recording {
            self.events.push(event);
        }
    }

    pub fn is_due(&self) -> bool {
        !self.driver_events.is_empty() || self.events.len() >= BATCH || self.is_starting
    }

    pub fn is_being_delivered(&self) -> bool {
        self.deliverer.is_some()
    }

    pub fn is_delivered_by_this_thread(&self) -> bool {
        self.deliverer.is_some_and(|thread| thread == current_thread().id())
    }

    /// In a forked child: the recording and its file are the parent's, and the delivering thread is gone.
    pub fn disown(&mut self) {
        std::mem::forget(self.tape.take());
        self.events.clear();
        self.deliverer = None;
    }

    /// Moves out all that waits, with those it is for.
    pub fn take(&mut self) -> Delivery {
        Delivery {
            observers: self.observers.clone(),
            driver_events: std::mem::take(&mut self.driver_events),
            events: std::mem::take(&mut self.events),
            is_first: std::mem::take(&mut self.is_starting),
            tape: self.tape.take(),
        }
    }
}

pub(crate) struct Delivery {
    observers: Vec<Observer>,
    driver_events: Vec<DriverEvent>,
    events: Vec<Event>,
    is_first: bool,
    tape: Option<Tape>,
}

impl Delivery {
    /// It may run inside a drop, so no panic gets out.
    pub fn make(mut self) -> Option<Tape> {
        for &event in &self.driver_events {
            self.observers.iter().for_each(|observer| _ = catch_unwind(AssertUnwindSafe(|| observer(event))));
        }
        if let Some(tape) = self.tape.as_mut().filter(|_| self.is_first || !self.events.is_empty()) {
            tape.run(|sink| sink.write(&self.events));
        }
        self.tape
    }

    /// Also finishes the sink, and returns its first error.
    pub fn make_last(self) -> io::Result<()> {
        self.make().map_or(Ok(()), |mut tape| {
            tape.run(|sink| sink.finish());
            tape.outcome
        })
    }
}

impl Shared {
    /// Unlocks, and then tells observers, recordings and the log what has happened.
    pub fn unlock_and_deliver<'a>(&'a self, mut state: Guard<'a, State>) {
        while state.outbox.is_due() && !state.outbox.is_delivered_by_this_thread() {
            if !state.outbox.is_being_delivered() {
                state.outbox.deliverer = Some(current_thread().id());
                let delivery = state.outbox.take();
                drop(state);
                let tape = delivery.make();
                state = self.lock_unforked();
                state.outbox.deliverer = None;
                if state.outbox.is_recording {
                    state.outbox.tape = tape;
                } else if tape.is_some() {
                    // The recording was ended from inside this delivery.
                    let rest = Delivery { tape, ..state.outbox.take() };
                    drop(state);
                    _ = rest.make_last();
                    state = self.lock_unforked();
                }
            } else if state.outbox.events.len() > BACKLOG {
                state = self.pause(state);
            } else {
                break;
            }
        }
        drop(state);
        self.driver.report();
    }

    /// Gives another thread's delivery time to end.
    pub fn pause<'a>(&'a self, state: Guard<'a, State>) -> Guard<'a, State> {
        drop(state);
        std::thread::sleep(Duration::from_micros(200));
        self.lock_unforked()
    }
}
