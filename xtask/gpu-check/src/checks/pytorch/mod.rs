//! The checks on PyTorch. Each is a job in Python, which reports what it saw, and a judge of that in Rust.

pub mod cold_start;
pub mod full_device;
pub mod graph;
pub mod out_of_memory;
pub mod train;

use std::cell::Cell;
use std::error::Error;
use std::io::ErrorKind;
use std::process::Command;
use std::time::Duration;
use std::{env, fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use devheap::BackendKind;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Subject;
use super::room::can_be_filled;
use crate::finding::{Finding, Verdict};

const FILES: [(&str, &str); 7] = [
    ("run_job.py", include_str!("jobs/run_job.py")),
    ("results.py", include_str!("jobs/results.py")),
    ("cold_start.py", include_str!("jobs/cold_start.py")),
    ("full_device.py", include_str!("jobs/full_device.py")),
    ("graph.py", include_str!("jobs/graph.py")),
    ("out_of_memory.py", include_str!("jobs/out_of_memory.py")),
    ("train.py", include_str!("jobs/train.py")),
];

/// The folder beside this program in which a bundle carries the Python package.
const PACKAGE_FOLDER: &str = "python";

#[derive(Clone, Copy, PartialEq)]
enum Allocator {
    Default,
    Expandable,
    Devheap,
}

impl Allocator {
    const ALL: [Self; 3] = [Self::Default, Self::Expandable, Self::Devheap];

    fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Expandable => "expandable",
            Self::Devheap => "devheap",
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome<T> {
    Done(T),
    Unavailable(String),
}

/// Why a check does not apply here.
#[derive(Debug)]
struct Skip(String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Skip {}

/// One of the files in `jobs`, on one device.
struct Job<'a> {
    subject: Subject<'a>,
    name: &'static str,
    is_emulated: bool,
    can_fill_device: bool,
    has_run: Cell<bool>,
}

impl Job<'_> {
    /// Runs a check, which is skipped if its first run finds no PyTorch that can use the device.
    fn check(
        subject: Subject,
        name: &'static str,
        judge: impl FnOnce(&Job) -> Result<Finding>,
    ) -> Result<Finding> {
        if subject.name.backend != BackendKind::Cuda {
            return Ok(Finding::new(Verdict::Skipped, "devheap serves PyTorch only on CUDA devices"));
        }
        let device = subject.name.open()?;
        let (is_emulated, can_fill_device) = (device.info().is_emulated, can_be_filled(&*device)?);
        // An open device would keep memory from the job.
        drop(device);
        let job = Job { subject, name, is_emulated, can_fill_device, has_run: Cell::new(false) };
        judge(&job).or_else(|error| Ok(Finding::new(Verdict::Skipped, error.downcast::<Skip>()?)))
    }

    /// Skips the check if the device's memory is the host's.
    fn require_own_memory(&self) -> Result<()> {
        ensure!(self.can_fill_device, Skip("filling this device would take the host's memory".into()));
        Ok(())
    }

    fn run<T: DeserializeOwned>(&self, allocator: Allocator) -> Result<T> {
        self.run_within(allocator, self.subject.time_left())
    }

    /// Runs the job in a new process. One that repeats its work starts no repeat after `time`.
    fn run_within<T: DeserializeOwned>(&self, allocator: Allocator, time: Duration) -> Result<T> {
        let (subject, name, allocator) = (self.subject, self.name, allocator.name());
        let folder = tempfile::tempdir()?;
        FILES.iter().try_for_each(|(file, text)| fs::write(folder.path().join(file), text))?;
        let output = folder.path().join("outcome.json");
        let inherited = env::var_os("PYTHONPATH");
        let package = env::current_exe()?.with_file_name(PACKAGE_FOLDER);
        let path = env::join_paths([package].into_iter().chain(inherited.iter().flat_map(env::split_paths)))?;
        let status = Command::new(subject.python)
            .arg(folder.path().join("run_job.py"))
            .args([
                name,
                allocator,
                &subject.name.ordinal.to_string(),
                if subject.quick { "quick" } else { "full" },
            ])
            .arg(time.as_secs_f64().to_string())
            .arg(&output)
            .env("PYTHONPATH", path)
            .status();
        let outcome = match status {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Outcome::Unavailable(format!("there is no {}", subject.python.display()))
            }
            status => {
                let status = status.with_context(|| format!("cannot start {}", subject.python.display()))?;
                ensure!(status.success(), "{name}.py with the {allocator} allocator ended with {status}");
                serde_json::from_slice(
                    &fs::read(output).with_context(|| format!("{name}.py wrote no result"))?,
                )?
            }
        };
        match (outcome, self.has_run.replace(true)) {
            (Outcome::Done(figures), _) => Ok(figures),
            (Outcome::Unavailable(why), false) => bail!(Skip(format!("{why}; see --python"))),
            (Outcome::Unavailable(why), true) => bail!("{why}, with the {allocator} allocator"),
        }
    }
}

/// The results that a job compared with the CPU's, as `results.py` collects them.
#[derive(Default, Deserialize)]
struct Results {
    compared: u64,
    /// Those that only copies made.
    wrong_copies: Vec<String>,
    /// Those that kernels computed. A stand-in's kernels compute nothing.
    wrong_computations: Vec<String>,
}

impl Results {
    /// Passed with `summary`, unless a result is wrong or there are other `faults`.
    fn judge(&self, mut faults: Vec<String>, is_emulated: bool, summary: impl fmt::Display) -> Finding {
        let computations = if is_emulated { &[][..] } else { &self.wrong_computations };
        let wrong: Vec<_> = self.wrong_copies.iter().chain(computations).collect();
        if let Some(first) = wrong.first() {
            faults.push(format!("{} of {} results are wrong, first {first}", wrong.len(), self.compared));
        }
        let remark =
            if is_emulated { "; what kernels compute is not judged on an emulated device" } else { "" };
        Finding::unless(&faults, format_args!("{summary}{remark}"))
            .with("Results compared with the CPU's", self.compared)
            .with("Wrong copies", self.wrong_copies.len())
            .with("Wrong computations", self.wrong_computations.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_copy_fails_anywhere_and_a_wrong_computation_on_a_real_device() {
        let judge = |results: &Results, is_emulated| results.judge(Vec::new(), is_emulated, "fine");
        judge(&Results::default(), false).assert_is(Verdict::Passed, "fine");
        let copy = Results { compared: 2, wrong_copies: vec!["a stamp".into()], ..Results::default() };
        judge(&copy, true).assert_is(Verdict::Failed, "1 of 2 results are wrong, first a stamp");
        let product = Results { wrong_computations: vec!["the product".into()], ..Results::default() };
        judge(&product, false).assert_is(Verdict::Failed, "the product");
        judge(&product, true).assert_is(Verdict::Passed, "not judged");
    }
}
