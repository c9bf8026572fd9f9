//! Chrome's trace event format, which Perfetto opens, written one event at a time.

use std::io::{self, Write};
use std::ops::Range;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

/// Perfetto groups tracks by process. This one has the lanes and the counters.
const PROCESS: u32 = 1;

/// Spans stack hundreds deep, and would push the counters out of sight. No lane has this number.
const SPAN_PROCESS: u32 = 100;

pub(super) struct ChromeTrace<'a> {
    out: &'a mut dyn Write,
    events: u64,
    lanes: u32,
    spans: u64,
}

/// A row of slices, which must not overlap. The format calls it a thread.
#[derive(Clone, Copy)]
pub(super) struct Lane(u32);

#[derive(Serialize)]
#[serde(tag = "ph")]
enum Phase {
    #[serde(rename = "M")]
    Metadata,
    #[serde(rename = "C")]
    Counter,
    #[serde(rename = "X")]
    Slice { dur: f64 },
    #[serde(rename = "i")]
    Instant { s: &'static str },
    #[serde(rename = "b")]
    Begin { cat: &'static str, id2: SpanId },
    #[serde(rename = "e")]
    End { cat: &'static str, id2: SpanId },
}

/// A plain `id` would be global, and put the span outside the process.
#[derive(Serialize)]
struct SpanId {
    local: String,
}

#[derive(Serialize)]
struct Event<'a> {
    #[serde(flatten)]
    phase: Phase,
    name: &'a str,
    pid: u32,
    tid: u32,
    ts: f64,
    args: &'a Value,
}

impl<'a> ChromeTrace<'a> {
    const NO_LANE: Lane = Lane(PROCESS);
    const SPANS: Lane = Lane(SPAN_PROCESS);

    pub(super) fn begin(out: &'a mut dyn Write, title: &str) -> io::Result<Self> {
        out.write_all(br#"{"traceEvents":["#)?;
        let mut trace = Self { out, events: 0, lanes: 0, spans: 0 };
        trace.metadata(Self::NO_LANE, "process_name", &json!({ "name": title }))?;
        trace.metadata(Self::SPANS, "process_name", &json!({ "name": "Spans" }))?;
        Ok(trace)
    }

    /// Returns how many events were written.
    pub(super) fn end(self) -> io::Result<u64> {
        self.out.write_all(b"\n]}\n").map(|()| self.events)
    }

    pub(super) fn lane(&mut self, name: &str) -> io::Result<Lane> {
        self.lanes += 1;
        let lane = Lane(PROCESS + self.lanes);
        self.metadata(lane, "thread_name", &json!({ "name": name }))?;
        self.metadata(lane, "thread_sort_index", &json!({ "sort_index": self.lanes }))?;
        Ok(lane)
    }

    /// Perfetto titles the track with the name and then the unit.
    pub(super) fn counter(&mut self, name: &str, unit: &str, from: Duration, value: u64) -> io::Result<()> {
        self.event(Phase::Counter, Self::NO_LANE, name, from, &json!({ unit: value }))
    }

    pub(super) fn slice(
        &mut self,
        lane: Lane,
        name: &str,
        time: Range<Duration>,
        args: &Value,
    ) -> io::Result<()> {
        self.event(Phase::Slice { dur: micros(time.end - time.start) }, lane, name, time.start, args)
    }

    pub(super) fn instant(&mut self, lane: Lane, name: &str, time: Duration, args: &Value) -> io::Result<()> {
        self.event(Phase::Instant { s: "t" }, lane, name, time, args)
    }

    /// Spans may overlap. Perfetto stacks those of one name in one track.
    pub(super) fn span(&mut self, name: &str, time: Range<Duration>, args: &Value) -> io::Result<()> {
        self.spans += 1;
        let (cat, id) = ("devheap", format!("{:#x}", self.spans));
        let begin = Phase::Begin { cat, id2: SpanId { local: id.clone() } };
        self.event(begin, Self::SPANS, name, time.start, args)?;
        self.event(Phase::End { cat, id2: SpanId { local: id } }, Self::SPANS, name, time.end, &json!({}))
    }

    fn metadata(&mut self, lane: Lane, name: &str, args: &Value) -> io::Result<()> {
        self.event(Phase::Metadata, lane, name, Duration::ZERO, args)
    }

    fn event(
        &mut self,
        phase: Phase,
        lane: Lane,
        name: &str,
        time: Duration,
        args: &Value,
    ) -> io::Result<()> {
        self.out.write_all(if self.events == 0 { b"\n" } else { b",\n" })?;
        self.events += 1;
        let pid = if lane.0 == SPAN_PROCESS { SPAN_PROCESS } else { PROCESS };
        let event = Event { phase, name, pid, tid: lane.0, ts: micros(time), args };
        Ok(serde_json::to_writer(&mut *self.out, &event)?)
    }
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}
