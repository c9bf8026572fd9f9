//! The time of an allocation or a free, and on CUDA that of the driver's own pool beside it.

use std::num::NonZeroU64;
use std::time::Instant;

use anyhow::{Context, Result};
use devheap::backend::DeviceBackend;
use devheap::{BackendKind, Buffer, Heap, Stream};
use devheap_trace::{Row, Trace};

use super::Subject;
use super::cuda_pool::CudaPool;
use super::room::EMULATED_ROOM;
use crate::finding::{Finding, Verdict, size};
use crate::spread::Spread;
use crate::traces::{ONE_STREAM, QUICK_SCALE};

/// How many times faster than `cuMemAllocAsync` the heap is meant to be.
const TARGET: f64 = 5.0;

const WARM_UPS: usize = 2;
const REPEATS: usize = 9;

pub trait Allocator {
    type Block;

    fn alloc(&self, size: u64) -> Result<Self::Block>;
    fn free(&self, block: Self::Block) -> Result<()>;
    fn synchronize(&self) -> Result<()>;
}

impl Allocator for Stream {
    type Block = Buffer;

    fn alloc(&self, size: u64) -> Result<Buffer> {
        Ok(Stream::alloc(self, size)?)
    }

    fn free(&self, buffer: Buffer) -> Result<()> {
        drop(buffer);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(Stream::synchronize(self)?)
    }
}

pub fn run(subject: Subject) -> Result<Finding> {
    let device = subject.name.open()?;
    let mut trace = ONE_STREAM.read(subject.quick)?;
    let scale = scale_to_fit(&trace, &*device)?.max(if subject.quick { QUICK_SCALE } else { 1 });
    trace.scale_down(NonZeroU64::new(scale).context("the scale is 0")?);

    // The heap is gone before the pool starts, so each has the device to itself.
    let ours = ns_per_op(&Heap::builder(device.clone()).build()?.stream()?, &trace)?;
    let alone = |remark| Finding::new(Verdict::Measured, format_args!("{ours:.1} ns per operation{remark}"));
    let finding = match subject.name.backend {
        BackendKind::Cuda => match CudaPool::open(subject.name.ordinal)? {
            Some(pool) => {
                let theirs = ns_per_op(&pool, &trace).context("cannot time cuMemAllocAsync")?;
                compare(ours, theirs, device.info().is_emulated)
            }
            None => alone("; this driver has no cuMemAllocAsync to compare with"),
        },
        _ => alone(""),
    };
    Ok(finding
        .with("Trace", format_args!("{}, sizes divided by {scale}", ONE_STREAM.name))
        .with("Operations in a repeat", trace.ops())
        .with("Peak live", size(trace.peak_live_bytes())))
}

/// The least power of two that leaves half of the free memory over.
fn scale_to_fit(trace: &Trace, device: &dyn DeviceBackend) -> Result<u64> {
    let free = device.available_bytes()?.unwrap_or(device.info().capacity);
    let room = if device.info().is_emulated { free.min(EMULATED_ROOM) } else { free };
    Ok((2 * trace.peak_live_bytes()).div_ceil(room.max(1)).next_power_of_two())
}

fn compare(ours: Spread, theirs: Spread, is_emulated: bool) -> Finding {
    let ratio = theirs.over(ours);
    let (verdict, judgement) = match (is_emulated, ratio.median >= TARGET) {
        (true, _) => (Verdict::Measured, "is not judged on an emulated device"),
        (false, true) => (Verdict::Passed, "is met"),
        (false, false) => (Verdict::Missed, "is missed"),
    };
    Finding::new(
        verdict,
        format_args!("{ratio:.2} times as fast as cuMemAllocAsync; the target of {TARGET} {judgement}"),
    )
    .with("devheap", format_args!("{ours:.1} ns"))
    .with("cuMemAllocAsync and cuMemFreeAsync, release threshold raised", format_args!("{theirs:.1} ns"))
}

fn ns_per_op<A: Allocator>(allocator: &A, trace: &Trace) -> Result<Spread> {
    let mut blocks: Vec<Option<A::Block>> = (0..trace.slots()).map(|_| None).collect();
    let mut samples = Vec::new();
    for _ in 0..WARM_UPS + REPEATS {
        let start = Instant::now();
        for &row in trace.rows() {
            match row {
                Row::Alloc { slot, size, .. } => blocks[slot as usize] = Some(allocator.alloc(size)?),
                Row::Free { slot } => allocator.free(blocks[slot as usize].take().context("freed twice")?)?,
                Row::Record { .. } | Row::Step | Row::Oom { .. } => {}
            }
        }
        samples.push(start.elapsed().as_nanos() as f64 / trace.ops() as f64);
        blocks.iter_mut().filter_map(Option::take).try_for_each(|block| allocator.free(block))?;
        allocator.synchronize()?;
    }
    Ok(Spread::of(samples.split_off(WARM_UPS)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_device_meets_or_misses_the_target() {
        let against =
            |theirs, is_emulated| compare(Spread::of([18.0, 20.0, 22.0]), Spread::of([theirs]), is_emulated);
        against(100.0, false).assert_is(Verdict::Passed, "is met");
        against(99.0, false).assert_is(Verdict::Missed, "4.95 (4.50 to 5.50) times as fast");
        against(100.0, true).assert_is(Verdict::Measured, "is not judged");
    }
}
