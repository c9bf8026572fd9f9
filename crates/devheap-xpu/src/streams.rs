//! The streams and markers of one device, by handle.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};

use devheap_backend::internal::{ignore_poison, lock, retry_once};
use devheap_backend::{BackendError, MarkerHandle, Result, StreamHandle};

use crate::api::Pointer;
use crate::latch::Deadline;
use crate::marker::Marker;
use crate::runtime::Runtime;
use crate::stream::Stream;

/// The runtime reuses its pointers. These handles are never issued twice, so a stale one is an error.
#[derive(Debug, Default)]
struct Registry {
    last_handle: u64,
    streams: HashMap<StreamHandle, Arc<Stream>>,
    markers: HashMap<MarkerHandle, Arc<Marker>>,
    draining: Vec<Draining>,
    /// Adopted streams whose release failed. A drop cannot report that, so their owners may have destroyed them.
    disowned: HashSet<StreamHandle>,
}

impl Registry {
    fn next_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }
}

/// A released stream. The vendor does not say what destroying it would do to its work, so that ends first.
#[derive(Debug)]
struct Draining {
    stream: Arc<Stream>,
    last: Arc<Marker>,
}

#[derive(Debug)]
pub struct Streams {
    runtime: Arc<Runtime>,
    registry: Mutex<Registry>,
}

impl Streams {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { runtime, registry: Mutex::default() }
    }

    pub fn add(&self, make: impl FnOnce() -> Result<Stream>) -> Result<StreamHandle> {
        self.close_drained();
        // Outside the lock, which every question about a marker takes.
        let stream = Arc::new(make()?);
        let mut registry = self.registry()?;
        let handle = StreamHandle(registry.next_handle());
        registry.streams.insert(handle, stream);
        Ok(handle)
    }

    pub fn get(&self, stream: StreamHandle) -> Result<Arc<Stream>> {
        self.registry()?.streams.get(&stream).cloned().ok_or_else(|| unknown_handle("finding a stream"))
    }

    pub fn release(&self, handle: StreamHandle) -> Result<()> {
        let stream = self.get(handle)?;
        let last = stream.record_marker();
        let mut registry = self.registry()?;
        if last.is_err() && stream.is_adopted() {
            registry.disowned.insert(handle);
        }
        let last = last?;
        registry.streams.remove(&handle);
        registry.draining.push(Draining { stream, last });
        drop(registry);
        self.close_drained();
        Ok(())
    }

    pub fn record_marker(&self, stream: StreamHandle) -> Result<MarkerHandle> {
        let marker = self.get(stream)?.record_marker()?;
        let mut registry = self.registry()?;
        let handle = MarkerHandle(registry.next_handle());
        registry.markers.insert(handle, marker);
        Ok(handle)
    }

    pub fn marker(&self, marker: MarkerHandle) -> Result<Arc<Marker>> {
        self.registry()?.markers.get(&marker).cloned().ok_or_else(|| unknown_handle("finding a marker"))
    }

    pub fn release_marker(&self, marker: MarkerHandle) -> Result<()> {
        let marker = self.registry()?.markers.remove(&marker);
        marker.map(drop).ok_or_else(|| unknown_handle("releasing a marker"))
    }

    /// Waits until the work that is queued now has ended, on every stream and the default one, or for the deadline.
    pub fn wait_for_all(&self, deadline: Deadline) -> Result<()> {
        // Releasing the default stream at once leaves a marker on it, among the draining streams.
        // SAFETY: it always exists.
        self.release(self.add(|| Ok(unsafe { Stream::adopt(&self.runtime, Pointer::default()) }))?)?;
        let markers: Vec<_> = {
            // Under the lock, so that no stream is released, and then destroyed, on the way.
            let registry = self.registry()?;
            let live = registry.streams.iter().filter(|(handle, _)| !registry.disowned.contains(handle));
            let draining = registry.draining.iter().map(|draining| Ok(draining.last.clone()));
            live.map(|(_, stream)| stream.record_marker()).chain(draining).collect::<Result<_>>()?
        };
        markers.iter().try_for_each(|marker| marker.wait(deadline).map(drop))?;
        self.close_drained();
        Ok(())
    }

    /// Waits for all queued work and closes every stream. What cannot be proved idle leaks, and its waiter is
    /// not joined, since it may be stuck in a dead driver.
    pub fn close_all(&mut self) -> Result<()> {
        let registry = mem::take(ignore_poison(self.registry.get_mut()));
        if self.runtime.has_forked() {
            // The waiters do not exist here, and may have held their queues' locks.
            mem::forget(registry);
            return Err(BackendError::Forked);
        }
        let mut outcome = Ok(());
        let mut close = |stream: &Stream, waited: Result<()>| match waited {
            Ok(()) => stream.close(),
            Err(error) => outcome = Err(error),
        };
        for (handle, stream) in &registry.streams {
            if registry.disowned.contains(handle) {
                close(stream, Err(disowned()));
            } else {
                close(stream, retry_once(|| stream.synchronize()));
            }
        }
        for Draining { stream, last } in &registry.draining {
            close(stream, retry_once(|| last.wait(Deadline::NEVER)).map(drop));
        }
        outcome
    }

    fn close_drained(&self) {
        let Ok(mut registry) = self.registry() else { return };
        let is_drained = |draining: &mut Draining| draining.last.has_passed() == Ok(true);
        let drained: Vec<_> = registry.draining.extract_if(.., is_drained).collect();
        drop(registry);
        drained.iter().for_each(|drained| drained.stream.close());
    }

    fn registry(&self) -> Result<MutexGuard<'_, Registry>> {
        self.runtime.ensure_alive().map(|()| lock(&self.registry))
    }
}

fn disowned() -> BackendError {
    BackendError::Failed { call: "handing a stream back", reason: "its last marker was not recorded".into() }
}

fn unknown_handle(call: &'static str) -> BackendError {
    BackendError::Failed { call, reason: "the handle is not one of this device's".into() }
}
