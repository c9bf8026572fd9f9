//! A training loop under PyTorch's two allocators and under devheap, whose runs are held to PyTorch's own.

use std::time::Instant;

use anyhow::Result;
use serde::Deserialize;

use super::{Allocator, Job};
use crate::checks::Subject;
use crate::finding::{Finding, Verdict, mebibytes};
use crate::spread::Spread;

/// How much longer than with PyTorch's default allocator a step may take.
const ALLOWED_SLOWDOWN: f64 = 0.01;

/// What one process of `train.py` saw.
#[derive(Clone, Deserialize)]
struct Run {
    torch_version: String,
    /// Each step's loss, as the bits of an `f32`.
    loss_bits: Vec<u32>,
    step_seconds: f64,
    peak_reserved_bytes: u64,
    /// How far the driver's free memory fell, for kernels and libraries too.
    driver_bytes: u64,
}

/// At least one run with each allocator.
struct Runs {
    default: Vec<Run>,
    expandable: Vec<Run>,
    devheap: Vec<Run>,
}

pub fn run(subject: Subject) -> Result<Finding> {
    Job::check(subject, "train", |job| {
        let mut runs = Allocator::ALL.map(|_| Vec::new());
        // Each allocator goes first once, so that a card that is warming up favours none.
        for round in 0..if subject.quick { 1 } else { runs.len() } {
            let start = Instant::now();
            for turn in 0..runs.len() {
                let index = (round + turn) % runs.len();
                runs[index].push(job.run(Allocator::ALL[index])?);
            }
            if subject.time_left() < start.elapsed().mul_f64(1.25) {
                break;
            }
        }
        let [default, expandable, devheap] = runs;
        let runs = Runs { default, expandable, devheap };
        Ok(if job.is_emulated { runs.rehearsed() } else { runs.judged(subject.quick) })
    })
}

fn step_seconds(runs: &[Run]) -> Spread {
    Spread::of(runs.iter().map(|run| run.step_seconds))
}

fn peak_reserved(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.peak_reserved_bytes).max().unwrap_or(0)
}

impl Runs {
    /// The finding on a real device. The steps of a quick run are too few to time.
    fn judged(&self, quick: bool) -> Finding {
        let slowdown = step_seconds(&self.devheap).over(step_seconds(&self.default)).map(|ratio| ratio - 1.0);
        let mut faults = Vec::from_iter(self.fault_in_losses());
        if peak_reserved(&self.devheap) > peak_reserved(&self.expandable) {
            faults.push("more is reserved than in expandable mode".into());
        }
        let (verdict, judgement) = if !faults.is_empty() {
            (Verdict::Failed, faults.join("; "))
        } else if slowdown.median > ALLOWED_SLOWDOWN && !quick {
            (
                Verdict::Missed,
                format!("identical losses, but a step is more than {}% slower", 100.0 * ALLOWED_SLOWDOWN),
            )
        } else {
            (Verdict::Passed, "identical losses".into())
        };
        let remark = if quick { ", not judged in a quick run" } else { "" };
        let Spread { median, least, most } = slowdown.map(|share| 100.0 * share);
        let summary = format!(
            "{judgement}; step time {median:+.2}% ({least:+.2}% to {most:+.2}%){remark}; {}",
            self.memory()
        );
        self.with_details(Finding::new(verdict, summary))
    }

    /// The finding on a stand-in, whose kernels compute nothing and take no time.
    fn rehearsed(&self) -> Finding {
        let summary = format!(
            "{}; these are not a GPU's figures, and losses, time and memory are not judged on an emulated device",
            self.memory()
        );
        self.with_details(Finding::new(Verdict::Measured, summary))
    }

    fn fault_in_losses(&self) -> Option<String> {
        let expected = &self.default[0].loss_bits;
        let first_difference = |run: &Run| {
            let steps = expected.len().max(run.loss_bits.len());
            (0..steps).find(|&step| run.loss_bits.get(step) != expected.get(step))
        };
        if expected.is_empty() || expected.iter().any(|&bits| !f32::from_bits(bits).is_finite()) {
            return Some("PyTorch's own losses are not finite, so ours cannot be checked".into());
        }
        if self.default.iter().chain(&self.expandable).any(|run| first_difference(run).is_some()) {
            return Some("PyTorch's own runs differ in their losses, so ours cannot be checked".into());
        }
        let step = self.devheap.iter().filter_map(first_difference).min()?;
        Some(format!("the losses differ from step {}", step + 1))
    }

