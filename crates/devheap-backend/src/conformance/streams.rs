//! Order inside a stream, markers, and waits between streams.

use std::thread;
use std::time::{Duration, Instant};

use super::rig::{HostBuffer, HostMemory, KIB, MIB, PATIENCE, Rig, pattern};
use super::verdict::{Stop, Verdict, ensure};
use crate::{Priority, Span, StreamHandle};

/// A result that a stream produces only after a backlog, so that whoever looks too early misses it.
pub(super) struct SlowJob {
    scratch: Span,
    result: Span,
    landing: HostBuffer,
    round: u8,
}

impl SlowJob {
    const RESULT_LEN: u64 = 16 * KIB;

    /// Allocates everything ahead, because an allocation may drain the device.
    pub fn new(rig: &mut Rig) -> Verdict<Self> {
        Self::over(rig.span(MIB)?, rig)
    }

    /// Works in `span`, which has at least two bytes.
    pub fn over(span: Span, rig: &mut Rig) -> Verdict<Self> {
        let len = Self::RESULT_LEN.min(span.len / 2);
        let (result, scratch) = (span.part(0, len), span.part(len, span.len - len));
        Ok(Self { scratch, result, landing: rig.landing(len)?, round: 0 })
    }

    /// Queues the backlog, then a result that differs from the last one.
    pub fn produce(&mut self, rig: &Rig, stream: StreamHandle) -> Verdict {
        self.round += 1;
        (0..48).try_for_each(|byte| rig.fill(stream, self.scratch, byte))?;
        rig.fill(stream, self.result, self.round)
    }

    /// Queues the result's download.
    pub fn fetch(&self, rig: &Rig, stream: StreamHandle) -> Verdict {
        rig.download(stream, self.landing.at(0), self.result)
    }

    pub fn produce_and_fetch(&mut self, rig: &Rig, stream: StreamHandle) -> Verdict {
        self.produce(rig, stream)?;
        self.fetch(rig, stream)
    }

    pub fn ensure_arrived(&self, when: &str) -> Verdict {
        self.landing
            .ensure_holds(&vec![self.round; self.result.len as usize], format_args!("a result {when}"))
    }
}

/// Asks until the answer is yes, or the time is up.
pub(super) fn poll(limit: Duration, mut ask: impl FnMut() -> Verdict<bool>) -> Verdict<bool> {
    let start = Instant::now();
    while !ask()? {
        if start.elapsed() > limit {
            return Ok(false);
        }
        thread::yield_now();
    }
    Ok(true)
}

/// Waits for a stream by asking whether it is idle. A driver may never say so, so this falls back
/// on synchronizing.
fn await_idle(rig: &Rig, stream: StreamHandle) -> Verdict {
    if poll(Duration::from_millis(100), || rig.is_idle(stream))? { Ok(()) } else { rig.synchronize(stream) }
}

pub(super) fn streams_of_every_priority_run_in_order(rig: &mut Rig) -> Verdict {
    const LEN: u64 = 64 * KIB;
    const STEPS: u64 = 16;
    for priority in [Priority::Low, Priority::Normal, Priority::High] {
        let (stream, span) = (rig.stream_with(priority)?, rig.span(2 * LEN)?);
        let (first, second) = (span.part(0, LEN), span.part(LEN, LEN));
        let mut expected = pattern(priority as u64, STEPS * LEN);
        let (source, landing) = (rig.host(HostMemory::Pinned, &expected)?, rig.landing(STEPS * LEN)?);
        // Every kind of work reads or overwrites what the kind before it touched.
        for step in 0..STEPS {
            rig.upload(stream, first, source.at(step * LEN))?;
            rig.fill(stream, first.part(0, LEN / 2), step as u8)?;
            rig.copy(stream, second, first)?;
            rig.download(stream, landing.at(step * LEN), second)?;
            expected[(step * LEN) as usize..][..LEN as usize / 2].fill(step as u8);
        }
        rig.synchronize(stream)?;
        landing.ensure_holds(&expected, format_args!("a chain of work at priority {priority:?}"))?;
    }
    Ok(())
}

