//! Timestamps are taken in their turn, from a clock that runs forwards.

use std::time::Duration;

use super::rig::{PATIENCE, Rig};
use super::streams::{SlowJob, poll};
use super::verdict::{Verdict, ensure, ensure_eq};

pub(super) fn timestamps_rise_along_a_stream_and_across_a_wait(rig: &mut Rig) -> Verdict {
    let (one, other, mut job) = (rig.stream()?, rig.stream()?, SlowJob::new(rig)?);
    let first = rig.timestamp(one)?;
    job.produce_and_fetch(rig, one)?;
    let (second, marker) = (rig.timestamp(one)?, rig.marker(one)?);
    rig.wait_on_stream(other, marker)?;
    let third = rig.timestamp(other)?;
    ensure_eq(rig.elapsed(third, first)?, Duration::ZERO, "the time back to the first timestamp")?;
    job.ensure_arrived("once a timestamp behind it is read")?;

    // Polling moves a simulator's clock too.
    job.produce(rig, other)?;
    let marker = rig.marker(other)?;
    ensure(poll(PATIENCE, || rig.has_passed(marker))?, "a marker that was only polled never passed")?;
    let last = rig.timestamp(other)?;
    ensure(!rig.elapsed(third, last)?.is_zero(), "no time passed between two timestamps around work")?;
    for (from, to) in [(second, first), (third, second), (last, third), (last, last)] {
        ensure_eq(rig.elapsed(from, to)?, Duration::ZERO, "the time back to a timestamp that is no later")?;
    }
    Ok(())
}

pub(super) fn timestamps_outlive_their_stream_and_may_be_released_untaken(rig: &mut Rig) -> Verdict {
    let mut job = SlowJob::new(rig)?;
    for _ in 0..3 {
        let stream = rig.stream()?;
        let before = rig.timestamp(stream)?;
        job.produce(rig, stream)?;
        // A backend may recycle it for the next one.
        let untaken = rig.timestamp(stream)?;
        rig.release_timestamp(untaken)?;
        job.produce_and_fetch(rig, stream)?;
        let after = rig.timestamp(stream)?;
        rig.release_stream(stream)?;
        ensure_eq(rig.elapsed(after, before)?, Duration::ZERO, "the time back to an earlier timestamp")?;
        job.ensure_arrived("behind a timestamp that followed a released one")?;
        rig.release_timestamp(before)?;
    }
    Ok(())
}
