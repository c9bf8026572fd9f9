//! Many threads replaying one trace at once. PyTorch's peer does the same for `--threads`.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cpu_time::ProcessTime;
use devheap_trace::Trace;

use crate::replay::{Allocator, Replay};
use crate::timing::{MIN_REPEATS, WARM_UP_REPEATS, median, ns_per};

/// Many time slices long, so that threads which outnumber the cores really interleave.
const ROUND: Duration = Duration::from_millis(100);

/// Time per operation, counting the operations of all threads.
pub struct Cost {
    pub wall_ns: f64,
    pub cpu_ns: f64,
}

/// Runs a thread on each of `streams`, and returns the medians over warm rounds.
pub fn measure(streams: &[&impl Allocator], trace: &Trace) -> Result<Cost> {
    let rounds =
        (0..WARM_UP_REPEATS + MIN_REPEATS).map(|_| round(streams, trace)).collect::<Result<Vec<_>>>()?;
    let warm_median =
        |figure: fn(&Cost) -> f64| median(rounds[WARM_UP_REPEATS..].iter().map(figure).collect());
    Ok(Cost { wall_ns: warm_median(|cost| cost.wall_ns), cpu_ns: warm_median(|cost| cost.cpu_ns) })
}

fn round(streams: &[&impl Allocator], trace: &Trace) -> Result<Cost> {
    let (wall, cpu) = (Instant::now(), ProcessTime::now());
    let ops = thread::scope(|scope| {
        let workers: Vec<_> = streams
            .iter()
            .map(|&stream| scope.spawn(move || replay_until(stream, trace, wall + ROUND)))
            .collect();
        workers.into_iter().map(|worker| worker.join().expect("a replay does not panic")).sum::<Result<u64>>()
    })?;
    Ok(Cost { wall_ns: ns_per(wall.elapsed(), ops), cpu_ns: ns_per(cpu.elapsed(), ops) })
}

/// Returns how many allocations and frees it made.
fn replay_until(stream: &impl Allocator, trace: &Trace, deadline: Instant) -> Result<u64> {
    let mut replay = Replay::new(stream, trace);
    let mut allocs = 0;
    loop {
        replay.play(|_| allocs += 1)?;
        replay.rewind()?;
        if Instant::now() >= deadline {
            return Ok(2 * allocs);
        }
    }
}
