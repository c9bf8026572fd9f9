//! The time to take 40 GiB from an empty cache, under PyTorch's two allocators and under devheap.

use anyhow::Result;
use serde::Deserialize;

use super::{Allocator, Job, Results};
use crate::checks::Subject;
use crate::finding::{Finding, Verdict, mebibytes, size};
use crate::spread::Spread;

/// The most that devheap may take, as a multiple of expandable mode's time.
const TARGET: f64 = 1.0;

/// What one process of `cold_start.py` saw. Every process has the same shapes.
#[derive(Deserialize)]
struct Run {
    shapes: Vec<Shape>,
    results: Results,
}

/// One way to divide the memory into tensors.
#[derive(Deserialize)]
struct Shape {
    name: String,
    tensors: u64,
    live_bytes: u64,
    reserved_bytes: u64,
    /// In each round. There is at least one.
    allocate_seconds: Vec<f64>,
    release_seconds: Vec<f64>,
}

pub fn run(subject: Subject) -> Result<Finding> {
    Job::check(subject, "cold_start", |job| {
        job.require_own_memory()?;
        // Half of the time is left for starting Python, and for rounds that are under way.
        let time = subject.time_left() / 6;
        let mut runs = Vec::new();
        for allocator in Allocator::ALL {
            runs.push(job.run_within(allocator, time)?);
            (subject.keep)(&with_details(Finding::new(Verdict::Measured, ""), &runs))?;
        }
        let [default, expandable, devheap] = &runs[..] else { unreachable!("there are three allocators") };
        Ok(with_details(judge(default, expandable, devheap, job.is_emulated, subject.quick), &runs))
    })
}

fn millis(seconds: &[f64]) -> Spread {
    Spread::of(seconds.iter().map(|seconds| 1e3 * seconds))
}

fn judge(default: &Run, expandable: &Run, devheap: &Run, is_emulated: bool, quick: bool) -> Finding {
    let (mut is_missed, mut figures) = (false, Vec::new());
    for ((ours, expandable), default) in devheap.shapes.iter().zip(&expandable.shapes).zip(&default.shapes) {
        let over = |theirs: &Shape| millis(&ours.allocate_seconds).over(millis(&theirs.allocate_seconds));
        is_missed |= over(expandable).median > TARGET;
        figures.push(format!(
            "{} as {}: {:.2} times expandable mode's time, {:.2} times the default's",
            size(ours.live_bytes),
            ours.name,
            over(expandable),
            over(default),
        ));
    }
    let (verdict, judgement) = match (is_emulated || quick, is_missed) {
        (true, _) => (Verdict::Measured, "is not judged in a quick run or on an emulated device"),
        (false, true) => (Verdict::Missed, "is missed"),
        (false, false) => (Verdict::Passed, "is met"),
    };
    let summary =
        format!("{}; the target of {TARGET} times expandable mode's {judgement}", figures.join("; "));
    // This job runs no kernel, so all of its results count on any device.
    match devheap.results.judge(Vec::new(), false, summary) {
        finding if finding.verdict == Verdict::Passed => Finding { verdict, ..finding },
        failed => failed,
    }
}

fn with_details(mut finding: Finding, runs: &[Run]) -> Finding {
    for (allocator, run) in Allocator::ALL.iter().zip(runs) {
        for shape in &run.shapes {
            let figures = format!(
                "{} for {} tensors, and {:.1} the first time; {} to give back; {} rounds; {} reserved",
                millis(&shape.allocate_seconds),
                shape.tensors,
                millis(&shape.allocate_seconds[..1]).median,
                millis(&shape.release_seconds),
                shape.allocate_seconds.len(),
                mebibytes(shape.reserved_bytes),
            );
            finding = finding.with(format_args!("{}: {}", allocator.name(), shape.name), figures);
        }
    }
    finding
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timed(seconds: [f64; 3]) -> Run {
        let shape = Shape {
            name: "one tensor".into(),
            tensors: 1,
            live_bytes: 40 << 30,
            reserved_bytes: 40 << 30,
            allocate_seconds: seconds.into(),
            release_seconds: seconds.into(),
        };
        Run { shapes: vec![shape], results: Results::default() }
    }

    #[test]
    fn a_slow_start_misses_its_target_and_only_a_wrong_result_fails() {
        let judge =
            |ours: &Run, is_emulated| judge(&timed([0.1; 3]), &timed([0.2; 3]), ours, is_emulated, false);
        judge(&timed([0.9, 0.2, 0.1]), false).assert_is(Verdict::Passed, "is met");
        let mut slow = timed([0.4, 0.3, 0.1]);
        judge(&slow, false)
            .assert_is(Verdict::Missed, "1.50 (0.50 to 2.00) times expandable mode's time, 3.00");
        judge(&slow, true).assert_is(Verdict::Measured, "not judged");
        slow.results.wrong_copies.push("a stamp".into());
        judge(&slow, true).assert_is(Verdict::Failed, "a stamp");
    }
}
