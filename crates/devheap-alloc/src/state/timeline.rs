//! Streams as timelines of rising ticks.
//!
//! A stream's current tick is *open*: it stands for all work queued so far and costs nothing to hand
//! out. Recording a marker closes it and opens the next. A tick has *passed* once its marker has, or
//! once the stream was seen idle. Ticks are handed out and closed under the heap's lock, and only after
//! the work that they stand for is queued, so a marker is always behind all the work of its tick.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use devheap_backend::{BackendError, Result};
use devheap_core::Class;

use super::CaptureId;
use super::arena::lane;
use super::awaited::Awaited;
use crate::driver::{DeviceMarker, DeviceStream};
use crate::{InvalidRequest, StreamId, StreamOptions, Usage};

/// Tick 0 stands for no work, and has always passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(pub u64);

/// A timeline's place in [`Timelines`]. A new stream may take over the slot of one that is gone and
/// whose work and buffers are gone too. Its ticks go on rising, so whatever still names the slot errs on the safe side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(pub u16);

/// The work of one stream up to a tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Fence {
    pub slot: Slot,
    pub tick: Tick,
}

const MAX_STREAMS: usize = 4096;

/// Recording a marker first drops those that have passed once a stream has this many.
const MARKERS_BEFORE_POLLING: usize = 16;

#[derive(Debug)]
pub(crate) struct Timeline {
    pub id: StreamId,
    pub options: StreamOptions,
    /// The class of its holes.
    pub lane: Class,
    /// `None` once the stream is gone. Its last tick then stays current, and is closed.
    stream: Option<DeviceStream>,
    /// Whether it may take the warm path, on which a free needs nothing but the current tick.
    pub is_quiet: bool,
    /// The capture that it is in. Its current tick then stays open, and stands for no work.
    pub capture: Option<CaptureId>,
    /// Cleared while any stream is captured, when drivers forbid asking about progress.
    may_poll: bool,
    pub usage: Usage,
    /// The largest idle hole that a free on this stream may take into its lane.
    pub absorb_limit: u64,
    current: Tick,
    /// The latest tick that was handed out.
    needed: Tick,
    passed: Tick,
    /// The closed ticks that are not known to have passed, oldest first.
    markers: VecDeque<(Tick, Arc<DeviceMarker>)>,
    awaited: Awaited,
    /// The first and last ticks at which this stream waited for work that may block, until they pass.
    entangled: Option<(Tick, Tick)>,
}

impl Timeline {
    /// The tick of all work queued so far.
    #[inline]
    pub fn now(&mut self) -> Tick {
        self.needed = self.current;
        self.current
    }

    pub fn is_retired(&self) -> bool {
        self.stream.is_none()
    }

    pub fn passed(&self) -> Tick {
        self.passed
    }

    /// Whether a tick that was handed out is not known to have passed.
    pub fn is_outstanding(&self) -> bool {
        self.needed > self.passed
    }

    /// Whether the heap may, of its own accord, make another stream wait for this tick.
    pub fn is_safe_to_wait_for(&self, tick: Tick) -> bool {
        let has_marker = self.stream.is_some() && self.capture.is_none()
            || self.markers.back().is_some_and(|&(last, _)| tick <= last);
        has_marker && !self.options.blocks() && self.entangled.is_none_or(|(first, _)| tick < first)
    }

    /// The first marker that covers a tick, recorded now if the tick is open. `None` if it has passed.
    pub fn marker_for(&mut self, tick: Tick) -> Result<Option<(Tick, Arc<DeviceMarker>)>> {
        if self.markers.len() >= MARKERS_BEFORE_POLLING {
            self.poll_markers()?;
        }
        if tick <= self.passed {
            return Ok(None);
        }
        let at = self.markers.partition_point(|&(closed, _)| closed < tick);
        if at == self.markers.len() {
            if self.capture.is_some() {
                return Err(BackendError::Failed {
                    call: "record_marker",
                    reason: "the stream is being captured".into(),
                });
            }
            let marker = self.device_stream()?.record_marker()?;
            self.markers.push_back((self.current, marker));
            self.current.0 += 1;
        }
        Ok(Some(self.markers[at].clone()))
    }

