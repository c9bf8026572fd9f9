//! The queue of what observers and recordings are told. Events are collected under the heap's lock, in order, and
//! delivered outside it by one thread at a time.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::sync::{ThreadId, current_thread};
use crate::types::{DriverEvent, Event, Sink};

/// A recording is delivered in batches of this many events.
const BATCH: usize = 4096;

/// Threads stop for a slow sink once this many events wait, which bounds their memory.
const BACKLOG: usize = 16 * BATCH;

pub(crate) type Observer = Arc<dyn Fn(DriverEvent) + Send + Sync>;

/// Who is delivering events now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Deliverer {
    Nobody,
    /// So the caller is a sink or an observer.
    ThisThread,
    AnotherThread,
}

#[derive(Default)]
pub(crate) struct EventQueue {
    observers: Arc<[Observer]>,
    driver_events: Vec<DriverEvent>,
    is_recording: bool,
    /// Set until a new sink has had its first call.
    is_starting: bool,
    events: Vec<Event>,
    /// Taken out while a thread delivers.
    sink: Option<GuardedSink>,
    deliverer: Option<ThreadId>,
}

impl EventQueue {
    pub fn new(observers: Vec<Observer>) -> Self {
        Self { observers: observers.into(), ..Self::default() }
    }

    pub fn observe(&mut self, events: Vec<DriverEvent>) {
        if !self.observers.is_empty() {
            self.driver_events.extend(events);
        }
    }

    #[inline]
    pub fn is_recording(&self) -> bool {
        self.is_recording
    }

    pub fn record(&mut self, event: Event) {
        if self.is_recording {
            self.events.push(event);
        }
    }

    pub fn start_recording(&mut self, sink: Box<dyn Sink>) {
        self.sink = Some(GuardedSink { sink, outcome: Ok(()) });
        (self.is_recording, self.is_starting) = (true, true);
    }

    pub fn stop_recording(&mut self) {
        self.is_recording = false;
    }

    /// In a forked child: the recording and its file are the parent's, and the delivering thread is gone.
    pub fn disown(&mut self) {
        std::mem::forget(self.sink.take());
        self.events.clear();
        (self.is_recording, self.deliverer) = (false, None);
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        !self.driver_events.is_empty() || self.events.len() >= BATCH || self.is_starting
    }

    pub fn is_backlogged(&self) -> bool {
        self.events.len() > BACKLOG
    }

    pub fn deliverer(&self) -> Deliverer {
        match self.deliverer {
            None => Deliverer::Nobody,
            Some(thread) if thread == current_thread().id() => Deliverer::ThisThread,
            Some(_) => Deliverer::AnotherThread,
        }
    }

    /// Makes this thread the deliverer, until [`Self::end_delivery`].
    pub fn begin_delivery(&mut self) -> Delivery {
        self.deliverer = Some(current_thread().id());
        self.take()
    }

    /// Returns the last delivery if the recording was ended from inside this one.
    pub fn end_delivery(&mut self, delivered: Delivery) -> Option<Delivery> {
        (self.deliverer, self.sink) = (None, delivered.sink);
        (!self.is_recording && self.sink.is_some()).then(|| self.take())
    }

    /// Moves out all that waits, with those it is for.
    pub fn take(&mut self) -> Delivery {
        Delivery {
            observers: self.observers.clone(),
            driver_events: std::mem::take(&mut self.driver_events),
            events: std::mem::take(&mut self.events),
            is_first: std::mem::take(&mut self.is_starting),
            sink: self.sink.take(),
        }
    }
}

/// Events on their way, with those they are for.
pub(crate) struct Delivery {
    observers: Arc<[Observer]>,
    driver_events: Vec<DriverEvent>,
    events: Vec<Event>,
    is_first: bool,
    sink: Option<GuardedSink>,
}

impl Delivery {
    /// It may run inside a drop, so no panic gets out.
    pub fn make(&mut self) {
        for event in std::mem::take(&mut self.driver_events) {
            self.observers.iter().for_each(|observer| _ = catch_unwind(AssertUnwindSafe(|| observer(event))));
        }
        let events = std::mem::take(&mut self.events);
        if let Some(sink) = self.sink.as_mut().filter(|_| self.is_first || !events.is_empty()) {
            sink.call(|sink| sink.write(&events));
        }
    }

    /// Also finishes the sink, and returns its first error.
    pub fn make_last(mut self) -> io::Result<()> {
        self.make();
        self.sink.map_or(Ok(()), |mut sink| {
            sink.call(|sink| sink.finish());
            sink.outcome
        })
    }
}

/// A sink that is called until its first failure.
struct GuardedSink {
    sink: Box<dyn Sink>,
    outcome: io::Result<()>,
}

impl GuardedSink {
    fn call(&mut self, call: impl FnOnce(&mut dyn Sink) -> io::Result<()>) {
        if self.outcome.is_ok() {
            let outcome = catch_unwind(AssertUnwindSafe(|| call(&mut *self.sink)));
            self.outcome = outcome.unwrap_or_else(|_| Err(io::Error::other("the sink panicked")));
        }
    }
}
