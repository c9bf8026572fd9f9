//! When queued work ends.
//!
//! Only the first piece of work on a stream can end next. It is in `ready`, or in `waiting` behind another
//! stream, or in neither because its stream is stalled. So ending a piece costs O(log streams).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use devheap_backend::Priority;
use fastrand::Rng;

use crate::contents::Effect;
use crate::order::{Point, StreamId};

/// Ticks from queueing to ending, without reordering.
const LATENCY: u64 = 64;
/// With reordering, a stream's longest latency is a power of two up to this one.
const SLOWEST_PACE_LOG2: u32 = 8;
/// With more work than this queued, the next due ends early. A driver's queues are finite too.
const QUEUE_DEPTH: usize = 1 << 16;

#[derive(Debug)]
struct Work {
    operation: u64,
    due: u64,
    after: Option<Point>,
    effect: Option<Box<Effect>>,
}

#[derive(Debug)]
struct Queue {
    work: VecDeque<Work>,
    priority: Priority,
    longest_latency: u64,
    stalls: usize,
    released: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    due: u64,
    priority: Reverse<Priority>,
    operation: u64,
    stream: StreamId,
}

impl Queue {
    fn turn(&self, stream: StreamId) -> Option<Turn> {
        let first = self.work.front()?;
        Some(Turn { due: first.due, priority: Reverse(self.priority), operation: first.operation, stream })
    }
}

/// The methods that end work hand each effect to `run`, in the order of ending.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    pub now: u64,
    /// A released stream stays until its work has ended.
    queues: BTreeMap<StreamId, Queue>,
    ready: BTreeSet<Turn>,
    waiting: BTreeSet<(Point, StreamId)>,
    queued: usize,
    last_operation: u64,
    reorder: Option<Rng>,
}

impl Schedule {
    pub fn new(reorder_seed: Option<u64>) -> Self {
        Self { reorder: reorder_seed.map(Rng::with_seed), ..Self::default() }
    }

    pub fn add_stream(&mut self, stream: StreamId, priority: Priority) {
        let longest_latency =
            self.reorder.as_mut().map_or(LATENCY, |rng| 1 << rng.u32(1..=SLOWEST_PACE_LOG2));
        let queue = Queue { work: VecDeque::new(), priority, longest_latency, stalls: 0, released: false };
        self.queues.insert(stream, queue);
    }

    pub fn release_stream(&mut self, stream: StreamId) {
        self.queue(stream).released = true;
        self.place(stream);
    }

    pub fn stall(&mut self, stream: StreamId) {
        let queue = self.queue(stream);
        queue.stalls += 1;
        if let Some(turn) = queue.turn(stream) {
            self.ready.remove(&turn);
        }
    }

    pub fn resume(&mut self, stream: StreamId) {
        if let Some(queue) = self.queues.get_mut(&stream) {
            queue.stalls -= 1;
            self.place(stream);
        }
    }

    /// Queues a kernel, a copy or a marker.
    pub fn push(&mut self, stream: StreamId, effect: Option<Effect>) -> Point {
        let longest = self.queue(stream).longest_latency;
        let latency = self.reorder.as_mut().map_or(longest, |rng| rng.u64(1..=longest));
        self.append(stream, latency, None, effect.map(Box::new))
    }

    /// Queues a wait, which takes no time of its own.
    pub fn push_wait(&mut self, stream: StreamId, marker: Point) {
        self.append(stream, 0, Some(marker), None);
    }

    /// The point that covers all work queued on the stream so far.
    pub fn latest(&self, stream: StreamId) -> Point {
        Point { stream, operation: self.last_operation }
    }

    pub fn has_ended(&self, point: Point) -> bool {
        let first = self.queues.get(&point.stream).and_then(|queue| queue.work.front());
        first.is_none_or(|work| work.operation > point.operation)
    }

    /// Ends the work that is due by `tick` and is not held.
    pub fn end_due(&mut self, tick: u64, mut run: impl FnMut(Effect)) {
        while let Some(&turn) = self.ready.first()
            && (turn.due <= tick || self.queued > QUEUE_DEPTH)
        {
            self.end_first(turn.stream, &mut run);
        }
    }

    /// Ends `point` and what it waits for, and nothing else. Gives `false` if a stall is in the way.
    pub fn end_through(&mut self, point: Point, mut run: impl FnMut(Effect)) -> bool {
        let mut goals = vec![point];
        while let Some(&goal) = goals.last() {
            if self.has_ended(goal) {
                goals.pop();
            } else if self.queues[&goal.stream].stalls > 0 {
                return false;
            } else if let Some(marker) = self.blocker(goal.stream) {
                goals.push(marker);
            } else {
                self.end_first(goal.stream, &mut run);
            }
        }
        true
    }

    fn append(
        &mut self,
        stream: StreamId,
        latency: u64,
        after: Option<Point>,
        effect: Option<Box<Effect>>,
    ) -> Point {
        self.last_operation += 1;
        self.queued += 1;
        let work = Work { operation: self.last_operation, due: self.now + latency, after, effect };
        let queue = self.queue(stream);
        queue.work.push_back(work);
        if queue.work.len() == 1 {
            self.place(stream);
        }
        self.latest(stream)
    }

    fn end_first(&mut self, stream: StreamId, run: &mut impl FnMut(Effect)) {
        let queue = self.queue(stream);
        let (turn, work) = queue.turn(stream).zip(queue.work.pop_front()).expect("the stream has work");
        self.ready.remove(&turn);
        self.queued -= 1;
        if let Some(effect) = work.effect {
            run(*effect);
        }
        self.place(stream);

        let ended = Point { stream, operation: work.operation };
        while let Some(&(marker, waiter)) = self.waiting.range((ended, StreamId(0))..).next()
            && marker == ended
        {
            self.waiting.remove(&(marker, waiter));
            self.place(waiter);
        }
    }

    /// Files the stream's first piece of work where it belongs. Doing so twice does no harm.
    fn place(&mut self, stream: StreamId) {
        let queue = &self.queues[&stream];
        match (queue.turn(stream), self.blocker(stream)) {
            (None, _) if queue.released => drop(self.queues.remove(&stream)),
            (Some(_), Some(marker)) => drop(self.waiting.insert((marker, stream))),
            (Some(turn), None) if queue.stalls == 0 => drop(self.ready.insert(turn)),
            _ => {}
        }
    }

    /// The marker that the stream is waiting for now.
    fn blocker(&self, stream: StreamId) -> Option<Point> {
        self.queues[&stream].work.front()?.after.filter(|&marker| !self.has_ended(marker))
    }

    fn queue(&mut self, stream: StreamId) -> &mut Queue {
        self.queues.get_mut(&stream).expect("a stream that is live or has work has a queue")
    }
}