pub(super) fn synchronizing_covers_queued_work(rig: &mut Rig) -> Verdict {
    let (stream, mut job) = (rig.stream()?, SlowJob::new(rig)?);
    rig.synchronize(stream)?;
    job.produce_and_fetch(rig, stream)?;
    rig.synchronize(stream)?;
    job.ensure_arrived("after synchronizing")
}

pub(super) fn a_polled_marker_passes_after_its_work(rig: &mut Rig) -> Verdict {
    let (stream, mut job) = (rig.stream()?, SlowJob::new(rig)?);
    job.produce_and_fetch(rig, stream)?;
    let marker = rig.marker(stream)?;
    ensure(poll(PATIENCE, || rig.has_passed(marker))?, "a marker that was only polled never passed")?;
    job.ensure_arrived("once its marker has passed")?;

    job.produce(rig, stream)?;
    ensure(rig.has_passed(marker)?, "later work made a passed marker pending again")
}

pub(super) fn a_host_wait_covers_the_marked_work(rig: &mut Rig) -> Verdict {
    let (stream, mut job) = (rig.stream()?, SlowJob::new(rig)?);
    for timeout in [None, Some(PATIENCE), Some(Duration::MAX)] {
        job.produce_and_fetch(rig, stream)?;
        let marker = rig.marker(stream)?;
        ensure(rig.wait_on_host(marker, timeout)?, format_args!("a wait gave up before {timeout:?}"))?;
        job.ensure_arrived("after a host wait")?;
        ensure(rig.wait_on_host(marker, Some(Duration::ZERO))?, "a wait for a passed marker timed out")?;
    }
    for timeout in [Duration::ZERO, Duration::from_micros(1)] {
        job.produce_and_fetch(rig, stream)?;
        let marker = rig.marker(stream)?;
        if !rig.wait_on_host(marker, Some(timeout))? {
            rig.wait(marker)?;
        }
        job.ensure_arrived("after a wait with a short timeout")?;
    }
    Ok(())
}

pub(super) fn a_marker_behind_no_work_passes(rig: &mut Rig) -> Verdict {
    let (stream, other) = (rig.stream()?, rig.stream()?);
    let (first, second) = (rig.marker(stream)?, rig.marker(stream)?);
    rig.release_marker(first)?;
    rig.wait_on_stream(stream, second)?;
    rig.wait_on_stream(other, second)?;
    [second, rig.marker(stream)?, rig.marker(other)?].into_iter().try_for_each(|marker| rig.wait(marker))
}

pub(super) fn a_new_marker_owes_nothing_to_released_ones(rig: &mut Rig) -> Verdict {
    let (busy, quiet, mut job) = (rig.stream()?, rig.stream()?, SlowJob::new(rig)?);
    for _ in 0..3 {
        // A backend may recycle either of these: one has passed, and one will pass too early.
        let (passed, early) = (rig.marker(quiet)?, rig.marker(busy)?);
        rig.wait(passed)?;
        job.produce_and_fetch(rig, busy)?;
        rig.release_marker(passed)?;
        rig.release_marker(early)?;
        let marker = rig.marker(busy)?;
        if !rig.has_passed(marker)? {
            rig.wait(marker)?;
        }
        job.ensure_arrived("behind a marker that followed released ones")?;
        rig.release_marker(marker)?;
    }
    Ok(())
}

pub(super) fn an_idle_stream_has_ended_its_work(rig: &mut Rig) -> Verdict {
    let (stream, mut job) = (rig.stream()?, SlowJob::new(rig)?);
    for _ in 0..2 {
        job.produce_and_fetch(rig, stream)?;
        await_idle(rig, stream)?;
        job.ensure_arrived("once its stream is idle")?;
    }
    Ok(())
}

