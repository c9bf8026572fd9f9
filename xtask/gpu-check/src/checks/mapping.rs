//! What memory costs to get from the driver and to give back: pages where there are any, and segments.

use std::time::Instant;

use anyhow::Result;
use devheap::backend::{self, DeviceBackend, VirtualMemory};

use super::{Subject, median};
use crate::finding::{Finding, Verdict, size};

const ROUNDS: usize = 5;
const SEGMENT_BYTES: u64 = 2 << 20;
const GIB: f64 = (1 << 30) as f64;

pub fn run(subject: Subject) -> Result<Finding> {
    let device = subject.name.open()?;
    let count = if subject.quick { 8 } else { 128 };
    let segment = SEGMENT_BYTES.next_multiple_of(device.info().segment_granularity);
    let segments = medians(count, || segment_round(&*device, segment, count))?;
    let mut finding = match device.virtual_memory() {
        Some(memory) => {
            let page = memory.page_size();
            let count = count.min(memory.max_range_size() / page);
            let pages @ [create, map, unmap, release] = medians(count, || page_round(memory, count))?;
            let summary = format!(
                "{:.1} ms to create and map a GiB, {:.1} ms to unmap and release it",
                ms_per_gib(create + map, page),
                ms_per_gib(unmap + release, page),
            );
            with_costs(
                Finding::new(Verdict::Measured, summary),
                ["Create", "Map", "Unmap", "Release"],
                pages,
                "page",
                page,
            )
        }
        None => {
            Finding::new(Verdict::Skipped, "the device has no virtual memory, so only segments were timed")
        }
    };
    finding = with_costs(finding, ["Allocate", "Release"], segments, "segment", segment);
    Ok(finding)
}

fn with_costs<const N: usize>(
    finding: Finding,
    calls: [&str; N],
    micros: [f64; N],
    thing: &str,
    bytes: u64,
) -> Finding {
    calls.into_iter().zip(micros).fold(finding, |finding, (call, micros)| {
        let cost = format!("{micros:.1} µs, or {:.1} ms per GiB", ms_per_gib(micros, bytes));
        finding.with(format_args!("{call} a {thing} of {}", size(bytes)), cost)
    })
}

fn ms_per_gib(micros: f64, bytes: u64) -> f64 {
    micros / 1e3 * GIB / bytes as f64
}

/// For each phase of a round, the median microseconds for one of its `count` items.
fn medians<const N: usize>(count: u64, round: impl Fn() -> Result<[f64; N]>) -> Result<[f64; N]> {
    let rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|phase| median(rounds.iter().map(|round| round[phase] / count as f64).collect())))
}

fn micros<T>(calls: impl FnOnce() -> backend::Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    let value = calls()?;
    Ok((value, start.elapsed().as_secs_f64() * 1e6))
}

/// An error leaks what the round holds, in a process that is about to end. So for `segment_round`.
fn page_round(memory: &dyn VirtualMemory, count: u64) -> Result<[f64; 4]> {
    // SAFETY: the size is a whole number of pages, within the largest range.
    let range = unsafe { memory.reserve_range(count * memory.page_size()) }?;
    let whole = range.span(0, range.size);
    let (pages, create) =
        micros(|| (0..count).map(|_| memory.allocate_page()).collect::<backend::Result<Vec<_>>>())?;
    // SAFETY: the range and the pages are new, and of one length.
    let ((), map) = micros(|| unsafe { memory.map(whole, &pages) })?;
    // SAFETY: these pages were just mapped there, and no work has been queued.
    let ((), unmap) = micros(|| unsafe { memory.unmap(whole, &pages) })?;
    // SAFETY: the pages are unmapped.
    let ((), release) = micros(|| pages.iter().try_for_each(|&page| unsafe { memory.release_page(page) }))?;
    // SAFETY: nothing is mapped in it.
    unsafe { memory.release_range(range) }?;
    Ok([create, map, unmap, release])
}

fn segment_round(device: &dyn DeviceBackend, bytes: u64, count: u64) -> Result<[f64; 2]> {
    anyhow::ensure!(
        count <= device.info().max_segments && bytes <= device.info().max_segment_size,
        "the device allows too few segments, or too small ones"
    );
    // SAFETY: the size is a multiple of the granularity, and the limits were just checked.
    let allocate_all = || (0..count).map(|_| unsafe { device.allocate_segment(bytes) }).collect();
    let (segments, allocate): (Vec<_>, _) = micros(allocate_all)?;
    // SAFETY: no work has been queued.
    let ((), release) =
        micros(|| segments.iter().try_for_each(|&each| unsafe { device.release_segment(each) }))?;
    Ok([allocate, release])
}
