//! A graph that PyTorch captures and replays on devheap's memory.

use anyhow::Result;

use super::{Allocator, Job, Results};
use crate::checks::Subject;
use crate::finding::Finding;

pub fn run(subject: Subject) -> Result<Finding> {
    Job::check(subject, "graph", |job| {
        let results: Results = job.run(Allocator::Devheap)?;
        let summary = "every replay gave right results, and left other tensors alone";
        Ok(results.judge(Vec::new(), job.is_emulated, summary))
    })
}
