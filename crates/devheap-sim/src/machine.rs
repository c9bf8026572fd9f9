//! The device's whole state, and what each call does to it.

use std::collections::HashMap;

use devheap_backend::{
    HostSpan, MarkerHandle, PageHandle, PinnedRegion, Priority, Region, Span, StreamHandle,
};
use smallvec::SmallVec;

use crate::builder::Settings;
use crate::checker::{Checker, Side};
use crate::contents::{Contents, Effect};
use crate::faults::Faults;
use crate::hazard::{Checked, refuse};
use crate::intervals::Bytes;
use crate::memory::{Backing, Memory};
use crate::order::{Past, Point, StreamId};
use crate::pinned::Pinned;
use crate::schedule::Schedule;

/// How many objects of each kind have not been released.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outstanding {
    /// Segments.
    pub segments: usize,
    /// Reserved ranges.
    pub ranges: usize,
    /// Pages, mapped or not.
    pub pages: usize,
    /// Pinned regions.
    pub pinned: usize,
    /// Streams.
    pub streams: usize,
    /// Markers.
    pub markers: usize,
}

impl Outstanding {
    /// Whether everything has been given back.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug)]
pub(crate) struct Machine {
    pub checker: Checker,
    pub faults: Faults,
    pub memory: Memory,
    pub schedule: Schedule,
    contents: Contents,
    pinned: Pinned,
    streams: HashMap<StreamHandle, StreamId>,
    released_streams: Vec<StreamHandle>,
    markers: HashMap<MarkerHandle, Past>,
    last_stream: u64,
    last_clock_reading: u64,
    settings: Settings,
}

impl Machine {
    pub fn new(settings: Settings) -> Self {
        Self {
            checker: Checker::default(),
            faults: Faults::default(),
            memory: Memory::new(settings),
            schedule: Schedule::new(settings.reorder_seed),
            contents: Contents::new(settings.page_size),
            pinned: Pinned::default(),
            streams: HashMap::new(),
            released_streams: Vec::new(),
            markers: HashMap::new(),
            last_stream: 0,
            last_clock_reading: 0,
            settings,
        }
    }

    pub fn outstanding(&self) -> Outstanding {
        Outstanding {
            segments: self.memory.segments.len(),
            ranges: self.memory.ranges.len(),
            pages: self.memory.pages.len(),
            pinned: self.pinned.len(),
            streams: self.streams.len(),
            markers: self.markers.len(),
        }
    }

    /// Does what has fallen due since the last call. Threads that race can set the clock back, so only
    /// its rises count: time neither goes back nor stands still until the clock has recovered.
    pub fn catch_up(&mut self, clock_reading: u64) {
        self.schedule.now += clock_reading.saturating_sub(self.last_clock_reading);
        self.last_clock_reading = clock_reading;
        self.end_due(self.schedule.now);
        self.checker.sweep_if_grown();
    }

    pub fn end_due(&mut self, tick: u64) {
        // A caller that has seen a fatal error may have freed the host side of its copies.
        if self.faults.fatal.is_none() {
            self.schedule.end_due(tick, |effect| self.contents.run(effect, &self.memory));
        }
    }

    /// Ends `past` and tells the host so, unless a stall is in the way.
    pub fn try_wait(&mut self, past: &Past) -> bool {
        self.schedule.end_through(past.point, |effect| self.contents.run(effect, &self.memory));
        self.tell_if_ended(past)
    }

    pub fn release_segment(&mut self, segment: Region) -> Checked {
        let bytes = self.memory.release_segment(segment)?;
        self.checker.release(Side::Device, &bytes);
        self.contents.release(Backing(segment.handle.0));
        Ok(())
    }

    pub fn release_page(&mut self, page: PageHandle) -> Checked {
        self.memory.release_page(page)?;
        self.checker.release_page(page);
        self.contents.release(Backing(page.0));
        Ok(())
    }

