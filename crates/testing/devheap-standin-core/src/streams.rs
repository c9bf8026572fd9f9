//! Queues of work, and the order between them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::Work;

/// A stream's identity. Unlike its handle, it is never reissued.
pub type StreamId = usize;

/// A set of work: for each stream, its first so many pieces.
#[derive(Debug, Clone, Default)]
pub struct Clock(BTreeMap<StreamId, u64>);

impl Clock {
    /// Adds the first `count` pieces of `stream`.
    pub fn include(&mut self, stream: StreamId, count: u64) {
        let known = self.0.entry(stream).or_default();
        *known = count.max(*known);
    }

    /// Adds everything in `other`.
    pub fn join(&mut self, other: &Clock) {
        other.0.iter().for_each(|(&stream, &count)| self.include(stream, count));
    }

    /// How many pieces of `stream` the set holds.
    pub fn count(&self, stream: StreamId) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }
}

#[derive(Debug)]
pub(crate) struct Queued {
    pub(crate) work: Work,
    pub(crate) after: Clock,
    pub(crate) not_before: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Stream {
    pub(crate) device: usize,
    pub(crate) queue: VecDeque<Queued>,
    pub(crate) has_worker: bool,
    /// Everything that the next piece of work is ordered after.
    tail: Clock,
    queued: u64,
    pub(crate) finished: u64,
    /// How many pieces the host has been told are finished.
    told: u64,
}

/// Every stream that was ever created: a destroyed one still finishes its work.
#[derive(Debug, Default)]
pub struct Streams {
    pub(crate) all: Vec<Stream>,
    /// Streams that got work during the current call.
    pub(crate) woken: Vec<StreamId>,
}

impl Streams {
    /// Creates an idle stream.
    pub fn create(&mut self, device: usize) -> StreamId {
        self.all.push(Stream { device, ..Stream::default() });
        self.all.len() - 1
    }

    /// The device that runs `stream`.
    pub fn device(&self, stream: StreamId) -> usize {
        self.all[stream].device
    }

    /// What an event recorded on `stream` now would stand for.
    pub fn tail(&self, stream: StreamId) -> Clock {
        self.all[stream].tail.clone()
    }

    /// All the work that `device` has been given and has not finished.
    pub fn unfinished_on(&self, device: usize) -> Clock {
        let busy =
            self.all.iter().enumerate().filter(|(_, it)| it.device == device && it.finished < it.queued);
        Clock(busy.map(|(id, stream)| (id, stream.queued)).collect())
    }

    /// Makes later work on `stream` wait for `earlier`.
    pub fn order(&mut self, stream: StreamId, earlier: &Clock) {
        let mut tail = std::mem::take(&mut self.all[stream].tail);
        tail.join(earlier);
        tail.0.retain(|&other, count| self.all[other].told < *count);
        self.all[stream].tail = tail;
    }

    /// Queues `work`, and returns how many pieces the stream has had with it.
    pub(crate) fn push(&mut self, id: StreamId, work: Work, not_before: Instant) -> u64 {
        self.woken.push(id);
        let stream = &mut self.all[id];
        stream.queue.push_back(Queued { work, after: stream.tail.clone(), not_before });
        stream.queued += 1;
        stream.tail.include(id, stream.queued);
        stream.queued
    }

    /// Whether `work` has ended. Asking tells the host nothing.
    pub fn has_finished(&self, work: &Clock) -> bool {
        work.0.iter().all(|(&stream, &count)| self.all[stream].finished >= count)
    }

    /// Whether `work` has ended, as an answer to the host, which may rely on it from now on.
    pub fn report(&mut self, work: &Clock) -> bool {
        let finished = self.has_finished(work);
        if finished {
            work.0
                .iter()
                .for_each(|(&stream, &count)| self.all[stream].told = self.all[stream].told.max(count));
        }
        finished
    }

    /// Checks that each of `uses` is in `ordered_before`, or that the host has been told of its end.
    pub fn check_ended(&self, uses: &Clock, ordered_before: &Clock, address: u64) -> Result<(), String> {
        let is_open = |&(&stream, &count): &(&StreamId, &u64)| {
            self.all[stream].told.max(ordered_before.count(stream)) < count
        };
        match uses.0.iter().find(is_open) {
            Some((stream, _)) => Err(format!(
                "{address:#x} is released under queued work: the host was never told that its use on stream {stream} has ended"
            )),
            None => Ok(()),
        }
    }
}
