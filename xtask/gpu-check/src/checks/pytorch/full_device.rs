//! Whether a heap that could have taken the whole device leaves room for cuBLAS and other libraries.

use anyhow::Result;
use serde::Deserialize;

use super::{Allocator, Job, Results};
use crate::checks::Subject;
use crate::finding::{Finding, mebibytes};

/// What `full_device.py` saw.
#[derive(Default, Deserialize)]
struct Run {
    live_bytes: u64,
    reserved_bytes: u64,
    /// What the heap left free, by the driver.
    free_bytes: u64,
    free_before_cublas_bytes: u64,
    free_after_cublas_bytes: u64,
    /// Half of the room that the heap is to leave.
    outside_bytes: u64,
    is_outside_granted: bool,
    cublas_error: Option<String>,
    results: Results,
}

pub fn run(subject: Subject) -> Result<Finding> {
    Job::check(subject, "full_device", |job| {
        job.require_own_memory()?;
        Ok(judge(&job.run(Allocator::Devheap)?, job.is_emulated))
    })
}

fn judge(run: &Run, is_emulated: bool) -> Finding {
    let mut faults = Vec::from_iter(run.cublas_error.iter().map(|error| format!("cuBLAS failed: {error}")));
    if !run.is_outside_granted {
        let idle = run.reserved_bytes.saturating_sub(run.live_bytes);
        let (wanted, idle) = (mebibytes(run.outside_bytes), mebibytes(idle));
        faults.push(format!("another library could not take {wanted}, while the heap had {idle} idle"));
    }
    let taken = mebibytes(run.free_before_cublas_bytes.saturating_sub(run.free_after_cublas_bytes));
    let summary = format!("{} were left free, and cuBLAS started, taking {taken}", mebibytes(run.free_bytes));
    run.results
        .judge(faults, is_emulated, summary)
        .with("Live", mebibytes(run.live_bytes))
        .with("Reserved", mebibytes(run.reserved_bytes))
        .with("Left free by the heap", mebibytes(run.free_bytes))
        .with("Free before cuBLAS", mebibytes(run.free_before_cublas_bytes))
        .with("Free after cuBLAS", mebibytes(run.free_after_cublas_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::finding::Verdict;

    #[test]
    fn a_library_that_finds_no_room_fails() {
        let roomy = || Run { is_outside_granted: true, ..Run::default() };
        judge(&roomy(), false).assert_is(Verdict::Passed, "cuBLAS started");
        judge(&Run::default(), true).assert_is(Verdict::Failed, "another library could not take");
        let refused = Run { cublas_error: Some("CUBLAS_STATUS_ALLOC_FAILED".into()), ..roomy() };
        judge(&refused, true).assert_is(Verdict::Failed, "cuBLAS failed: CUBLAS_STATUS_ALLOC_FAILED");
    }
}
