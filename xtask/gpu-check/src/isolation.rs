//! Each check runs in a process of its own, so that a crash, a hang or a lost device ends only that check.

use std::env;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use devheap::DeviceName;
use wait_timeout::ChildExt;

use crate::Options;
use crate::checks::{CHECKS, Check, Subject};
use crate::finding::{Finding, Verdict};

/// How much of an unfinished or failed check's output goes into the report.
const LAST_LINES: usize = 20;

/// A process that is stuck inside a driver may never end, even when it is killed.
const WAIT_AFTER_KILL: Duration = Duration::from_secs(5);

/// How long after its time is up a check may take to be stopped and reported.
pub const TIME_TO_STOP: Duration = WAIT_AFTER_KILL.saturating_add(Duration::from_secs(1));

/// Runs the check until its time limit or `ends_at`, whichever comes first.
pub fn run(check: &Check, device: DeviceName, options: &Options, ends_at: Instant) -> Finding {
    let seconds = ends_at.saturating_duration_since(Instant::now()).as_secs();
    if seconds == 0 {
        return Finding::new(Verdict::LeftOut, "not started before the deadline; see --deadline");
    }
    supervise(check, device, options, seconds.min(options.time_limit.into())).unwrap_or_else(|error| {
        Finding::new(Verdict::Failed, format_args!("cannot run the check: {error:#}"))
    })
}

fn supervise(check: &Check, device: DeviceName, options: &Options, seconds: u64) -> Result<Finding> {
    let folder = tempfile::tempdir()?;
    let (finding_path, log_path) = (folder.path().join("finding.json"), folder.path().join("log"));
    let log = File::create(&log_path)?;
    let mut child = Command::new(env::current_exe()?)
        .args(["--isolated", "--check", check.name, "--device", &device.to_string()])
        .args(["--time-limit", &seconds.to_string(), "--output"])
        .arg(&finding_path)
        .arg("--python")
        .arg(&options.python)
        .args(options.quick.then_some("--quick"))
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?;
    let cut_short = |verdict, why| with_what_was_kept(Finding::new(verdict, why), &finding_path);
    let mut finding = match child.wait_timeout(Duration::from_secs(seconds))? {
        Some(status) if status.success() => read(&finding_path)?,
        Some(status) => cut_short(Verdict::Failed, format!("the check's process ended with {status}")),
        None => {
            child.kill()?;
            child.wait_timeout(WAIT_AFTER_KILL)?;
            if seconds < options.time_limit.into() {
                cut_short(
                    Verdict::LeftOut,
                    format!("stopped at the deadline, after {seconds}s; see --deadline"),
                )
            } else {
                cut_short(Verdict::Failed, format!("stopped at the time limit of {seconds}s"))
            }
        }
    };
    if matches!(finding.verdict, Verdict::Failed | Verdict::LeftOut) {
        let log = fs::read(log_path)?;
        let log = String::from_utf8_lossy(&log);
        for line in log.lines().skip(log.lines().count().saturating_sub(LAST_LINES)) {
            finding = finding.with("Output", line);
        }
    }
    Ok(finding)
}

/// The child's side.
pub fn serve(options: &Options) -> Result<()> {
    let check = CHECKS.iter().find(|check| check.name == options.checks[0]).context("no such check")?;
    let subject = Subject {
        name: options.devices[0],
        quick: options.quick,
        python: &options.python,
        ends_at: Instant::now() + Duration::from_secs(options.time_limit.into()),
        keep: &|finding| write(finding, &options.output),
    };
    let finding = (check.run)(subject).unwrap_or_else(|error| {
        with_what_was_kept(Finding::new(Verdict::Failed, format_args!("{error:#}")), &options.output)
    });
    write(&finding, &options.output)
}

/// Adds the figures that the check had when it last called [`Subject::keep`].
fn with_what_was_kept(finding: Finding, path: &Path) -> Finding {
    match read(path) {
        Ok(kept) => Finding { details: kept.details, listings: kept.listings, ..finding },
        Err(_) => finding,
    }
}

fn read(path: &Path) -> Result<Finding> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

/// Replaces the file in one step, since the process may be killed at any time.
fn write(finding: &Finding, path: &Path) -> Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, serde_json::to_vec(finding)?)?;
    Ok(fs::rename(draft, path)?)
}
