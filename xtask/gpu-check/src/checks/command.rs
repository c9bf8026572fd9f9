//! A verifying `devheap` command, run in this process.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result};
use devheap_cli::Status;
use serde_json::Value;

use super::Subject;
use crate::finding::{Finding, Verdict, size};

/// What the command printed.
pub struct Figures(Value);

impl Figures {
    pub fn get(&self, key: &str) -> Result<u64> {
        self.0[key].as_u64().with_context(|| format!("the command gave no {key}"))
    }
}

/// Runs `devheap WORDS --verify FILE` on the subject. `details` adds the command's own figures to the finding.
pub fn verify(
    subject: Subject,
    words: &str,
    file: &Path,
    details: impl FnOnce(Finding, &Figures) -> Result<Finding>,
) -> Result<Finding> {
    let line = format!("devheap {words} --json --verify --backend {}", subject.name);
    let mut json = Vec::new();
    let status = devheap_cli::run_into(line.split(' ').map(OsStr::new).chain([file.as_os_str()]), &mut json);
    if json.is_empty() {
        return Ok(Finding::new(
            Verdict::Failed,
            format_args!("the command stopped with status {}", status.code()),
        ));
    }
    let figures = Figures(serde_json::from_slice(&json)?);
    let verdict = if status == Status::Done { Verdict::Passed } else { Verdict::Failed };
    let summary =
        format!("{} hazards in {} read back", figures.get("hazards")?, size(figures.get("verified_bytes")?));
    details(Finding::new(verdict, summary).with("Exit status", status.code()), &figures)
}
