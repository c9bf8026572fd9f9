//! A heap that runs out of memory, says truly where it is, and goes on working.

use anyhow::{Result, bail};
use devheap::{Error, Heap, OutOfMemory, Stream};

use super::Subject;
use super::refusal::{OUTSIDE_BYTES, Refusal};
use super::room::{can_be_filled, free_bytes, room};
use super::stamped::{Stamped, count_damaged};
use crate::finding::{Finding, size};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

pub fn run(subject: Subject) -> Result<Finding> {
    let device = subject.name.open()?;
    let (fills_device, room) = (can_be_filled(&*device)?, room(&*device)?);
    let limit = if fills_device { room } else { room.min(GIB) };
    let builder = Heap::builder(device.clone());
    let heap = if fills_device { builder } else { builder.budget(limit) }.build()?;
    let stream = heap.stream()?;
    // What the driver loads for a first fill or copy is not the heap's, and must not find the device full.
    Stamped::new(&stream, MIB, 0)?.is_intact(&stream)?;
    let outside_bytes = OUTSIDE_BYTES.min(room / 4).next_multiple_of(device.info().segment_granularity);
    // SAFETY: CUDA limits a segment only by its granularity. This one goes with the process.
    let outside = fills_device.then(|| unsafe { device.allocate_segment(outside_bytes) }).transpose()?;
    let free_without_heap = free_bytes(&*device)? + heap.stats().reserved_bytes;

    let large = (limit / 32).clamp(MIB, GIB) / MIB * MIB;
    let mut buffers = Vec::new();
    fill(&stream, large, limit, &mut buffers)?;
    let large_count = buffers.len();
    let error = fill(&stream, large / 32, limit, &mut buffers)?;
    let (driver_free_bytes, live_bytes) = (free_bytes(&*device)?, buffers.iter().map(Stamped::len).sum());
    let refusal = fills_device.then(|| Refusal {
        requested_bytes: large / 32,
        live_bytes,
        claimed_live_bytes: error.live_bytes,
        claimed_free_bytes: error.free_bytes,
        claimed_reserved_bytes: error.reserved_bytes,
        driver_taken_bytes: free_without_heap.saturating_sub(driver_free_bytes),
        driver_free_bytes,
    });
    let mut faults = refusal.map_or(Vec::new(), |refusal| refusal.faults());
    let reserved_bytes = device.usage().reserved_bytes - outside.map_or(0, |segment| segment.size);
    if (error.live_bytes, error.reserved_bytes) != (live_bytes, reserved_bytes) {
        faults.push("the error's figures are not those of the buffers and the backend".into());
    }
    let describe = |finding: Finding| {
        let finding = finding.with("The error", error.to_string().replace("\n ", ";"));
        match refusal {
            Some(refusal) => refusal.add_to(finding),
            None => finding.with("Budget, since only a CUDA device's own memory is filled", size(limit)),
        }
    };
    (subject.keep)(&describe(Finding::unless(&faults, "")))?;

    let numbers = buffers.len()..;
    let kept = buffers.into_iter().enumerate().filter(|(index, _)| index % 2 == 0 || *index >= large_count);
    let mut buffers: Vec<_> = kept.map(|(_, buffer)| buffer).collect();
    // A buffer of twice the size fits no hole, so pages have to move.
    let can_move = device.virtual_memory().is_some_and(|memory| 4 * memory.page_size() <= large);
    for number in numbers.take(large_count / 8) {
        buffers.push(Stamped::new(&stream, if can_move { 2 * large } else { large }, number)?);
    }
    match count_damaged(&buffers, &stream)? {
        0 => {}
        count => faults.push(format!("{count} of {} buffers lost their contents", buffers.len())),
    }
    let agreement = if fills_device { ", with figures that agree with the driver's" } else { "" };
    let summary = format!("refused at {} live{agreement}; work went on with right results", size(live_bytes));
    Ok(describe(Finding::unless(&faults, summary)))
}

/// Adds buffers of `len` bytes until one is refused, as it must be well before twice `limit`.
fn fill(stream: &Stream, len: u64, limit: u64, buffers: &mut Vec<Stamped>) -> Result<OutOfMemory> {
    while buffers.iter().map(Stamped::len).sum::<u64>() < 2 * limit {
        match Stamped::new(stream, len, buffers.len()) {
            Err(Error::OutOfMemory(error)) => return Ok(*error),
            outcome => buffers.push(outcome?),
        }
    }
    bail!("twice {} was handed out with no error", size(limit))
}

#[cfg(test)]
mod tests {
    use devheap_standin::Standin;

    use super::*;
    use crate::checks::on_standin;
    use crate::finding::Verdict;

    #[test]
    fn a_buffer_that_lost_its_contents_fails() {
        // Past the warm-up's eight fills, so this is the first buffer, which is kept.
        let skip_a_fill = |driver: &Standin| driver.fail_call_to("cuMemsetD8Async", 10, 0);
        on_standin(skip_a_fill, run, |finding| finding.assert_is(Verdict::Failed, "1 of "));
    }

    #[test]
    fn memory_that_the_heap_does_not_account_for_fails() {
        let shrink = |driver: &'static Standin| {
            driver.intercept("cuMemsetD8Async", 10, || driver.set_capacity(15 * GIB));
        };
        on_standin(shrink, run, |finding| finding.assert_is(Verdict::Failed, "disagree on what is reserved"));
    }
}
