//! A verified run of a graph in half its memory, by the `devheap` command's own code.

use std::fs;

use anyhow::Result;
use tempfile::NamedTempFile;

use super::{Subject, command};
use crate::finding::{Finding, size};
use crate::traces::QUICK_SCALE;

const GRAPH: &[u8] = include_bytes!("../../../../crates/devheap-cli/examples/graphs/resnet50.json.gz");
const SCALE: u64 = 64;

pub fn run(subject: Subject) -> Result<Finding> {
    let file = NamedTempFile::new()?;
    fs::write(&file, GRAPH)?;
    let (scale, steps) = if subject.quick { (QUICK_SCALE, 2) } else { (SCALE, 3) };
    let words = format!("run --budget 50% --scale {scale} --steps {steps}");
    command::verify(subject, &words, file.path(), |finding, figures| {
        Ok(finding
            .with("Graph", format_args!("resnet50, sizes divided by {scale}, {steps} steps"))
            .with("Peak live", size(figures.get("peak_live_bytes")?))
            .with("Budget", size(figures.get("budget_bytes")?))
            .with("Uploaded in the last step", size(figures.get("uploaded_bytes")?))
            .with("Downloaded in the last step", size(figures.get("downloaded_bytes")?)))
    })
}
