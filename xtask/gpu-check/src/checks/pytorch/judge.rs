//! Holds devheap's training runs to PyTorch's own.

use serde::Deserialize;

use crate::checks::median;
use crate::finding::{Finding, Verdict};

/// How much longer than with PyTorch's default allocator a step may take.
const ALLOWED_SLOWDOWN: f64 = 0.01;

/// What one process of `train.py` saw.
#[derive(Clone, Deserialize)]
pub struct Run {
    torch_version: String,
    /// Each step's loss, as the bits of an `f32`.
    loss_bits: Vec<u32>,
    step_seconds: f64,
    peak_reserved_bytes: u64,
    /// How far the driver's free memory fell, for kernels and libraries too.
    driver_bytes: u64,
}

/// At least one run with each allocator.
pub struct Runs {
    pub default: Vec<Run>,
    pub expandable: Vec<Run>,
    pub devheap: Vec<Run>,
}

fn step_seconds(runs: &[Run]) -> f64 {
    median(runs.iter().map(|run| run.step_seconds).collect())
}

fn peak_reserved(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.peak_reserved_bytes).max().unwrap_or(0)
}

/// Fine enough to show a difference of one page.
fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

impl Runs {
    /// The finding on a real device. The steps of a quick run are too few to time.
    pub fn judged(&self, quick: bool) -> Finding {
        let slowdown = step_seconds(&self.devheap) / step_seconds(&self.default) - 1.0;
        let mut misses = Vec::from_iter(self.fault_in_losses());
        if slowdown > ALLOWED_SLOWDOWN && !quick {
            misses.push(format!("a step is more than {}% slower", 100.0 * ALLOWED_SLOWDOWN));
        }
        if peak_reserved(&self.devheap) > peak_reserved(&self.expandable) {
            misses.push("more is reserved than in expandable mode".into());
        }
        let (verdict, judgement) = if misses.is_empty() {
            (Verdict::Passed, "identical losses".into())
        } else {
            (Verdict::Failed, misses.join("; "))
        };
        let remark = if quick { ", not judged in a quick run" } else { "" };
        let summary = format!("{judgement}; step time {:+.2}%{remark}; {}", 100.0 * slowdown, self.memory());
        self.with_details(Finding::new(verdict, summary))
    }

    /// The finding on a stand-in, whose kernels compute nothing and take no time.
    pub fn rehearsed(&self) -> Finding {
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
        assert!(finding.verdict == verdict && finding.summary.contains(phrase), "{finding:?}");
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
        assert_finds(timed([0.1011, 0.2, 0.1]).judged(false), Verdict::Failed, "more than 1% slower");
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
