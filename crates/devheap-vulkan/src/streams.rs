//! Streams and their markers.
//!
//! A stream's semaphore lives as long as the device, and a released stream that has run dry is lent again with
//! its values still rising. So a marker is just a stream's number and a value, and owns nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use devheap_backend::internal::lock;
use devheap_backend::{BackendError, MarkerHandle, Priority, Result, StreamHandle};

use crate::Queue;
use crate::context::Context;
use crate::queue::Roles;
use crate::staging::Staging;
use crate::table::unknown_handle;
use crate::timeline::Timeline;

/// A marker's low bits. A million submissions a second take eight years to fill them.
const VALUE_BITS: u32 = 48;

pub(crate) struct Stream {
    pub number: u64,
    pub timeline: Timeline,
    /// Its own, so that it never waits for another stream's turn. The lock is held while it waits.
    pub staging: Mutex<Option<Staging>>,
    queue: usize,
    /// Written under the lock of the list.
    is_lent: AtomicBool,
}

impl Stream {
    pub fn marker(&self) -> MarkerHandle {
        MarkerHandle(self.number << VALUE_BITS | self.timeline.submitted())
    }
}

pub(crate) struct Streams {
    context: Arc<Context>,
    pub queues: Vec<Queue>,
    roles: Roles,
    all: Mutex<Vec<Arc<Stream>>>,
}

impl Streams {
    pub fn new(context: Arc<Context>, queues: Vec<Queue>, roles: Roles) -> Self {
        Self { context, queues, roles, all: Mutex::default() }
    }

    pub fn have_priorities(&self) -> bool {
        self.roles
            .streams
            .windows(2)
            .any(|pair| self.queues[pair[0]].priority != self.queues[pair[1]].priority)
    }

    pub fn create(&self, priority: Priority) -> Result<StreamHandle> {
        self.context.ensure_alive()?;
        let mut all = lock(&self.all);
        let lent = || all.iter().filter(|stream| stream.is_lent.load(Ordering::Relaxed));
        let load = |queue| lent().filter(|stream| stream.queue == queue).count();
        let queue =
            self.roles.place(&self.queues, priority, load).ok_or(BackendError::Unsupported("compute"))?;
        self.lend(&mut all, queue)
    }

    pub fn create_on(&self, queue: usize) -> Result<StreamHandle> {
        self.context.ensure_alive()?;
        if !self.roles.copying.contains(&queue) {
            let reason =
                format!("queue {queue} is not among those that carry streams, {:?}", self.roles.copying);
            return Err(BackendError::Failed { call: "creating a stream", reason });
        }
        self.lend(&mut lock(&self.all), queue)
    }

    fn lend(&self, all: &mut Vec<Arc<Stream>>, queue: usize) -> Result<StreamHandle> {
        for stream in
            all.iter().filter(|stream| stream.queue == queue && !stream.is_lent.load(Ordering::Relaxed))
        {
            if stream.timeline.has_reached(stream.timeline.submitted())? {
                stream.is_lent.store(true, Ordering::Relaxed);
                return Ok(StreamHandle(stream.number));
            }
        }
        let number = all.len() as u64;
        if number >> (u64::BITS - VALUE_BITS) != 0 {
            return Err(BackendError::OutOfMemory);
        }
        let timeline = Timeline::new(self.context.clone(), self.queues[queue].clone())?;
        all.push(Arc::new(Stream {
            number,
            timeline,
            staging: Mutex::default(),
            queue,
            is_lent: true.into(),
        }));
        Ok(StreamHandle(number))
    }

    pub fn release(&self, stream: &Stream) -> Result<()> {
        // Staging that is still in use stays for the stream's next user.
        if stream.timeline.has_reached(stream.timeline.submitted())? {
            *lock(&stream.staging) = None;
        }
        let _all = lock(&self.all);
        stream.is_lent.store(false, Ordering::Relaxed);
        Ok(())
    }

    pub fn get(&self, StreamHandle(number): StreamHandle) -> Result<Arc<Stream>> {
        self.context.ensure_alive()?;
        let index = usize::try_from(number).unwrap_or(usize::MAX);
        lock(&self.all).get(index).cloned().ok_or_else(|| unknown_handle(number))
    }

    pub fn resolve(&self, MarkerHandle(marker): MarkerHandle) -> Result<(Arc<Stream>, u64)> {
        Ok((self.get(StreamHandle(marker >> VALUE_BITS))?, marker & ((1 << VALUE_BITS) - 1)))
    }

    pub fn drain(&self) -> Result<()> {
        lock(&self.all)
            .iter()
            .try_for_each(|stream| stream.timeline.wait(stream.timeline.submitted(), None).map(drop))
    }
}