pub(super) fn a_stream_wait_orders_two_streams(rig: &mut Rig) -> Verdict {
    let (one, other, mut job) = (rig.stream()?, rig.stream()?, SlowJob::new(rig)?);
    for (producer, consumer) in [(one, other), (other, one), (one, other)] {
        job.produce(rig, producer)?;
        let produced = rig.marker(producer)?;
        rig.wait_on_stream(consumer, produced)?;
        job.fetch(rig, consumer)?;
        rig.synchronize(consumer)?;
        job.ensure_arrived("that another stream waited for")?;
    }
    Ok(())
}

pub(super) fn progress_covers_what_a_stream_waited_for(rig: &mut Rig) -> Verdict {
    type Observe = fn(&mut Rig, StreamHandle) -> Verdict;
    let ways: [(&str, Observe); 3] = [
        ("after a marker two waits away", |rig, stream| rig.marker(stream).and_then(|last| rig.wait(last))),
        ("after synchronizing two waits away", |rig, stream| rig.synchronize(stream)),
        ("once a stream two waits away is idle", |rig, stream| await_idle(rig, stream)),
    ];
    let (chain, mut job) = ([rig.stream()?, rig.stream()?, rig.stream()?], SlowJob::new(rig)?);
    for (when, observe) in ways {
        // Only the first stream has work. The others have nothing but their waits.
        job.produce_and_fetch(rig, chain[0])?;
        for link in chain.windows(2) {
            let marker = rig.marker(link[0])?;
            rig.wait_on_stream(link[1], marker)?;
        }
        observe(rig, chain[2])?;
        job.ensure_arrived(when)?;
    }
    Ok(())
}

pub(super) fn work_and_markers_outlive_their_stream(rig: &mut Rig) -> Verdict {
    let mut job = SlowJob::new(rig)?;
    let stream = rig.stream()?;
    job.produce_and_fetch(rig, stream)?;
    let fetched = rig.marker(stream)?;
    rig.release_stream(stream)?;
    // It may get the released stream's handle, and must not be mistaken for it.
    let successor = rig.stream()?;
    rig.wait(fetched)?;
    job.ensure_arrived("from a released stream")?;

    job.produce(rig, successor)?;
    let produced = rig.marker(successor)?;
    rig.release_stream(successor)?;
    let consumer = rig.stream()?;
    rig.wait_on_stream(consumer, produced)?;
    job.fetch(rig, consumer)?;
    rig.synchronize(consumer)?;
    job.ensure_arrived("behind a released stream's marker")
}

pub(super) fn a_released_marker_still_holds_its_waiters(rig: &mut Rig) -> Verdict {
    let (producer, consumer, quiet) = (rig.stream()?, rig.stream()?, rig.stream()?);
    let mut job = SlowJob::new(rig)?;
    job.produce(rig, producer)?;
    let produced = rig.marker(producer)?;
    rig.wait_on_stream(consumer, produced)?;
    rig.release_marker(produced)?;
    // It may get the released marker's handle, and passes at once.
    rig.marker(quiet)?;
    job.fetch(rig, consumer)?;
    rig.synchronize(consumer)?;
    job.ensure_arrived("behind a released marker")
}

pub(super) fn chained_copies_need_no_host_wait(rig: &mut Rig) -> Verdict {
    const ROUNDS: u64 = 3;
    if !rig.device.info().chained_copies {
        return Err(Stop::Skip("the device does not chain copies"));
    }
    let (down, up, mut job) = (rig.stream()?, rig.stream()?, SlowJob::new(rig)?);
    let (len, mut expected) = (job.result.len, Vec::new());
    let target = rig.span(ROUNDS * len)?;
    // Each upload reads what a download has yet to write, and the next download overwrites it.
    for round in 0..ROUNDS {
        job.produce_and_fetch(rig, down)?;
        let fetched = rig.marker(down)?;
        rig.wait_on_stream(up, fetched)?;
        rig.upload(up, target.part(round * len, len), job.landing.at(0))?;
        let uploaded = rig.marker(up)?;
        rig.wait_on_stream(down, uploaded)?;
        expected.resize(expected.len() + len as usize, job.round);
    }
    rig.marker(up).and_then(|last| rig.wait(last))?;
    rig.ensure_holds(up, target, &expected, "bytes that went through pinned memory unseen")
}
