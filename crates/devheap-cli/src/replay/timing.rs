//! `--time`: the CPU time of an operation on a warm heap.

use std::time::Duration;

use devheap::sim::SimDevice;
use devheap::{Buffer, Error};
use devheap_trace::{Row, Trace};
use rustix::time::{ClockId, clock_gettime};

use super::last_step::LastStep;
use super::rig::{Rig, Settings};
use super::run::{Costs, Run};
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
    pub(super) is_of_planned_steps: bool,
}

impl Timing {
    fn of(mut times: Vec<f64>, driver_calls: u64) -> Option<Self> {
        times.sort_by(f64::total_cmp);
        let repeats = times.len();
        let [min, p25, median, p75] = [0, 1, 2, 3].map(|quarters| times.get(repeats * quarters / 4).copied());
        Some(Self {
            min: min?,
            p25: p25?,
            median: median?,
            p75: p75?,
            repeats,
            driver_calls,
            is_of_planned_steps: false,
        })
    }
}

/// There is no timing of a trace with no operations, or of one whose repeats do not fit.
pub(super) fn measure(trace: &Trace, settings: Settings, run: &Run) -> Result<Option<Timing>> {
    if trace.ops() == 0 {
        return Ok(None);
    }
    // glibc's locks skip their atomic instructions until a second thread has existed.
    let _ = std::thread::spawn(|| ()).join();
    let (rig, mut buffers) = (Rig::new(trace, settings)?, no_buffers(trace));
    let is_planned = run.last_step.is_some_and(Costs::went_as_planned);
    // A job does not set its model up again, and a heap that saw it do so would drop its plan.
    let timing = match is_planned.then(|| LastStep::of(trace.rows())).flatten() {
        Some(step) => {
            time(step.lead_in, &rig, &mut buffers)?;
            let timing = warm_repeats(step.rows, &rig, buffers, |buffers| step.carry_over(buffers))?;
            timing.map(|timing| Timing { is_of_planned_steps: true, ..timing })
        }
        None => warm_repeats(trace.rows(), &rig, buffers, |buffers| buffers.fill_with(|| None))?,
    };
    Ok(timing)
}

/// `rewind` leaves the buffers as the rows expect to find them.
fn warm_repeats(
    rows: &[Row],
    rig: &Rig,
    mut buffers: Vec<Option<Buffer>>,
    rewind: impl Fn(&mut [Option<Buffer>]),
) -> Result<Option<Timing>> {
    let ops = rows.iter().filter(|row| !matches!(row, Row::Step | Row::Oom { .. })).count();
    let progress = terminal::progress("Timing", (WARM_UPS + MIN_REPEATS) as u64);
    let mut times = Vec::new();
    let (mut end, mut calls_before) = (Duration::ZERO, 0);
    while times.len() < WARM_UPS + MIN_REPEATS || cpu_time() < end {
        let played = time(rows, rig, &mut buffers);
        if let Err(Error::OutOfMemory(_)) = played {
            terminal::complain(
                "no timing: the trace fits once, but not when it is repeated; raise --capacity",
            );
            return Ok(None);
        }
        times.push(played?.as_nanos() as f64 / ops as f64);

        rewind(&mut buffers);
        rig.drain()?;
        progress.inc(1);
        if times.len() == WARM_UPS {
            (end, calls_before) = (cpu_time() + MIN_TIME, rig.backend().usage().driver_calls);
        }
    }
    Ok(Timing::of(times.split_off(WARM_UPS), rig.backend().usage().driver_calls - calls_before))
}

fn no_buffers(trace: &Trace) -> Vec<Option<Buffer>> {
    std::iter::repeat_with(|| None).take(trace.slots()).collect()
}

fn time(rows: &[Row], rig: &Rig, buffers: &mut [Option<Buffer>]) -> Result<Duration, Error> {
    let start = cpu_time();
    match rig.device.simulator() {
        Some(simulator) => play(rows, rig, buffers, simulator),
        None => play(rows, rig, buffers, &RealTime),
    }?;
    Ok(cpu_time() - start)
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
fn play(rows: &[Row], rig: &Rig, buffers: &mut [Option<Buffer>], clock: &impl Clock) -> Result<(), Error> {
    let streams = &rig.streams[..];
    for &row in rows {
        clock.row();
        // Two tests are cheaper than the jump table that one `match` becomes.
        if let Row::Alloc { slot, size, stream } = row {
            buffers[slot as usize] = Some(streams[usize::from(stream)].alloc(size)?);
        } else if let Row::Free { slot } = row {
            buffers[slot as usize] = None;
        } else {
            play_rare(row, rig, buffers, clock)?;
        }
    }
    Ok(())
}

#[cold]
fn play_rare(row: Row, rig: &Rig, buffers: &[Option<Buffer>], clock: &impl Clock) -> Result<(), Error> {
    match row {
        Row::Record { slot, stream } => {
            buffers[slot as usize].iter().try_for_each(|buffer| buffer.record_use(rig.stream(stream)))
        }
        Row::Oom { .. } => Ok(()),
        _ => {
            clock.step();
            if rig.settings.learn {
                rig.heap.mark_step();
            }
            Ok(())
        }
    }
}