    /// Closes the latest tick that was handed out, so that its marker does not cover later work too. If
    /// that fails the tick stays open, and is closed when it is needed.
    pub fn close(&mut self) {
        _ = self.marker_for(self.needed);
    }

    /// Learns what has passed, and sees to it that the rest will be learnt later.
    pub fn poll(&mut self) -> Result<()> {
        self.poll_markers()?;
        match self.stream.as_ref().filter(|_| self.may_poll) {
            Some(stream) if self.is_outstanding() && stream.is_idle()? => {
                self.note_passed(self.current);
                self.current.0 += 1;
            }
            Some(_) => drop(self.marker_for(self.needed)?),
            None => {}
        }
        Ok(())
    }

    pub fn poll_markers(&mut self) -> Result<()> {
        while let Some((tick, marker)) = self.markers.front().filter(|_| self.may_poll)
            && marker.has_passed()?
        {
            self.note_passed(*tick);
        }
        Ok(())
    }

    pub fn note_passed(&mut self, tick: Tick) {
        self.passed = self.passed.max(tick);
        while self.markers.front().is_some_and(|&(closed, _)| closed <= tick) {
            self.markers.pop_front();
        }
        self.awaited.forget_before(self.passed);
        if self.entangled.take_if(|&mut (_, last)| last <= tick).is_some() {
            self.absorb_limit = absorb_limit(self.options.blocks());
        }
    }

    /// The marker with `skip` older ones before it, or the newest if there are not that many.
    pub fn marker_after(&self, skip: usize) -> Option<(Tick, Arc<DeviceMarker>)> {
        self.markers.get(skip).or(self.markers.back()).cloned()
    }

    /// The latest tick that was handed out, unless it has passed.
    pub fn outstanding(&self) -> Option<Tick> {
        self.is_outstanding().then_some(self.needed)
    }

    /// Ends the timeline with a last marker. If there can be none, the stream is returned: its last tick
    /// passes only if the caller sees it drain.
    pub fn retire(&mut self) -> Option<(Tick, DeviceStream)> {
        let last = self.now();
        self.is_quiet = false;
        let stream = self.stream.take()?;
        if self.may_poll && stream.is_idle() == Ok(true) {
            self.note_passed(last);
            return None;
        }
        match stream.record_marker().or_else(|_| stream.record_marker()) {
            Ok(marker) => self.markers.push_back((last, marker)),
            Err(_) => return Some((last, stream)),
        }
        None
    }

    /// Waits for all the work of a retired stream, and says whether it is known to have ended.
    pub fn outlast(&mut self) -> bool {
        if let Some((tick, marker)) = self.markers.back()
            && marker.outlast()
        {
            self.note_passed(*tick);
        }
        self.is_vacant()
    }

    /// Puts all real work under a marker, since none can be recorded for it during the capture.
    pub fn enter_capture(&mut self, capture: CaptureId) -> Result<()> {
        let now = self.now();
        self.marker_for(now)?;
        self.device_stream()?.declare_capture(true)?;
        self.capture = Some(capture);
        Ok(())
    }

    pub fn leave_capture(&mut self) {
        self.capture = None;
        _ = self
            .device_stream()
            .and_then(|stream| stream.declare_capture(false).or_else(|_| stream.declare_capture(false)));
    }

    pub fn device_stream(&self) -> Result<&DeviceStream> {
        self.stream.as_ref().ok_or_else(untraceable)
    }

    fn is_vacant(&self) -> bool {
        self.stream.is_none() && self.passed == self.current
    }
}

/// Memory that joins the lane of a stream that may block is lost to all others for as long as it does.
fn absorb_limit(may_block: bool) -> u64 {
    if may_block { 32 << 20 } else { u64::MAX }
}

fn untraceable() -> BackendError {
    BackendError::Failed {
        call: "record_marker",
        reason: "the stream was dropped without its last marker".into(),
    }
}

#[derive(Debug, Default)]
pub(crate) struct Timelines {
    all: Vec<Timeline>,
    streams_made: u64,
    /// How many are under way.
    pub captures: usize,
    /// Waits that were queued on the device.
    pub stream_waits: u64,
}

