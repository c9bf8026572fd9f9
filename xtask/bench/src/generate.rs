//! Families of generated traces, each of which is hard on an allocator in one way.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use devheap_trace::{Event, Trace};
use fastrand::Rng;

use crate::varlen;

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, ValueEnum)]
pub enum Family {
    /// Transformers whose sequence lengths vary
    Varlen,
    /// A server that spreads its requests over 8, 32 and 256 streams
    StreamPool,
    /// 30, 100 and 300 small survivors, each in the place of a large block
    Comb,
}

/// Writes a family into `folder` and returns the paths. The same seed gives the same traces.
pub fn write_all(family: Family, folder: &Path, seed: u64) -> Result<Vec<PathBuf>> {
    let mut rng = Rng::with_seed(seed);
    // Numbers are padded so that the files sort by them.
    let named =
        |name: &str, count: u64, events| Ok((format!("{name}-{count:03}"), Trace::from_events(events)?));
    let traces: Result<Vec<_>> = match family {
        Family::Varlen => varlen::traces(&mut rng),
        Family::StreamPool => {
            [8, 32, 256].into_iter().map(|n| named("streams", n, stream_pool(n, rng.clone()))).collect()
        }
        Family::Comb => [30, 100, 300].into_iter().map(|n| named("comb", n, comb(n))).collect(),
    };
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let write = |(name, trace): (String, Trace)| {
        let path = folder.join(format!("{name}.csv.gz"));
        let written = File::create(&path).and_then(|file| trace.write_gzipped(file));
        written.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    };
    traces?.into_iter().map(write).collect()
}

/// Each request takes the next stream, allocates 20 blocks of 1 KiB to 128 MiB, and frees them.
fn stream_pool(streams: u64, mut rng: Rng) -> Vec<Event> {
    let mut events = Vec::new();
    for request in 0..1500 {
        let mut size = || (10.0 + 17.0 * rng.f64()).exp2() as u64;
        events.extend((0..20).map(|id| Event::Alloc { id, size: size(), stream: request % streams }));
        events.extend(frees(0..20));
    }
    events
}

/// Large blocks come and go, a small block is left in the place of each, and then larger ones come. An allocator
/// that gave each large block one page cannot move the memory around the survivors.
fn comb(teeth: u64) -> Vec<Event> {
    let alloc = |id, mib| Event::Alloc { id, size: mib * MIB, stream: 0 };
    let mut events = Vec::from_iter((0..teeth).map(|id| alloc(id, 256)));
    events.extend(frees(0..teeth));
    events.extend((0..teeth).flat_map(|id| [alloc(id, 250), alloc(teeth + id, 4)]));
    events.extend(frees(0..teeth));
    events.extend((0..teeth * 48 / 100).map(|id| alloc(id, 512)));
    events
}

fn frees(ids: Range<u64>) -> impl Iterator<Item = Event> {
    ids.map(|id| Event::Free { id })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_uses_every_stream_for_the_same_requests() -> Result<()> {
        let [few, many] = [8, 256].map(|streams| Trace::from_events(stream_pool(streams, Rng::with_seed(1))));
        let (few, many) = (few?, many?);
        assert_eq!((few.stream_ids().len(), many.stream_ids().len()), (8, 256));
        assert_eq!((few.ops(), few.peak_live_bytes()), (60_000, many.peak_live_bytes()));
        Ok(())
    }

    #[test]
    fn a_comb_never_needs_more_than_its_first_blocks() -> Result<()> {
        let trace = Trace::from_events(comb(100))?;
        assert_eq!((trace.ops(), trace.peak_live_bytes()), (548, 100 * 256 * MIB));
        Ok(())
    }
}
