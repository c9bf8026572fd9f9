//! One run of the packer on a list of buffers, with its answer checked.

use std::fs::File;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use cpu_time::ProcessTime;
use devheap::pack::{Buffer, Options, Problem, pack};
use devheap_trace::buffers::{BufferList, Entry};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::reading::peak_resident_bytes;

#[derive(Args)]
pub struct Settings {
    #[arg(long)]
    order: Order,
    /// By the wall clock, reading included
    #[arg(long)]
    seconds: u64,
    #[arg(long)]
    capacity: Option<u64>,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Of the shuffle
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// Ways to state one instance.
#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Given,
    /// The rows in a random order
    Shuffled,
    /// Time running backwards
    Reversed,
}

/// A lifetime and a size.
type Block = (Range<i64>, u64);

pub fn measure(file: File, settings: &Settings) -> Result<Value> {
    let (start, cpu_start, limit) =
        (Instant::now(), ProcessTime::now(), Duration::from_secs(settings.seconds));
    let mut blocks = BufferList::read(file)?.entries().iter().map(block).collect::<Result<Vec<_>>>()?;
    match settings.order {
        Order::Given => {}
        Order::Shuffled => Rng::with_seed(settings.seed).shuffle(&mut blocks),
        Order::Reversed => blocks.iter_mut().for_each(|(life, _)| *life = !life.end..!life.start),
    }
    let problem = Problem::new(blocks.iter().map(|(life, size)| Buffer::new(life.clone(), *size)).collect())?;
    let options = Options::new().effort(u64::MAX).threads(settings.threads);
    let options = settings.capacity.into_iter().fold(options, Options::capacity);
    let packing = pack(&problem, &options.stop_when(move || start.elapsed() >= limit));
    let (cpu_time, peak_bytes) = (cpu_start.elapsed(), peak_resident_bytes()?);
    Ok(json!({
        "buffers": blocks.len(),
        "height_bytes": checked_height(&blocks, &packing.offsets)?,
        "lower_bound_bytes": problem.lower_bound(),
        "cpu_seconds": cpu_time.as_secs_f64(),
        "peak_bytes": peak_bytes,
    }))
}

fn block(entry: &Entry) -> Result<Block> {
    let is_plain = entry.alignment == 1 && entry.offset.is_none() && entry.gaps.is_empty();
    ensure!(is_plain, "line {}: the benchmark takes no alignments, fixed offsets or gaps", entry.line);
    Ok((entry.lifetime.clone(), entry.size))
}

/// The top of the highest block, unless two of them overlap.
fn checked_height(blocks: &[Block], offsets: &[u64]) -> Result<u64> {
    ensure!(offsets.len() == blocks.len(), "the answer has the wrong number of offsets");
    let mut placed: Vec<_> =
        blocks.iter().zip(offsets).map(|((life, size), &at)| (life, at..at + size)).collect();
    placed.sort_by_key(|(_, bytes)| bytes.start);
    for (at, (life, bytes)) in placed.iter().enumerate() {
        let mut sharing_bytes = placed[at + 1..].iter().take_while(|(_, other)| other.start < bytes.end);
        let overlaps = sharing_bytes
            .any(|(time, bytes)| !bytes.is_empty() && time.start.max(life.start) < time.end.min(life.end));
        ensure!(!overlaps, "the block at {bytes:?} during {life:?} overlaps another");
    }
    Ok(placed.iter().map(|(_, bytes)| bytes.end).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_counts_only_if_nothing_overlaps() {
        let blocks = [(0..2, 4), (2..4, 4), (1..3, 2)];
        assert_eq!(checked_height(&blocks, &[0, 0, 4]).unwrap(), 6);
        assert!(checked_height(&blocks, &[0, 9, 3]).is_err());
    }
}