    fn memory(&self) -> String {
        let (ours, theirs) = (peak_reserved(&self.devheap), peak_reserved(&self.expandable));
        format!("{} reserved, against {} in expandable mode", mebibytes(ours), mebibytes(theirs))
    }

    fn with_details(&self, finding: Finding) -> Finding {
        let Run { torch_version, loss_bits, .. } = &self.default[0];
        let finding = finding.with("PyTorch", torch_version).with("Steps in a run", loss_bits.len());
        let allocators =
            [("Default", &self.default), ("Expandable", &self.expandable), ("devheap", &self.devheap)];
        allocators.into_iter().fold(finding, |finding, (name, runs)| {
            let times: Vec<_> = runs.iter().map(|run| format!("{:.3} ms", 1e3 * run.step_seconds)).collect();
            finding
                .with(format_args!("{name}: a step, in each run"), times.join(", "))
                .with(format_args!("{name}: peak reserved"), mebibytes(peak_reserved(runs)))
                .with(
                    format_args!("{name}: taken from the driver at the end"),
                    mebibytes(runs[0].driver_bytes),
                )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three equal runs with each allocator.
    fn level() -> Runs {
        let run = Run {
            torch_version: "2.11.0".into(),
            loss_bits: [9.0, 8.5, 8.25].map(f32::to_bits).to_vec(),
            step_seconds: 0.1,
            peak_reserved_bytes: 1 << 30,
            driver_bytes: 1 << 30,
        };
        Runs { default: vec![run.clone(); 3], expandable: vec![run.clone(); 3], devheap: vec![run; 3] }
    }

    fn changed(change: impl FnOnce(&mut Runs)) -> Runs {
        let mut runs = level();
        change(&mut runs);
        runs
    }

    #[track_caller]
    fn assert_finds(finding: Finding, verdict: Verdict, phrase: &str) {
        finding.assert_is(verdict, phrase);
    }

    #[test]
    fn one_bit_of_one_loss_in_one_run_fails() {
        assert_finds(level().judged(false), Verdict::Passed, "identical losses");
        let flipped = changed(|runs| runs.devheap[2].loss_bits[1] ^= 1);
        assert_finds(flipped.judged(false), Verdict::Failed, "differ from step 2");
        let short = changed(|runs| runs.devheap[1].loss_bits.truncate(2));
        assert_finds(short.judged(true), Verdict::Failed, "differ from step 3");
    }

    #[test]
    fn a_baseline_that_proves_nothing_does_not_pass() {
        let unsteady = changed(|runs| runs.expandable[1].loss_bits[0] ^= 1);
        assert_finds(unsteady.judged(false), Verdict::Failed, "PyTorch's own runs differ");
        let diverged = changed(|Runs { default, expandable, devheap }| {
            let all = default.iter_mut().chain(expandable).chain(devheap);
            all.for_each(|run| run.loss_bits[2] = f32::NAN.to_bits());
        });
        assert_finds(diverged.judged(false), Verdict::Failed, "not finite");
    }

    #[test]
    fn the_median_step_may_be_one_percent_slower() {
        let timed = |seconds: [f64; 3]| {
            changed(|runs| runs.devheap.iter_mut().zip(seconds).for_each(|(run, s)| run.step_seconds = s))
        };
        assert_finds(timed([0.1009, 0.2, 0.1]).judged(false), Verdict::Passed, "+0.90%");
        assert_finds(timed([0.05; 3]).judged(false), Verdict::Passed, "-50.00%");
        assert_finds(
            timed([0.1011, 0.2, 0.1]).judged(false),
            Verdict::Missed,
            "more than 1% slower; step time +1.10% (+0.00% to +100.00%)",
        );
        let mut slow_and_wrong = timed([0.2; 3]);
        slow_and_wrong.devheap[0].loss_bits[0] ^= 1;
        assert_finds(slow_and_wrong.judged(false), Verdict::Failed, "the losses differ");
        assert_finds(timed([0.2; 3]).judged(true), Verdict::Passed, "not judged in a quick run");
    }

    #[test]
    fn a_byte_more_than_expandable_mode_fails() {
        let larger = changed(|runs| {
            runs.default.iter_mut().for_each(|run| run.peak_reserved_bytes *= 2);
            runs.devheap[1].peak_reserved_bytes += 1;
        });
        assert_finds(larger.judged(false), Verdict::Failed, "more is reserved");
    }

    #[test]
    fn a_rehearsal_neither_passes_nor_fails() {
        for runs in [level(), changed(|runs| runs.devheap[0].loss_bits[0] ^= 1)] {
            assert_finds(runs.rehearsed(), Verdict::Measured, "not a GPU's figures");
        }
    }
}
