//! Each check runs in a process of its own, so that a crash, a hang or a lost device ends only that check.

use std::env;
use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use wait_timeout::ChildExt;

use crate::Options;
use crate::checks::{CHECKS, Check, Subject};
use crate::finding::{Finding, Verdict};

/// How much of a failed check's output goes into the report.
const LAST_LINES: usize = 20;

pub fn run(check: &Check, subject: Subject, limit: Duration) -> Finding {
    supervise(check, subject, limit).unwrap_or_else(|error| {
        Finding::new(Verdict::Failed, format_args!("cannot run the check: {error:#}"))
    })
}

fn supervise(check: &Check, subject: Subject, limit: Duration) -> Result<Finding> {
    let folder = tempfile::tempdir()?;
    let (finding_path, log_path) = (folder.path().join("finding.json"), folder.path().join("log"));
    let log = File::create(&log_path)?;
    let mut child = Command::new(env::current_exe()?)
        .args(["--isolated", "--check", check.name, "--device", &subject.name.to_string(), "--output"])
        .arg(&finding_path)
        .arg("--python")
        .arg(subject.python)
        .args(subject.quick.then_some("--quick"))
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?;
    let mut finding = match child.wait_timeout(limit)? {
        Some(status) if status.success() => serde_json::from_slice(&fs::read(finding_path)?)?,
        Some(status) => {
            Finding::new(Verdict::Failed, format_args!("the check's process ended with {status}"))
        }
        None => {
            child.kill()?;
            // A process that is stuck inside a driver may never end.
            child.wait_timeout(Duration::from_secs(5))?;
            Finding::new(Verdict::Failed, format_args!("stopped at the time limit of {limit:?}"))
        }
    };
    if finding.verdict == Verdict::Failed {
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
    let subject = Subject { name: options.devices[0], quick: options.quick, python: &options.python };
    let finding =
        (check.run)(subject).unwrap_or_else(|error| Finding::new(Verdict::Failed, format_args!("{error:#}")));
    Ok(fs::write(&options.output, serde_json::to_vec(&finding)?)?)
}
