//! A verified replay, by the `devheap` command's own code.

use anyhow::Result;
use tempfile::NamedTempFile;

use super::{Subject, command};
use crate::finding::{Finding, size};
use crate::traces::{QUICK_SCALE, THREE_STREAMS};

const SCALE: u64 = 256;

pub fn run(subject: Subject) -> Result<Finding> {
    let file = NamedTempFile::new()?;
    THREE_STREAMS.read(subject.quick)?.write(file.as_file())?;
    let scale = if subject.quick { QUICK_SCALE } else { SCALE };
    command::verify(subject, &format!("replay --scale {scale}"), file.path(), |finding, figures| {
        Ok(finding
            .with("Trace", format_args!("{}, sizes divided by {scale}", THREE_STREAMS.name))
            .with("Operations", figures.get("ops")?)
            .with("Streams", figures.get("streams")?)
            .with("Peak live", size(figures.get("peak_live_bytes")?))
            .with("Peak reserved", size(figures.get("peak_reserved_bytes")?))
            .with("Driver calls", figures.get("driver_calls")?)
            .with("Stream waits", figures.get("stream_waits")?)
            .with("Host waits", figures.get("host_waits")?))
    })
}
