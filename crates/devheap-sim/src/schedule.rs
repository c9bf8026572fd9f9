//! When queued work ends.
//!
//! Only the first piece of work on a stream can end next. It is in `ready`, or in `waiting` behind another
//! stream, or in line for the link, or in none of them because its stream is stalled. So ending a piece
//! costs O(log streams).
//!
//! Work is due a latency after it was queued. In timed mode it is due its cost after it started, and pieces
//! end strictly in the order of time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::num::NonZeroU64;

use devheap_backend::Priority;
use fastrand::Rng;

use crate::contents::Effect;
use crate::link::{Cost, Direction, Lane};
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
    /// In timed mode, `None` until the work starts.
    due: Option<u64>,
    cost: Cost,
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
        Some(Turn { due: first.due?, priority: Reverse(self.priority), operation: first.operation, stream })
    }
}

/// The methods that end work hand each effect to `run`, in the order of ending.
#[derive(Debug, Default)]
pub(crate) struct Schedule {
    /// The tick at which each live timestamp was taken, by its operation.
    pub readings: HashMap<u64, Option<u64>>,
    now: u64,
    /// A released stream stays until its work has ended.
    queues: BTreeMap<StreamId, Queue>,
    ready: BTreeSet<Turn>,
    waiting: BTreeSet<(Point, StreamId)>,
    /// By [`Direction`].
    lanes: [Lane; 2],
    queued: usize,
    last_operation: u64,
    reorder: Option<Rng>,
    /// Set in timed mode.
    link_speed: Option<NonZeroU64>,
}

impl Schedule {
    pub fn new(reorder_seed: Option<u64>, link_speed: Option<NonZeroU64>) -> Self {
        Self { reorder: reorder_seed.map(Rng::with_seed), link_speed, ..Self::default() }
    }

    pub fn now(&self) -> u64 {
        self.now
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
        self.queue(stream).stalls += 1;
        self.withdraw(stream);
        if self.is_timed()
            && let Some(first) = self.queue(stream).work.front_mut()
        {
            first.due = None;
        }
    }

    pub fn resume(&mut self, stream: StreamId) {
        if let Some(queue) = self.queues.get_mut(&stream) {
            queue.stalls -= 1;
            self.place(stream);
        }
    }

    /// Queues a kernel, a copy or a marker.
    pub fn push(&mut self, stream: StreamId, cost: Cost, effect: Option<Effect>) -> Point {
        let longest = self.queue(stream).longest_latency;
        let latency = self.reorder.as_mut().map_or(longest, |rng| rng.u64(1..=longest));
        self.append(stream, latency, cost, None, effect.map(Box::new))
    }

    pub fn push_timestamp(&mut self, stream: StreamId) -> Point {
        let point = self.push(stream, Cost::NOTHING, None);
        self.readings.insert(point.operation, None);
        point
    }

    /// Queues a wait, which takes no time of its own.
    pub fn push_wait(&mut self, stream: StreamId, marker: Point) {
        self.append(stream, 0, Cost::NOTHING, Some(marker), None);
    }

    /// The point that covers all work queued on the stream so far.
    pub fn latest(&self, stream: StreamId) -> Point {
        Point { stream, operation: self.last_operation }
    }

    pub fn has_ended(&self, point: Point) -> bool {
        let first = self.queues.get(&point.stream).and_then(|queue| queue.work.front());
        first.is_none_or(|work| work.operation > point.operation)
    }

    /// Lets time pass, and ends the work that falls due and is not held.
    pub fn pass(&mut self, ticks: u64, mut run: impl FnMut(Effect)) {
        let until = self.now.saturating_add(ticks);
        while let Some(turn) = self.next_turn((self.queued <= QUEUE_DEPTH).then(|| until.max(self.now))) {
            self.now = self.now.max(turn.due.min(until));
            self.end_first(turn.stream, &mut run);
        }
        self.now = self.now.max(until);
    }

    /// Ends all work that is not held.
    pub fn drain(&mut self, mut run: impl FnMut(Effect)) {
        while let Some(turn) = self.next_turn(None) {
            self.end_first(turn.stream, &mut run);
        }
    }

