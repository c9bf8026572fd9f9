//! How long one call keeps other threads from the heap, when it has many blocks to go through.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use devheap::{Buffer, Heap, Stream, StreamOptions};
use devheap_alloc::take_longest_hold;
use fastrand::Rng;

use crate::timing;

const BLOCKS: usize = 100_000;
const BLOCK: u64 = 512;
const ALL: u64 = BLOCKS as u64 * BLOCK;

#[derive(Clone, Copy, ValueEnum)]
pub enum Case {
    /// Allocating the blocks, and freeing them
    Filling,
    /// One request needs the memory of them all, after another stream has used them and they were freed
    Pending,
    /// Every other block is freed, and a request fails
    OutOfMemory,
    /// Every other block is freed on a stream that keeps its memory, and half of the rest; then a trim
    Trim,
    /// A step of that many requests repeats, until it is planned
    Plan,
    /// Every other block is freed, and the rest are listed by label
    Leaks,
    /// The heap recounts itself
    Check,
}

/// The CPU time of the case's calls, and of the longest hold of the lock among them.
pub fn measure(case: Case) -> Result<(Duration, Duration)> {
    let heap = devheap::builder("sim")?.budget(ALL + (4 << 20)).learn(matches!(case, Case::Plan)).build()?;
    let stream = heap.stream_with(StreamOptions::new().keeps_its_memory(matches!(case, Case::Trim)))?;
    let mut blocks = if let Case::Filling | Case::Plan = case { Vec::new() } else { fill(&stream)? };
    if let Case::Pending = case {
        let other = heap.stream()?;
        blocks.iter().try_for_each(|block| block.record_use(&other))?;
        other.fill(&mut blocks[0], 0)?;
        Rng::with_seed(1).shuffle(&mut blocks);
        blocks.clear();
    }
    blocks = blocks.into_iter().step_by(2).collect();
    if let Case::Trim = case {
        blocks.truncate(BLOCKS / 4);
    }
    take_longest_hold();
    let time = timing::cpu_time(|| run(case, &heap, &stream))?;
    Ok((time, take_longest_hold()))
}

fn run(case: Case, heap: &Heap, stream: &Stream) -> Result<()> {
    match case {
        Case::Filling => drop(fill(stream)?),
        Case::Pending => drop(stream.alloc(ALL)?),
        Case::OutOfMemory => ensure!(stream.alloc(ALL / 4).is_err(), "the request fitted"),
        Case::Trim => ensure!(heap.trim()? > 0, "nothing went back"),
        Case::Plan => {
            for _ in 0..5 {
                drop(fill(stream)?);
                heap.mark_step();
            }
            ensure!(heap.stats().plan_hits > 0, "no plan was made");
        }
        Case::Leaks => drop(heap.leaks()?),
        Case::Check => heap.check()?,
    }
    Ok(())
}

fn fill(stream: &Stream) -> Result<Vec<Buffer>> {
    Ok((0..BLOCKS).map(|_| stream.alloc(BLOCK)).collect::<Result<_, _>>()?)
}
