//! A verified replay, by the `devheap` command's own code.

use std::ffi::OsStr;

use anyhow::{Context, Result};
use devheap_cli::Status;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::Subject;
use crate::finding::{Finding, Verdict, size};
use crate::traces::{QUICK_SCALE, THREE_STREAMS};

const SCALE: u64 = 256;

pub fn run(subject: Subject) -> Result<Finding> {
    let file = NamedTempFile::new()?;
    THREE_STREAMS.read(subject.quick)?.write(file.as_file())?;
    let scale = if subject.quick { QUICK_SCALE } else { SCALE };
    let line = format!("devheap replay --json --verify --backend {} --scale {scale}", subject.name);
    let mut json = Vec::new();
    let status =
        devheap_cli::run_into(line.split(' ').map(OsStr::new).chain([file.path().as_os_str()]), &mut json);
    if json.is_empty() {
        return Ok(Finding::new(
            Verdict::Failed,
            format_args!("the replay stopped with status {}", status.code()),
        ));
    }

    let report: Value = serde_json::from_slice(&json)?;
    let figure = |key: &str| report[key].as_u64().with_context(|| format!("the replay has no {key}"));
    let verdict = if status == Status::Done { Verdict::Passed } else { Verdict::Failed };
    let summary = format!("{} hazards in {} read back", figure("hazards")?, size(figure("verified_bytes")?));
    Ok(Finding::new(verdict, summary)
        .with("Trace", format_args!("{}, sizes divided by {scale}", THREE_STREAMS.name))
        .with("Exit status", status.code())
        .with("Operations", figure("ops")?)
        .with("Streams", figure("streams")?)
        .with("Peak live", size(figure("peak_live_bytes")?))
        .with("Peak reserved", size(figure("peak_reserved_bytes")?))
        .with("Driver calls", figure("driver_calls")?)
        .with("Stream waits", figure("stream_waits")?)
        .with("Host waits", figure("host_waits")?))
}
