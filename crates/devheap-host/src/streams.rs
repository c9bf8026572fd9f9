use std::collections::HashMap;
use std::convert::Infallible;
use std::mem;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, select, unbounded};
use devheap_backend::internal::lock;
use devheap_backend::{BackendError, ForkWatch, MarkerHandle, Result, StreamHandle, TimestampHandle};

use crate::timeline::Marker;
use crate::{address_limit, os, unknown_handle};

/// What Rust gives a thread unless `RUST_MIN_STACK` says otherwise.
const USUAL_STACK_SIZE: u64 = 2 << 20;

pub type Job = Box<dyn FnOnce() + Send>;

/// Keeps a stream from going on, until it is released or dropped. See [`HostDevice::hold`].
///
/// [`HostDevice::hold`]: crate::HostDevice::hold
#[derive(Debug)]
#[must_use = "the stream goes on as soon as this is dropped"]
pub struct Hold {
    _until_dropped: Sender<Infallible>,
}

impl Hold {
    /// Lets the stream go on.
    pub fn release(self) {}
}

#[derive(Debug)]
struct Stream {
    queue: Sender<Job>,
    /// The point behind the last queued job.
    end: Marker,
    thread: JoinHandle<()>,
}

#[derive(Clone, Debug)]
struct Timestamp {
    reading: Arc<OnceLock<Instant>>,
    /// The point behind the job that takes the reading.
    taken: Marker,
}

/// Handles are never issued twice, so that a stale one is an error.
#[derive(Debug, Default)]
struct Registry {
    last_handle: u64,
    streams: HashMap<StreamHandle, Stream>,
    markers: HashMap<MarkerHandle, Marker>,
    timestamps: HashMap<TimestampHandle, Timestamp>,
    /// The threads of released streams, which end when their queues run dry.
    draining: Vec<JoinHandle<()>>,
}

impl Registry {
    fn next_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    /// Whether the caller is a kernel, on a live stream or a released one.
    fn owns_current_thread(&self) -> bool {
        let current = thread::current().id();
        let mut threads = self.streams.values().map(|stream| &stream.thread).chain(&self.draining);
        threads.any(|thread| thread.thread().id() == current)
    }
}

/// The streams, markers and timestamps of one device. Dropping it lets all queued work run, and waits for it.
#[derive(Debug)]
pub struct Streams {
    registry: Mutex<Registry>,
    fork: ForkWatch,
    /// Dropping this disconnects `closed`, which ends every hold.
    open: Option<Sender<Infallible>>,
    closed: Receiver<Infallible>,
}

impl Streams {
    pub fn new() -> Self {
        let (open, closed) = bounded(0);
        Self { fork: ForkWatch::new(), registry: Mutex::default(), open: Some(open), closed }
    }

    /// Starts a thread that passes each queued job to `run`, which must not unwind.
    pub fn create(&self, run: impl Fn(Job) + Send + 'static) -> Result<StreamHandle> {
        const CALL: &str = "starting a stream's thread";
        // A thread that starts with too few addresses left aborts the process.
        if let Some(limit) = address_limit::exceeded_by(USUAL_STACK_SIZE) {
            return Err(BackendError::Failed { call: CALL, reason: limit.to_string() });
        }
        let (queue, jobs) = unbounded();
        let end = Marker::default();
        let timeline = Arc::clone(&end.timeline);
        let work = move || {
            for job in jobs {
                run(job);
                timeline.advance();
            }
        };
        let thread = thread::Builder::new().name("devheap-stream".into()).spawn(work);
        let thread = thread.map_err(|error| os::error(CALL, error))?;

        let mut registry = lock(&self.registry);
        let handle = StreamHandle(registry.next_handle());
        registry.streams.insert(handle, Stream { queue, end, thread });
        Ok(handle)
    }

    pub fn release(&self, stream: StreamHandle) -> Result<()> {
        let mut registry = lock(&self.registry);
        let stream = registry.streams.remove(&stream).ok_or_else(|| unknown_handle("release_stream"))?;
        registry.draining.retain(|thread| !thread.is_finished());
        registry.draining.push(stream.thread);
        Ok(())
    }

    pub fn queue(&self, stream: StreamHandle, job: Job) -> Result<()> {
        self.append(stream, job, |_| ())
    }

