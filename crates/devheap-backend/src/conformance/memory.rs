//! Limits, segments, pinned memory, counters and running out.

use std::collections::HashSet;

use super::rig::{HostBuffer, KIB, MIB, Rig, pattern};
use super::verdict::{Failure, Stop, Verdict, ensure, ensure_disjoint, ensure_eq};
use crate::{BackendError, Region};

/// Filling a larger device could starve its other users, or the machine.
const LARGEST_DEVICE_TO_FILL: u64 = 256 * MIB;

pub(super) fn limits_are_consistent(rig: &mut Rig) -> Verdict {
    let info = rig.device.info().clone();
    ensure(!info.backend.is_empty() && !info.name.is_empty(), "the backend or the device has no name")?;
    ensure(info.alignment.is_power_of_two(), "the alignment is not a power of two")?;
    let granularity = info.segment_granularity;
    ensure(granularity.is_power_of_two(), "the segment granularity is not a power of two")?;
    ensure(granularity >= info.alignment, "the segment granularity is below the alignment")?;
    let largest = info.max_segment_size.min(info.capacity);
    ensure(largest >= granularity && info.max_segments > 0, "the limits allow no segment at all")?;

    ensure_usable(rig)?;
    let available = rig.device.available_bytes().map_err(Stop::call("available_bytes"))?;
    ensure(available.unwrap_or(0) <= info.capacity, "more bytes are available than the device has")?;
    ensure_eq(rig.device.info(), &info, "the device's description after some use")
}

pub(super) fn segments_are_aligned_and_disjoint(rig: &mut Rig) -> Verdict {
    let granularity = rig.device.info().segment_granularity;
    let mut segments = Vec::new();
    for len in [1, 3 * KIB, 1, MIB + 1, 65 * KIB] {
        let segment = rig.segment(len)?;
        ensure_eq(segment.size, len.next_multiple_of(granularity), "a segment's size")?;
        segments.push(segment);
    }
    ensure_apart(rig, &segments)?;

    // Addresses can be absent or wrong, so let the bytes speak too.
    let stream = rig.stream()?;
    for (byte, segment) in (1..).zip(&segments) {
        rig.fill(stream, segment.span(0, segment.size), byte)?;
    }
    (1..).zip(&segments).try_for_each(|(byte, segment)| {
        let expected = vec![byte; segment.size as usize];
        rig.ensure_holds(stream, segment.span(0, segment.size), &expected, "one of several segments")
    })
}

pub(super) fn pinned_memory_is_zeroed_aligned_and_disjoint(rig: &mut Rig) -> Verdict {
    // The second round is likely to get the memory that the first one dirtied.
    for _ in 0..2 {
        let sizes = [1, 255, 4 * KIB, 4 * KIB + 1, MIB + 3];
        let regions = sizes.map(|size| rig.pinned(size)).into_iter().collect::<Verdict<Vec<_>>>()?;
        let extents = regions.iter().map(|pinned| (pinned.start.addr().get() as u64, pinned.size));
        ensure_disjoint(extents, "pinned regions")?;
        for pinned in regions {
            ensure_eq(pinned.start.addr().get() % 256, 0, "a pinned address modulo 256")?;
            let buffer = HostBuffer::of(pinned);
            buffer.ensure_holds(&vec![0; pinned.size as usize], "new pinned memory")?;
            buffer.set(&pattern(1, pinned.size));
        }
        rig.release_all()?;
    }
    Ok(())
}

pub(super) fn usage_counts_segments_and_pinned_memory(rig: &mut Rig) -> Verdict {
    let before = rig.device.usage();
    let mut expected = before;
    for len in [MIB, 1] {
        expected.reserved_bytes += rig.segment(len)?.size;
        expected.peak_reserved_bytes = expected.peak_reserved_bytes.max(expected.reserved_bytes);
        expected.driver_calls += 1;
        ensure_eq(rig.device.usage(), expected, "usage after allocating a segment")?;
    }
    expected.pinned_bytes += rig.pinned(1000)?.size;
    ensure_eq(rig.device.usage(), expected, "usage after pinning memory")?;

    rig.release_all()?;
    (expected.reserved_bytes, expected.pinned_bytes) = (before.reserved_bytes, before.pinned_bytes);
    expected.driver_calls += 2;
    ensure_eq(rig.device.usage(), expected, "usage after releasing everything")
}

pub(super) fn an_oversized_segment_is_out_of_memory(rig: &mut Rig) -> Verdict {
    // The segment is never touched, so this costs nothing where it succeeds.
    let size = rig.device.info().capacity.saturating_mul(2);
    if !runs_out(rig, |rig| rig.segment(size))? {
        return Err(Stop::Skip("the driver grants more than its capacity"));
    }
    ensure_usable(rig)
}

pub(super) fn a_device_full_of_segments_recovers(rig: &mut Rig) -> Verdict {
    let size = (rig.device.info().capacity / 8).max(1);
    ensure_recovers_when_full(rig, size, |rig| rig.segment(size))
}

/// Fills the device twice through `take`, which allocates at least `size` bytes.
pub(super) fn ensure_recovers_when_full<T>(
    rig: &mut Rig,
    size: u64,
    take: impl Fn(&mut Rig) -> Verdict<T>,
) -> Verdict {
    let capacity = rig.device.info().capacity;
    if capacity > LARGEST_DEVICE_TO_FILL {
        return Err(Stop::Skip("the device is too large to fill safely"));
    }
    let fill = |rig: &mut Rig| {
        for granted in 0..=capacity / size {
            if runs_out(rig, &take)? {
                return rig.release_all().map(|()| granted);
            }
        }
        Err(Stop::Skip("the driver grants more than its capacity"))
    };
    let first = fill(rig)?;
    ensure(first > 0, "an empty device is out of memory")?;
    ensure_eq(fill(rig)?, first, "allocations that fit after the device was filled and emptied")?;
    ensure_usable(rig)
}

/// Whether `take` is refused, which must be for lack of memory and must change nothing.
fn runs_out<T>(rig: &mut Rig, take: impl FnOnce(&mut Rig) -> Verdict<T>) -> Verdict<bool> {
    let before = rig.device.usage();
    match take(rig) {
        Ok(_) => Ok(false),
        Err(Stop::Fail(Failure::Call { error: BackendError::OutOfMemory, .. })) => {
            ensure_eq(rig.device.usage(), before, "usage after a refused allocation").map(|()| true)
        }
        Err(stop) => Err(stop),
    }
}

fn ensure_usable(rig: &mut Rig) -> Verdict {
    let (stream, span) = (rig.stream()?, rig.span(KIB)?);
    let expected = rig.write(stream, span, 1)?;
    rig.ensure_holds(stream, span, &expected, "a plain round trip")
}

/// Checks that regions have their own handles, and aligned addresses that do not overlap.
pub(super) fn ensure_apart(rig: &Rig, regions: &[Region]) -> Verdict {
    let handles: HashSet<_> = regions.iter().map(|region| region.handle).collect();
    ensure_eq(handles.len(), regions.len(), "distinct handles among live regions")?;
    for region in regions {
        ensure_eq(region.address % rig.device.info().alignment, 0, "an address modulo the alignment")?;
    }
    let addressed = regions.iter().filter(|region| region.address != 0);
    ensure_disjoint(addressed.map(|region| (region.address, region.size)), "regions")
}