impl Timelines {
    pub fn add(&mut self, stream: DeviceStream, options: StreamOptions) -> crate::Result<Slot> {
        let mut at = self.all.len();
        for (index, timeline) in self.all.iter_mut().enumerate().filter(|(_, timeline)| timeline.is_retired())
        {
            timeline.poll_markers()?;
            if timeline.is_vacant() && timeline.usage.buffers == 0 {
                at = index;
                break;
            }
        }
        if at == MAX_STREAMS {
            return Err(InvalidRequest::TooManyStreams(MAX_STREAMS).into());
        }
        let passed = self.all.get(at).map_or(Tick(0), |vacant| vacant.passed);
        let timeline = Timeline {
            id: StreamId(self.streams_made),
            options,
            lane: lane(Slot(at as u16)),
            stream: Some(stream),
            is_quiet: false,
            capture: None,
            may_poll: self.captures == 0,
            usage: Usage::default(),
            absorb_limit: absorb_limit(options.blocks()),
            current: Tick(passed.0 + 1),
            needed: passed,
            passed,
            markers: VecDeque::new(),
            awaited: Awaited::default(),
            entangled: None,
        };
        self.streams_made += 1;
        match self.all.get_mut(at) {
            Some(vacant) => *vacant = timeline,
            None => self.all.push(timeline),
        }
        Ok(Slot(at as u16))
    }

    /// `is_watched` says that someone must hear of every allocation or free.
    pub fn refresh(&mut self, is_watched: bool) {
        for timeline in &mut self.all {
            let is_special =
                timeline.is_retired() || timeline.options.marker_at_every_free || timeline.capture.is_some();
            (timeline.is_quiet, timeline.may_poll) = (!is_watched && !is_special, self.captures == 0);
        }
    }

    /// Holds a stream's later work behind all that another has captured into the same graph.
    pub fn order_in_capture(&mut self, slot: Slot, other: Slot) -> Result<()> {
        if slot == other {
            return Ok(());
        }
        self[slot].device_stream()?.wait_for(&*self[other].device_stream()?.record_marker()?)
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> + use<> {
        (0..self.all.len() as u16).map(Slot)
    }

    /// The fence of all work queued on a stream so far.
    pub fn now(&mut self, slot: Slot) -> Fence {
        Fence { slot, tick: self[slot].now() }
    }

    pub fn has_passed(&self, fence: Fence) -> bool {
        fence.tick <= self[fence.slot].passed
    }

    /// The latest tick of `other` whose work surely ends before anything queued on `slot` from now on.
    pub fn ordered_up_to(&self, slot: Slot, other: Slot) -> Tick {
        if slot == other {
            return Tick(u64::MAX);
        }
        self[slot].awaited.latest(other).max(self[other].passed)
    }

    pub fn is_ordered_after(&self, slot: Slot, fence: Fence) -> bool {
        fence.tick <= self.ordered_up_to(slot, fence.slot)
    }

    /// Holds a stream's later work behind the fence, on the device, unless it is there already.
    pub fn order_after(&mut self, slot: Slot, fence: Fence) -> Result<()> {
        if self.is_ordered_after(slot, fence) {
            return Ok(());
        }
        let Some((tick, marker)) = self[fence.slot].marker_for(fence.tick)? else { return Ok(()) };
        let entangles = !self[fence.slot].is_safe_to_wait_for(tick);
        let implied = self[fence.slot].awaited.by(tick);
        let waiter = &mut self[slot];
        if entangles {
            // Its earlier work stays safe to wait for only under a marker of its own.
            waiter.marker_for(waiter.needed)?;
        }
        waiter.device_stream()?.wait_for(&marker)?;
        waiter.awaited.add(waiter.current, Fence { slot: fence.slot, tick }, &implied);
        if entangles {
            let now = waiter.now();
            waiter.entangled = Some((waiter.entangled.map_or(now, |(first, _)| first), now));
            waiter.absorb_limit = absorb_limit(true);
        }
        self.stream_waits += 1;
        Ok(())
    }
}

impl Index<Slot> for Timelines {
    type Output = Timeline;

    #[inline]
    fn index(&self, slot: Slot) -> &Timeline {
        &self.all[usize::from(slot.0)]
    }
}

impl IndexMut<Slot> for Timelines {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Timeline {
        &mut self.all[usize::from(slot.0)]
    }
}