    pub fn unmap(&mut self, at: Span, pages: &[PageHandle]) -> Checked {
        let bytes = self.memory.unmap(at, pages)?;
        self.checker.unmap(&bytes, pages);
        Ok(())
    }

    pub fn allocate_pinned(&mut self, size: u64) -> Checked<PinnedRegion> {
        let region = self.pinned.allocate(size)?;
        self.memory.meter.pinned(size);
        Ok(region)
    }

    pub fn release_pinned(&mut self, region: PinnedRegion) -> Checked {
        let bytes = self.pinned.release(region)?;
        self.checker.release(Side::Host, &bytes);
        self.memory.meter.released_pinned(region.size);
        Ok(())
    }

    pub fn create_stream(&mut self, priority: Priority) -> StreamHandle {
        let handle = self.released_streams.pop().unwrap_or(StreamHandle(self.streams.len() as u64 + 1));
        self.last_stream += 1;
        let stream = StreamId(self.last_stream);
        self.streams.insert(handle, stream);
        self.schedule.add_stream(stream, if self.settings.priorities { priority } else { Priority::Normal });
        self.checker.order.add_stream(stream, handle);
        handle
    }

    pub fn release_stream(&mut self, handle: StreamHandle) -> Checked {
        let stream = self.stream(handle)?;
        self.streams.remove(&handle);
        self.released_streams.push(handle);
        self.schedule.release_stream(stream);
        self.checker.order.release_stream(stream);
        Ok(())
    }

    pub fn stall(&mut self, stream: StreamHandle) -> Checked<StreamId> {
        let stream = self.stream(stream)?;
        self.schedule.stall(stream);
        Ok(stream)
    }

    /// All work queued on the stream so far.
    pub fn stream_past(&self, stream: StreamHandle) -> Checked<Past> {
        Ok(self.checker.order.past(self.schedule.latest(self.stream(stream)?)))
    }

    pub fn marker_past(&self, marker: MarkerHandle) -> Checked<Past> {
        let Some(past) = self.markers.get(&marker) else {
            refuse!(Misuse, "{marker:?} is not a live marker")
        };
        Ok(past.clone())
    }

    pub fn record_marker(&mut self, stream: StreamHandle) -> Checked<MarkerHandle> {
        let point = self.schedule.push(self.stream(stream)?, None);
        let marker = MarkerHandle(point.operation);
        self.markers.insert(marker, self.checker.order.past(point));
        Ok(marker)
    }

    pub fn release_marker(&mut self, marker: MarkerHandle) -> Checked {
        self.marker_past(marker)?;
        self.markers.remove(&marker);
        Ok(())
    }

    pub fn wait_on_stream(&mut self, stream: StreamHandle, marker: MarkerHandle) -> Checked {
        let (stream, past) = (self.stream(stream)?, self.marker_past(marker)?);
        self.schedule.push_wait(stream, past.point);
        self.checker.order.stream_waits(stream, &past);
        Ok(())
    }

    pub fn is_idle(&mut self, stream: StreamHandle) -> Checked<bool> {
        let past = self.stream_past(stream)?;
        self.spend_query_tick();
        Ok(self.settings.idle_queries && self.tell_if_ended(&past))
    }

    pub fn has_passed(&mut self, marker: MarkerHandle) -> Checked<bool> {
        let past = self.marker_past(marker)?;
        self.spend_query_tick();
        Ok(self.tell_if_ended(&past))
    }

    pub fn upload(&mut self, stream: StreamHandle, to: Span, from: HostSpan) -> Checked {
        let stream = self.stream(stream)?;
        let (to, from) = (self.memory.accessible(to)?, self.pinned.accessible(from, to.len)?);
        let host = from.addresses.clone();
        let point = self.queue(stream, Effect::Upload { to: to.clone(), from });
        self.checker.read(Side::Host, &host, point);
        self.checker.write(Side::Device, &to, point);
        Ok(())
    }

