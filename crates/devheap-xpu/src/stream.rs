//! One stream: the device's queue, and the blocking copies that take their place in it from the host.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use devheap_backend::Result;
use devheap_backend::internal::lock;

use crate::api::Pointer;
use crate::latch::{Deadline, Latch};
use crate::marker::Marker;
use crate::runtime::{Runtime, call, clean_up};
use crate::waiter::Waiter;

#[derive(Debug)]
pub struct Stream {
    runtime: Arc<Runtime>,
    raw: Pointer,
    is_adopted: bool,
    /// Never held while blocking, since recording a marker takes it.
    tail: Mutex<Tail>,
}

/// What the stream has been given and may not have finished.
#[derive(Debug, Default)]
struct Tail {
    /// Blocking copies that later work comes after: its own, and those behind markers that it waits for.
    copies: Vec<Arc<Latch>>,
    /// With an event query: markers in order, kept so that no event is destroyed before it has passed.
    markers: VecDeque<Arc<Marker>>,
    /// Without one: the thread that keeps them instead, from the first marker on.
    waiter: Option<Waiter>,
}

impl Tail {
    fn running_copies(&mut self) -> &mut Vec<Arc<Latch>> {
        self.copies.retain(|copy| !copy.is_open());
        &mut self.copies
    }
}

impl Stream {
    pub fn create(runtime: &Arc<Runtime>) -> Result<Self> {
        let mut raw = Pointer::default();
        // SAFETY: it writes one pointer.
        unsafe { call!(runtime, xpu_stream_create(&mut raw)) }?;
        Ok(Self { runtime: runtime.clone(), raw, is_adopted: false, tail: Mutex::default() })
    }

    /// # Safety
    ///
    /// The stream is this device's, and lives as long as anything but [`Self::close`] is called.
    pub unsafe fn adopt(runtime: &Arc<Runtime>, raw: Pointer) -> Self {
        Self { runtime: runtime.clone(), raw, is_adopted: true, tail: Mutex::default() }
    }

    pub fn raw(&self) -> Pointer {
        self.raw
    }

    pub fn is_adopted(&self) -> bool {
        self.is_adopted
    }

    pub fn record_marker(&self) -> Result<Arc<Marker>> {
        let tail = &mut *lock(&self.tail);
        if self.runtime.api().xpu_event_query.is_none() && tail.waiter.is_none() {
            tail.waiter = Some(Waiter::start(self.runtime.clone())?);
        }
        while tail.markers.front().is_some_and(|oldest| oldest.has_passed() == Ok(true)) {
            tail.markers.pop_front();
        }
        let marker = Arc::new(self.mark(tail)?);
        match &tail.waiter {
            Some(waiter) => waiter.watch(marker.clone()),
            None => tail.markers.push_back(marker.clone()),
        }
        Ok(marker)
    }

    pub fn wait_for(&self, marker: &Marker) -> Result<()> {
        let mut tail = lock(&self.tail);
        // SAFETY: both are alive, and the event has been recorded.
        unsafe { call!(self.runtime, xpu_stream_wait_event(self.raw, marker.event())) }?;
        let copies = tail.running_copies();
        for copy in marker.copies() {
            if !copies.iter().any(|known| Arc::ptr_eq(known, copy)) {
                copies.push(copy.clone());
            }
        }
        Ok(())
    }

    pub fn synchronize(&self) -> Result<()> {
        let copies = lock(&self.tail).running_copies().clone();
        copies.iter().for_each(|copy| _ = copy.wait(Deadline::NEVER));
        // SAFETY: the stream is alive.
        self.runtime.wait("xpu_wait", |api| unsafe { (api.xpu_wait)(self.raw) })
    }

    /// Whether a copy that was queued now would overtake a blocking one.
    pub fn has_running_copies(&self) -> bool {
        !lock(&self.tail).running_copies().is_empty()
    }

    /// Runs a blocking copy after all that the stream has been given, and ahead of later copies and markers.
    pub fn in_turn(&self, copy: impl FnOnce() -> Result<()>) -> Result<()> {
        let ended = Arc::new(Latch::default());
        // Not `xpu_wait`, which could also wait for what other threads queue meanwhile.
        let turn = {
            let tail = &mut *lock(&self.tail);
            let turn = self.mark(tail)?;
            tail.copies.push(ended.clone());
            turn
        };
        let copied = turn.wait(Deadline::NEVER).and_then(|_| copy());
        ended.open();
        copied
    }

    /// Ends the waiter, and destroys the stream if it is ours. Its work must have ended.
    pub fn close(&self) {
        let waiter = lock(&self.tail).waiter.take();
        if let Some(waiter) = waiter {
            waiter.finish();
        }
        if !self.is_adopted {
            // SAFETY: it is idle, and `Streams` closes a stream once, after its last use.
            let destroy = || unsafe { call!(self.runtime, xpu_stream_destroy(self.raw)) };
            clean_up("destroy an XPU stream", destroy);
        }
    }

    fn mark(&self, tail: &mut Tail) -> Result<Marker> {
        // SAFETY: the stream is alive.
        unsafe { Marker::record(&self.runtime, self.raw, tail.running_copies().clone()) }
    }
}
