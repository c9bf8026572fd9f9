//! Any thread may call any method at any time.

use std::panic::resume_unwind;
use std::thread;

use super::rig::{KIB, Rig};
use super::verdict::{Verdict, ensure_eq};

const THREADS: u64 = 4;
const ROUNDS: u64 = 8;
const LEN: u64 = 16 * KIB;

/// Runs `body` on several threads at once, each with its number and a rig of its own.
fn on_threads(rig: &Rig, body: impl Fn(&mut Rig, u64) -> Verdict + Sync) -> Verdict {
    let (device, body) = (rig.device, &body);
    thread::scope(|scope| {
        let spawn = |index| scope.spawn(move || Rig::with(device, |rig| body(rig, index)));
        let threads: Vec<_> = (0..THREADS).map(spawn).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

pub(super) fn threads_use_the_device_at_once(rig: &mut Rig) -> Verdict {
    let before = rig.device.usage().driver_calls;
    on_threads(rig, |rig, index| {
        (0..ROUNDS).try_for_each(|round| {
            let (writer, reader, span) = (rig.stream()?, rig.stream()?, rig.span(LEN)?);
            let expected = rig.write(writer, span, index * ROUNDS + round)?;
            let written = rig.marker(writer)?;
            rig.wait_on_stream(reader, written)?;
            rig.ensure_holds(reader, span, &expected, "one thread's segment")?;
            rig.release_all()
        })
    })?;
    ensure_eq(rig.device.usage().driver_calls - before, 2 * THREADS * ROUNDS, "driver calls of all threads")
}

pub(super) fn threads_share_streams_and_markers(rig: &mut Rig) -> Verdict {
    let (setup, shared, span) = (rig.stream()?, rig.stream()?, rig.span(THREADS * LEN)?);
    let initial = rig.write(setup, span, 0)?;
    let ready = rig.marker(setup)?;
    on_threads(rig, |rig, index| {
        let (part, landing) = (span.part(index * LEN, LEN), rig.landing(LEN)?);
        let mut expected = initial[(index * LEN) as usize..][..LEN as usize].to_vec();
        rig.wait_on_stream(shared, ready)?;
        let rounds = (0..ROUNDS).try_for_each(|round| {
            let byte = (index * ROUNDS + round) as u8;
            rig.fill(shared, part.part(round * KIB, KIB), byte)?;
            expected[(round * KIB) as usize..][..KIB as usize].fill(byte);
            rig.download(shared, landing.at(0), part)?;
            let fetched = rig.marker(shared)?;
            rig.wait(fetched)?;
            rig.wait(ready)?;
            landing.ensure_holds(&expected, "one thread's work on a shared stream")
        });
        // This thread's rig does not own the stream, so it would not wait before it frees `landing`.
        rounds.and(rig.synchronize(shared))
    })
}

pub(super) fn threads_map_pages_at_once(rig: &mut Rig) -> Verdict {
    let range = rig.range(THREADS)?;
    on_threads(rig, |rig, index| {
        (0..ROUNDS).try_for_each(|round| {
            let (stream, page) = (rig.stream()?, rig.page()?);
            let mapped = rig.map(range, index, &[page])?;
            let span = mapped.part(0, LEN.min(mapped.len));
            let expected = rig.write(stream, span, index * ROUNDS + round)?;
            rig.ensure_holds(stream, span, &expected, "one thread's page in a shared range")?;
            rig.release_all()
        })
    })
}
