//! A PyTorch program that catches an out-of-memory error on a full device, and goes on.

use anyhow::Result;
use serde::Deserialize;

use super::{Allocator, Job, Results};
use crate::checks::Subject;
use crate::checks::refusal::Refusal;
use crate::finding::{Finding, size};

/// What `out_of_memory.py` saw.
#[derive(Deserialize)]
struct Run {
    message: String,
    refusal: Refusal,
    results: Results,
}

pub fn run(subject: Subject) -> Result<Finding> {
    Job::check(subject, "out_of_memory", |job| {
        job.require_own_memory()?;
        let Run { message, refusal, results } = job.run(Allocator::Devheap)?;
        let summary = format!(
            "refused at {} live, with figures that agree with the driver's; work went on with right results",
            size(refusal.live_bytes)
        );
        let finding = results.judge(refusal.faults(), job.is_emulated, summary);
        Ok(refusal.add_to(finding.with("The error", message.replace("\n ", ";"))))
    })
}
