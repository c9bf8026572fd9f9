//! `--time`: the CPU time of an operation on a warm heap.

use std::time::Duration;

use devheap::sim::SimDevice;
use devheap::trace::{Row, Trace};
use devheap::{Buffer, Error, Stream};
use rustix::time::{ClockId, clock_gettime};

use super::rig::{Rig, Settings};
use crate::status::Result;
use crate::terminal;

const WARM_UPS: usize = 2;
const MIN_REPEATS: usize = 9;
const MIN_TIME: Duration = Duration::from_millis(500);

/// Nanoseconds per operation, over the timed repeats.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub(super) min: f64,
    pub(super) p25: f64,
    pub(super) median: f64,
    pub(super) p75: f64,
    pub(super) repeats: usize,
    /// In all of the timed repeats together.
    pub(super) driver_calls: u64,
}

/// There is no timing of a trace with no operations, or of one whose repeats do not fit.
pub(super) fn measure(trace: &Trace, settings: Settings) -> Result<Option<Timing>> {
    if trace.ops() == 0 {
        return Ok(None);
    }
    // glibc's locks skip their atomic instructions until a second thread has existed.
    let _ = std::thread::spawn(|| ()).join();

    let rig = Rig::new(trace, settings)?;
    let progress = terminal::progress("Timing", (WARM_UPS + MIN_REPEATS) as u64);
    let mut buffers: Vec<_> = std::iter::repeat_with(|| None).take(trace.slots()).collect();
    let mut times = Vec::new();
    let (mut end, mut calls_before) = (Duration::ZERO, 0);
    while times.len() < WARM_UPS + MIN_REPEATS || cpu_time() < end {
        let start = cpu_time();
        let played = match rig.device.simulator() {
            Some(simulator) => play(trace.rows(), &rig.streams, &mut buffers, simulator),
            None => play(trace.rows(), &rig.streams, &mut buffers, &RealTime),
        };
        times.push((cpu_time() - start).as_nanos() as f64 / trace.ops() as f64);
        if let Err(Error::OutOfMemory(_)) = played {
            terminal::complain(
                "no timing: the trace fits once, but not when it is repeated; raise --capacity",
            );
            return Ok(None);
        }
        played?;

        buffers.fill_with(|| None);
        rig.drain()?;
        progress.inc(1);
        if times.len() == WARM_UPS {
            (end, calls_before) = (cpu_time() + MIN_TIME, rig.backend().usage().driver_calls);
        }
    }

    let times = &mut times[WARM_UPS..];
    times.sort_by(f64::total_cmp);
    let repeats = times.len();
    let [min, p25, median, p75] = [0, 1, 2, 3].map(|quarters| times[repeats * quarters / 4]);
    let driver_calls = rig.backend().usage().driver_calls - calls_before;
    Ok(Some(Timing { min, p25, median, p75, repeats, driver_calls }))
}

/// This thread's own, which leaves out time spent waiting for a core.
fn cpu_time() -> Duration {
    let now = clock_gettime(ClockId::ThreadCPUTime);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// How the device's time passes in a timed repeat.
trait Clock {
    fn row(&self) {}
    fn step(&self) {}
}

/// A real device needs no help, and has no work queued that a `step` would wait for.
struct RealTime;

impl Clock for RealTime {}

impl Clock for SimDevice {
    #[inline]
    fn row(&self) {
        self.advance();
    }

    fn step(&self) {
        self.drain();
    }
}

/// The timed loop. Whatever is added here is charged to the heap.
#[inline(never)]
fn play(
    rows: &[Row],
    streams: &[Stream],
    buffers: &mut [Option<Buffer>],
    clock: &impl Clock,
) -> Result<(), Error> {
    for &row in rows {
        clock.row();
        // Two tests are cheaper than the jump table that one `match` becomes.
        if let Row::Alloc { slot, size, stream } = row {
            buffers[slot as usize] = Some(streams[usize::from(stream)].alloc(size)?);
        } else if let Row::Free { slot } = row {
            buffers[slot as usize] = None;
        } else {
            play_rare(row, streams, buffers, clock)?;
        }
    }
    Ok(())
}

#[cold]
fn play_rare(
    row: Row,
    streams: &[Stream],
    buffers: &[Option<Buffer>],
    clock: &impl Clock,
) -> Result<(), Error> {
    match row {
        Row::Record { slot, stream } => buffers[slot as usize]
            .iter()
            .try_for_each(|buffer| buffer.record_use(&streams[usize::from(stream)])),
        Row::Oom { .. } => Ok(()),
        _ => {
            clock.step();
            Ok(())
        }
    }
}
