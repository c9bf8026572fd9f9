//! What it costs to read a snapshot once, in a fresh process, as the command does.

use std::fs::{self, File};
use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result};
use devheap_trace::History;

use crate::timing;

pub struct Cost {
    pub time: Duration,
    /// How far the reading raised the process's peak of resident memory.
    pub peak_bytes: u64,
}

pub fn measure(snapshot: File) -> Result<Cost> {
    let before = peak_resident_bytes()?;
    let time = timing::cpu_time(|| {
        black_box(History::read(snapshot, None)?);
        Ok(())
    })?;
    Ok(Cost { time, peak_bytes: peak_resident_bytes()? - before })
}

pub fn peak_resident_bytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    Ok(kib.context("the kernel reports no VmHWM")?.trim().parse::<u64>()? << 10)
}
