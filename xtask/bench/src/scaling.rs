//! The heap's cost with a steady number of live blocks, of which random ones are replaced.

use std::hint::black_box;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;

use crate::{counting_allocator, heap, timing};

/// Enough for most of 100,000 blocks to be replaced in every repeat.
const REPLACEMENTS: usize = 200_000;

/// Few enough that their handles stay in the first-level cache.
const BATCH: usize = 500;

#[derive(Clone, Copy, ValueEnum)]
pub enum Pattern {
    /// Sizes from 512 bytes to 2 MiB, with each power of two as likely as the next
    RandomSizes,
    /// Blocks of 4 KiB between blocks that never die, so that all holes have one size
    EqualHoles,
}

impl Pattern {
    fn size(self, rng: &mut Rng) -> u64 {
        match self {
            Self::RandomSizes => {
                let floor = 1 << rng.u32(9..21);
                rng.u64(floor..2 * floor)
            }
            Self::EqualHoles => 4096,
        }
    }
}

pub struct Cost {
    pub ns_per_op: f64,
    /// All that the heap and its simulator hold from the system allocator, over the live blocks.
    pub bytes_per_block: f64,
}

/// With `cold_handles`, the time includes the caller's own cache miss on each `Buffer`.
pub fn measure(pattern: Pattern, blocks: usize, cold_handles: bool) -> Result<Cost> {
    let rng = &mut Rng::with_seed(1);
    // Made before the count starts, because they are not the heap's.
    let [mut replaced, mut kept, mut holes] = [(); 3].map(|()| Vec::with_capacity(blocks));
    let mut script = Vec::with_capacity(REPLACEMENTS);
    let held_before = counting_allocator::held_bytes();

    let heap = heap::simulated()?;
    let stream = heap.stream()?;
    while replaced.len() + kept.len() < blocks {
        let mut alloc = || stream.alloc(pattern.size(rng)).map(Some);
        replaced.push(alloc()?);
        if let Pattern::EqualHoles = pattern {
            kept.push(alloc()?);
            holes.push(alloc()?);
            kept.push(alloc()?);
        }
    }
    holes.clear();

    let ns_per_op = timing::warm_median_ns(2 * REPLACEMENTS as u64, || {
        script.clear();
        script.extend((0..REPLACEMENTS).map(|_| (rng.usize(..replaced.len()), pattern.size(rng))));
        let mut time = Duration::ZERO;
        for batch in script.chunks(BATCH) {
            for &(victim, _) in batch.iter().filter(|_| !cold_handles) {
                black_box(replaced[victim].as_ref().map(|buffer| (buffer.address(), buffer.len())));
            }
            time += timing::cpu_time(|| {
                for &(victim, size) in batch {
                    replaced[victim] = None;
                    replaced[victim] = Some(stream.alloc(size)?);
                }
                Ok(())
            })?;
        }
        Ok(time)
    })?;
    let held = counting_allocator::held_bytes() - held_before;
    Ok(Cost { ns_per_op, bytes_per_block: held as f64 / (replaced.len() + kept.len()) as f64 })
}
