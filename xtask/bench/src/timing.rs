//! The timing method that PyTorch's peer and `devheap replay --time` also use.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use cpu_time::ThreadTime;

pub const WARM_UP_REPEATS: usize = 2;
pub const MIN_REPEATS: usize = 9;
const MIN_TIME: Duration = Duration::from_millis(500);

/// The median of the times that `repeat` returns once it is warm, in nanoseconds for each of its `ops`.
pub fn warm_median_ns(ops: u64, mut repeat: impl FnMut() -> Result<Duration>) -> Result<f64> {
    // glibc skips atomic instructions until a second thread has existed, and a real process has one.
    thread::scope(|scope| drop(scope.spawn(|| ())));
    for _ in 0..WARM_UP_REPEATS {
        repeat()?;
    }
    let start = ThreadTime::now();
    let mut samples = Vec::new();
    while samples.len() < MIN_REPEATS || start.elapsed() < MIN_TIME {
        samples.push(ns_per(repeat()?, ops));
    }
    Ok(median(samples))
}

/// The CPU time that this thread spends in `work`, which leaves out waiting for a core.
pub fn cpu_time(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = ThreadTime::now();
    work()?;
    Ok(start.elapsed())
}

pub fn ns_per(time: Duration, ops: u64) -> f64 {
    time.as_nanos() as f64 / ops as f64
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
