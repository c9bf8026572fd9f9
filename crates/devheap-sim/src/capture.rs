//! Graph capture: what a stream is given is written down instead of run, and some calls are illegal.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use devheap_backend::{MarkerHandle, Span};

use crate::Call;
use crate::hazard::{Checked, refuse};
use crate::order::StreamId;

/// Work that was captured, to be launched any number of times. It names memory by address and keeps none
/// of it alive.
#[derive(Clone, Debug)]
pub struct SimGraph {
    pub(crate) origin: StreamId,
    pub(crate) steps: Vec<(StreamId, Step)>,
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    Kernel { reads: Vec<Span>, writes: Vec<Span>, duration: Duration },
    Copy { to: Span, from: Span },
    Fill { to: Span, byte: u8 },
    Mark(MarkerHandle),
    Wait(MarkerHandle),
}

/// How much of each stream's captured work lies behind a point, counted in kernels, copies and fills.
type Progress = BTreeMap<StreamId, usize>;

#[derive(Debug)]
struct Capture {
    steps: Vec<(StreamId, Step)>,
    streams: BTreeMap<StreamId, Progress>,
    markers: HashMap<MarkerHandle, Progress>,
}

/// The captures that are under way, and what has been declared.
#[derive(Debug, Default)]
pub(crate) struct Captures {
    pub declared: BTreeSet<StreamId>,
    /// The markers that were recorded inside a capture, ended or not, and are not yet released.
    pub markers: BTreeSet<u64>,
    by_origin: BTreeMap<StreamId, Capture>,
    markers_recorded: u64,
}

impl Captures {
    /// Whether `call` would spoil a capture now, whichever stream or memory it is about.
    pub fn forbid(&self, call: Call) -> bool {
        use Call::*;
        let asks_or_waits = matches!(
            call,
            IsIdle | HasPassed | Synchronize | SynchronizeUnknownStreams | WaitOnHost | Elapsed
        );
        let gives_back = matches!(call, Unmap | ReleasePage | ReleaseRange | ReleaseSegment | ReleasePinned);
        (asks_or_waits || gives_back) && !self.by_origin.is_empty()
    }

    pub fn begin(&mut self, origin: StreamId) -> Checked {
        self.check_outside(origin)?;
        let streams = BTreeMap::from([(origin, Progress::new())]);
        self.by_origin.insert(origin, Capture { steps: Vec::new(), streams, markers: HashMap::new() });
        Ok(())
    }

    /// The capture is over even if this fails.
    pub fn end(&mut self, origin: StreamId) -> Checked<SimGraph> {
        let Some(Capture { steps, streams, .. }) = self.by_origin.remove(&origin) else {
            refuse!(Capture, "no capture began on the stream");
        };
        if streams.iter().any(|(stream, progress)| progress.get(stream) != streams[&origin].get(stream)) {
            refuse!(Capture, "work on a stream that the capture forked to was not joined back");
        }
        Ok(SimGraph { origin, steps })
    }

    pub fn check_outside(&self, stream: StreamId) -> Checked {
        if self.origin_of(stream).is_some() {
            refuse!(Capture, "the stream is being captured");
        }
        Ok(())
    }

    /// Writes the work down if the stream is being captured, and tells whether it is.
    pub fn take_work(&mut self, stream: StreamId, work: impl FnOnce() -> Step) -> Checked<bool> {
        let Some(origin) = self.origin_of(stream) else { return Ok(false) };
        let work = work();
        // Kernels are the caller's own, and never pass through a backend.
        if !matches!(work, Step::Kernel { .. }) {
            self.check_declared(stream)?;
        }
        let capture = self.capture(origin);
        *capture.streams.entry(stream).or_default().entry(stream).or_default() += 1;
        capture.steps.push((stream, work));
        Ok(true)
    }

    /// Gives a marker inside the capture, if the stream is in one.
    pub fn take_marker(&mut self, stream: StreamId) -> Checked<Option<MarkerHandle>> {
        let Some(origin) = self.origin_of(stream) else { return Ok(None) };
        self.check_declared(stream)?;
        // Other markers are numbered upwards.
        let marker = MarkerHandle(u64::MAX - self.markers_recorded);
        self.markers_recorded += 1;
        self.markers.insert(marker.0);
        let capture = self.capture(origin);
        capture.markers.insert(marker, capture.streams[&stream].clone());
        capture.steps.push((stream, Step::Mark(marker)));
        Ok(Some(marker))
    }

    /// Writes the wait down if the marker is inside a capture, which the stream then joins.
    pub fn take_wait(&mut self, stream: StreamId, marker: MarkerHandle) -> Checked<bool> {
        let own_origin = self.origin_of(stream);
        if !self.markers.contains(&marker.0) {
            if own_origin.is_some() {
                refuse!(Capture, "a captured stream waits for {marker:?}, from outside its capture");
            }
            return Ok(false);
        }
        let Some((&origin, _)) = self.by_origin.iter().find(|(_, it)| it.markers.contains_key(&marker))
        else {
            refuse!(Capture, "{marker:?} belongs to a capture that has ended");
        };
        if own_origin.is_some_and(|own| own != origin) {
            refuse!(Capture, "a captured stream waits for {marker:?}, from another capture");
        }
        self.check_declared(stream)?;
        let capture = self.capture(origin);
        let progress = capture.streams.entry(stream).or_default();
        for (&other, &count) in &capture.markers[&marker] {
            let known = progress.entry(other).or_default();
            *known = count.max(*known);
        }
        capture.steps.push((stream, Step::Wait(marker)));
        Ok(true)
    }

    fn check_declared(&self, stream: StreamId) -> Checked {
        if !self.declared.contains(&stream) {
            refuse!(Capture, "the stream would take part in a capture that was not declared for it");
        }
        Ok(())
    }

    fn origin_of(&self, stream: StreamId) -> Option<StreamId> {
        self.by_origin.iter().find(|(_, it)| it.streams.contains_key(&stream)).map(|(&origin, _)| origin)
    }

    fn capture(&mut self, origin: StreamId) -> &mut Capture {
        self.by_origin.get_mut(&origin).expect("the origin was just looked up")
    }
}
