//! The backends' conformance suite.

use anyhow::Result;
use devheap_backend::conformance::{CHECKS, Outcome};

use super::Subject;
use crate::finding::{Finding, Verdict};

pub fn run(subject: Subject) -> Result<Finding> {
    // A driver can take a second to start on a device, and starts again each time that nothing has it open.
    let _kept_open = subject.name.open()?;
    let (mut skipped, mut failed, mut details) = (0, 0, Vec::new());
    for check in CHECKS {
        // If the process dies, this is the last line of its output.
        eprintln!("trying {}", check.name());
        let result =
            subject.name.open().map_err(anyhow::Error::from).and_then(|device| Ok(check.run(&*device)?));
        let (count, remark) = match result {
            Ok(Outcome::Passed) => continue,
            Ok(Outcome::Skipped(reason)) => (&mut skipped, format!("skipped: {reason}")),
            Err(failure) => (&mut failed, format!("FAILED: {failure}")),
        };
        *count += 1;
        details.push((check.name().replace('_', " "), remark));
    }
    let summary = format!("{} passed, {skipped} skipped, {failed} failed", CHECKS.len() - skipped - failed);
    let verdict = if failed == 0 { Verdict::Passed } else { Verdict::Failed };
    Ok(Finding { details, ..Finding::new(verdict, summary) })
}