    pub fn download(&mut self, stream: StreamHandle, to: HostSpan, from: Span) -> Checked {
        let stream = self.stream(stream)?;
        let (from, to) = (self.memory.accessible(from)?, self.pinned.accessible(to, from.len)?);
        let host = to.addresses.clone();
        let point = self.queue(stream, Effect::Download { to, from: from.clone() });
        self.checker.read(Side::Device, &from, point);
        self.checker.write(Side::Host, &host, point);
        Ok(())
    }

    pub fn copy(&mut self, stream: StreamHandle, to: Span, from: Span) -> Checked {
        let stream = self.stream(stream)?;
        if to.len != from.len {
            refuse!(Misuse, "a copy of {} bytes has a target of {}", from.len, to.len);
        }
        let (to, from) = (self.memory.accessible(to)?, self.memory.accessible(from)?);
        if to.start < from.end && from.start < to.end {
            refuse!(Misuse, "the source {from:#x?} overlaps the target {to:#x?}");
        }
        let point = self.queue(stream, Effect::Copy { to: to.clone(), from: from.clone() });
        self.checker.read(Side::Device, &from, point);
        self.checker.write(Side::Device, &to, point);
        Ok(())
    }

    pub fn fill(&mut self, stream: StreamHandle, to: Span, byte: u8) -> Checked {
        let (stream, to) = (self.stream(stream)?, self.memory.accessible(to)?);
        let point = self.queue(stream, Effect::Fill { to: to.clone(), byte });
        self.checker.write(Side::Device, &to, point);
        Ok(())
    }

    pub fn launch(&mut self, stream: StreamHandle, reads: &[Span], writes: &[Span]) -> Checked {
        let (stream, reads, writes) = (self.stream(stream)?, self.operands(reads)?, self.operands(writes)?);
        let point = self.schedule.push(stream, None);
        for bytes in &reads {
            self.checker.read(Side::Device, bytes, point);
        }
        for bytes in &writes {
            self.checker.write(Side::Device, bytes, point);
        }
        Ok(())
    }

    pub fn claim(&mut self, stream: StreamHandle, span: Span) -> Checked {
        let (stream, bytes) = (self.stream(stream)?, self.memory.accessible(span)?);
        self.checker.claim(stream, &bytes);
        Ok(())
    }

    pub fn retire(&mut self, span: Span, streams: &[StreamHandle]) -> Checked {
        // The claim ends whatever else is wrong, or one mistake would be reported at every later claim.
        self.checker.end_claim(&(span.address..span.address.saturating_add(span.len)))?;
        let bytes = self.memory.accessible(span)?;
        let streams: SmallVec<[_; 4]> =
            streams.iter().map(|&stream| self.stream(stream)).collect::<Checked<_>>()?;
        let uses: SmallVec<[_; 4]> = streams.iter().map(|&stream| self.schedule.push(stream, None)).collect();
        self.checker.record_uses(&bytes, &uses);
        Ok(())
    }

    fn stream(&self, handle: StreamHandle) -> Checked<StreamId> {
        let Some(&stream) = self.streams.get(&handle) else {
            refuse!(Misuse, "{handle:?} is not a live stream")
        };
        Ok(stream)
    }

    fn operands(&self, spans: &[Span]) -> Checked<SmallVec<[Bytes; 4]>> {
        spans.iter().filter(|span| span.len > 0).map(|&span| self.memory.accessible(span)).collect()
    }

    fn queue(&mut self, stream: StreamId, effect: Effect) -> Point {
        self.schedule.push(stream, self.settings.contents.then_some(effect))
    }

    fn spend_query_tick(&mut self) {
        if self.settings.queries_advance_clock {
            self.schedule.now += 1;
            self.end_due(self.schedule.now);
        }
    }

    /// The only way from the schedule to the checker: an answer that the host is given.
    fn tell_if_ended(&mut self, past: &Past) -> bool {
        let ended = self.schedule.has_ended(past.point);
        if ended {
            self.checker.order.tell_host(past);
        }
        ended
    }
}