    /// Queues a job, and shows `then` the point behind it.
    fn append<T>(&self, stream: StreamHandle, job: Job, then: impl FnOnce(&Marker) -> T) -> Result<T> {
        // The tick and the place in the queue are taken under one lock, so that they agree.
        let mut registry = lock(&self.registry);
        let stream = registry.streams.get_mut(&stream).ok_or_else(|| unknown_handle("queueing work"))?;
        stream.queue.send(job).expect("a stream's thread outlives its queue");
        stream.end.tick += 1;
        Ok(then(&stream.end))
    }

    pub fn hold(&self, stream: StreamHandle) -> Result<Hold> {
        let (hold, released) = bounded(0);
        let closed = self.closed.clone();
        self.queue(stream, Box::new(move || select! { recv(released) -> _ => {}, recv(closed) -> _ => {} }))?;
        Ok(Hold { _until_dropped: hold })
    }

    /// The point behind all that is queued on the stream now.
    pub fn end_of(&self, stream: StreamHandle) -> Result<Marker> {
        let end = lock(&self.registry).streams.get(&stream).map(|stream| stream.end.clone());
        end.ok_or_else(|| unknown_handle("finding a stream"))
    }

    pub fn record_marker(&self, stream: StreamHandle) -> Result<MarkerHandle> {
        let marker = self.end_of(stream)?;
        let mut registry = lock(&self.registry);
        let handle = MarkerHandle(registry.next_handle());
        registry.markers.insert(handle, marker);
        Ok(handle)
    }

    pub fn marker(&self, marker: MarkerHandle) -> Result<Marker> {
        lock(&self.registry).markers.get(&marker).cloned().ok_or_else(|| unknown_handle("finding a marker"))
    }

    /// Blocks the caller, unless it is a kernel: any stream may be waiting for that kernel to end.
    pub fn wait(&self, call: &'static str, marker: &Marker, timeout: Option<Duration>) -> Result<bool> {
        let would_block = timeout != Some(Duration::ZERO) && !marker.has_passed();
        if would_block && lock(&self.registry).owns_current_thread() {
            let reason = "a kernel cannot wait for pending work, which may be queued behind that kernel";
            return Err(BackendError::Failed { call, reason: reason.into() });
        }
        Ok(marker.wait(timeout))
    }

    pub fn release_marker(&self, marker: MarkerHandle) -> Result<()> {
        lock(&self.registry).markers.remove(&marker).map(drop).ok_or_else(|| unknown_handle("release_marker"))
    }

    pub fn record_timestamp(&self, stream: StreamHandle) -> Result<TimestampHandle> {
        let reading = Arc::new(OnceLock::new());
        let slot = Arc::clone(&reading);
        let taken = self.append(stream, Box::new(move || _ = slot.set(Instant::now())), Marker::clone)?;
        let mut registry = lock(&self.registry);
        let handle = TimestampHandle(registry.next_handle());
        registry.timestamps.insert(handle, Timestamp { reading, taken });
        Ok(handle)
    }

    /// Waits for a timestamp. It has no reading if its job was skipped.
    pub fn reading(&self, timestamp: TimestampHandle) -> Result<Option<Instant>> {
        let timestamp = lock(&self.registry).timestamps.get(&timestamp).cloned();
        let Timestamp { reading, taken } = timestamp.ok_or_else(|| unknown_handle("elapsed"))?;
        self.wait("elapsed", &taken, None)?;
        Ok(reading.get().copied())
    }

    pub fn release_timestamp(&self, timestamp: TimestampHandle) -> Result<()> {
        let released = lock(&self.registry).timestamps.remove(&timestamp);
        released.map(drop).ok_or_else(|| unknown_handle("release_timestamp"))
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        if self.fork.has_forked() {
            // The threads are the parent's, and so are any locks inside the channels.
            return mem::forget((self.open.take(), mem::take(&mut self.registry)));
        }
        self.open = None;
        let registry = mem::take(&mut *lock(&self.registry));
        let is_kernel = registry.owns_current_thread();
        let Registry { streams, draining: mut threads, .. } = registry;
        threads.extend(streams.into_values().map(|stream| stream.thread));
        // A kernel may own the last reference to its device. It cannot wait for its own stream, nor
        // for another that may be waiting for it, so then the threads end on their own.
        if !is_kernel {
            threads.into_iter().for_each(|thread| _ = thread.join());
        }
    }
}
