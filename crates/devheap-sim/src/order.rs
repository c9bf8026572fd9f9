//! Happens-before, by vector clocks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use devheap_backend::StreamHandle;

/// A stream's own name, which unlike its handle is never issued again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId(pub u64);

/// A stream's work up to and including one operation. Operations are numbered across all streams, from
/// 1, in the order in which they were queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Point {
    pub stream: StreamId,
    pub operation: u64,
}

/// The last operation of each other stream that has been waited for, directly or not. What the host
/// knows to have ended may be left out, which keeps clocks as short as the list of busy streams.
type Clock = BTreeMap<StreamId, u64>;

/// A point, and everything that must end before it can. This is what a marker stands for.
#[derive(Clone, Debug)]
pub(crate) struct Past {
    pub point: Point,
    waited_for: Arc<Clock>,
}

impl Past {
    fn points(&self) -> impl Iterator<Item = Point> {
        let others = self.waited_for.iter().map(|(&stream, &operation)| Point { stream, operation });
        others.chain([self.point])
    }
}

#[derive(Debug)]
struct Timeline {
    handle: StreamHandle,
    released: bool,
    waited_for: Arc<Clock>,
    /// The last operation that the host has been told the end of.
    known_to_host: u64,
}

/// What each stream has waited for, and what the host has been told.
#[derive(Debug, Default)]
pub(crate) struct Order(BTreeMap<StreamId, Timeline>);

impl Order {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn add_stream(&mut self, stream: StreamId, handle: StreamHandle) {
        self.0.insert(
            stream,
            Timeline { handle, released: false, waited_for: Arc::default(), known_to_host: 0 },
        );
    }

    pub fn release_stream(&mut self, stream: StreamId) {
        let timeline = self.timeline(stream);
        timeline.released = true;
        timeline.waited_for = Arc::default();
    }

    /// Forgets the released streams that no remembered access was made on.
    pub fn forget_released(&mut self, remembered: &BTreeSet<StreamId>) {
        self.0.retain(|stream, timeline| !timeline.released || remembered.contains(stream));
    }

    /// The past of a stream's latest point.
    pub fn past(&self, point: Point) -> Past {
        Past { point, waited_for: self.0[&point.stream].waited_for.clone() }
    }

    pub fn stream_waits(&mut self, stream: StreamId, past: &Past) {
        let mut shared = std::mem::take(&mut self.timeline(stream).waited_for);
        let clock = Arc::make_mut(&mut shared);
        for point in past.points() {
            let operation = clock.entry(point.stream).or_default();
            *operation = point.operation.max(*operation);
        }
        clock.retain(|&stream, &mut operation| !self.host_knows(Point { stream, operation }));
        self.timeline(stream).waited_for = shared;
    }

    pub fn tell_host(&mut self, past: &Past) {
        for point in past.points() {
            if let Some(timeline) = self.0.get_mut(&point.stream) {
                timeline.known_to_host = timeline.known_to_host.max(point.operation);
            }
        }
    }

    pub fn host_knows(&self, point: Point) -> bool {
        self.0.get(&point.stream).is_none_or(|timeline| point.operation <= timeline.known_to_host)
    }

    /// Whether `point` is sure to end before work that is queued on `stream` now begins.
    pub fn precedes(&self, point: Point, stream: StreamId) -> bool {
        point.stream == stream
            || self.host_knows(point)
            || self.0[&stream].waited_for.get(&point.stream).is_some_and(|&last| point.operation <= last)
    }

    pub fn describe(&self, stream: StreamId) -> String {
        let Timeline { handle, released, .. } = &self.0[&stream];
        format!("{}stream {}", if *released { "the released " } else { "" }, handle.0)
    }

    fn timeline(&mut self, stream: StreamId) -> &mut Timeline {
        self.0.get_mut(&stream).expect("only released streams are forgotten")
    }
}