    /// Ends `point` and what it waits for, unless a stall is in the way. Nothing else ends, but for what
    /// ends no later in timed mode.
    pub fn end_through(&mut self, point: Point, mut run: impl FnMut(Effect)) {
        if self.is_timed() {
            while !self.has_ended(point)
                && let Some(turn) = self.next_turn(None)
            {
                self.end_first(turn.stream, &mut run);
            }
            return self.pass(0, run);
        }
        let mut goals = vec![point];
        while let Some(&goal) = goals.last() {
            if self.has_ended(goal) {
                goals.pop();
            } else if self.queues[&goal.stream].stalls > 0 {
                return;
            } else if let Some(marker) = self.blocker(goal.stream) {
                goals.push(marker);
            } else {
                self.end_first(goal.stream, &mut run);
            }
        }
    }

    fn is_timed(&self) -> bool {
        self.link_speed.is_some()
    }

    /// The work that ends next, if it does so by `limit`.
    fn next_turn(&mut self, limit: Option<u64>) -> Option<Turn> {
        // The link is given out only as time moves on, so that every copy of this instant competes for it.
        let is_settled = || self.ready.first().is_none_or(|turn| turn.due > self.now);
        if self.is_timed() && limit.is_none_or(|limit| limit > self.now) && is_settled() {
            for direction in [Direction::Up, Direction::Down] {
                if let Some(stream) = self.lanes[direction as usize].grant() {
                    self.start(stream);
                }
            }
        }
        self.ready.first().copied().filter(|turn| limit.is_none_or(|limit| turn.due <= limit))
    }

    fn append(
        &mut self,
        stream: StreamId,
        latency: u64,
        cost: Cost,
        after: Option<Point>,
        effect: Option<Box<Effect>>,
    ) -> Point {
        self.last_operation += 1;
        self.queued += 1;
        let due = (!self.is_timed()).then(|| self.now + latency);
        let work = Work { operation: self.last_operation, due, cost, after, effect };
        let queue = self.queue(stream);
        queue.work.push_back(work);
        if queue.work.len() == 1 {
            self.place(stream);
        }
        self.latest(stream)
    }

    fn end_first(&mut self, stream: StreamId, run: &mut impl FnMut(Effect)) {
        self.withdraw(stream);
        let work = self.queue(stream).work.pop_front().expect("the stream has work");
        self.queued -= 1;
        if self.is_timed() {
            self.now = work.due.expect("only work that has started ends");
        }
        if let Some(reading) = self.readings.get_mut(&work.operation) {
            *reading = Some(self.now);
        }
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
        match (queue.work.front(), self.blocker(stream)) {
            (None, _) if queue.released => drop(self.queues.remove(&stream)),
            (Some(_), Some(marker)) => drop(self.waiting.insert((marker, stream))),
            (Some(first), None) if queue.stalls == 0 => match (queue.turn(stream), first.cost.direction()) {
                (Some(turn), _) => drop(self.ready.insert(turn)),
                (None, None) => self.start(stream),
                (None, Some(direction)) => {
                    let copy = Point { stream, operation: first.operation };
                    self.lanes[direction as usize].join(copy, queue.priority);
                }
            },
            _ => {}
        }
    }

    /// Starts the stream's first piece of work now.
    fn start(&mut self, stream: StreamId) {
        let (now, link_speed) = (self.now, self.link_speed.expect("only timed work has a start"));
        let first = self.queue(stream).work.front_mut().expect("the stream has work");
        first.due = Some(now.saturating_add(first.cost.nanos(link_speed)));
        self.place(stream);
    }

    /// Takes the stream's first piece of work out of `ready` and off the link.
    fn withdraw(&mut self, stream: StreamId) {
        let queue = &self.queues[&stream];
        if let Some(turn) = queue.turn(stream) {
            self.ready.remove(&turn);
        }
        if let Some(first) = queue.work.front()
            && let Some(direction) = first.cost.direction()
        {
            let copy = Point { stream, operation: first.operation };
            self.lanes[direction as usize].leave(copy, queue.priority);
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
