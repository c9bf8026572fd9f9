//! Random work on reordering streams. The simulator judges the order, and the bytes are checked too.

use std::collections::BTreeMap;

use devheap::backend::DeviceBackend;
use devheap::{AllocOptions, Buffer, Cause, PoolOptions, RecoveryStep, Stats, Stream, StreamOptions, Ticket};
use fastrand::Rng;

use crate::rig::*;

const PAGE: u64 = 64 * KIB;
const CAPACITY: u64 = 12 * MIB;

/// A buffer whose ends hold `byte`. Touching only its ends keeps the test quick.
struct Live {
    buffer: Buffer,
    byte: u8,
}

struct Work<'a> {
    rig: &'a Rig,
    rng: Rng,
    virtual_memory: bool,
    /// The pages that a pool has set aside.
    withheld: u64,
    streams: Vec<Stream>,
    live: Vec<Live>,
    downloads: Vec<(Ticket, u8)>,
}

impl Work<'_> {
    fn new_stream(&mut self) -> Stream {
        let options =
            StreamOptions::new().may_block(self.rng.u8(..4) == 0).marker_at_every_free(self.rng.u8(..6) == 0);
        self.rig.stream_with(options).unwrap()
    }

    fn any_stream(&mut self) -> Stream {
        self.rng.choice(&self.streams).unwrap().clone()
    }

    fn allocate(&mut self, stream: &Stream) -> Option<Buffer> {
        let len = 1 + (self.rng.u64(..3 * MIB) >> (self.rng.u32(..3) * self.rng.u32(..7)));
        let alignment = if self.rng.u8(..8) == 0 { 1 << self.rng.u32(..=PAGE.ilog2()) } else { 1 };
        let exportable = alignment == 1 && self.rng.u8(..16) == 0;
        let plain = alignment == 1 && !exportable;
        let options = AllocOptions::new().alignment(alignment).exportable(exportable);
        match if plain { stream.alloc(len) } else { stream.alloc_with(len, &options) } {
            Ok(buffer) => {
                assert_eq!(buffer.address() % alignment, 0);
                assert!(self.live.iter().all(|live| !overlap(&live.buffer, buffer.address(), len)));
                Some(buffer)
            }
            failed => {
                assert_eq!(figures(failed).cause, Cause::Full);
                assert!(
                    !self.virtual_memory
                        || self.live_pages() + self.withheld + len.div_ceil(PAGE) > CAPACITY / PAGE,
                    "falsely"
                );
                None
            }
        }
    }

    fn live_pages(&self) -> u64 {
        let mut pages = BTreeMap::new();
        for span in self.live.iter().filter_map(|live| live.buffer.span()) {
            pages.extend(
                (span.offset / PAGE..(span.offset + span.len).div_ceil(PAGE))
                    .map(|page| ((span.region.0, page), ())),
            );
        }
        pages.len() as u64
    }

    fn write(&mut self, mut buffer: Buffer) {
        let (stream, byte, len) = (self.any_stream(), self.rng.u8(..), buffer.len());
        stream
            .submit(&[], &mut [&mut buffer], |job| self.rig.device.launch(job.stream(), &[], job.writes()))
            .unwrap();
        stream.fill(&mut buffer.view_mut(..1).unwrap(), byte).unwrap();
        stream.fill(&mut buffer.view_mut(len - 1..).unwrap(), byte).unwrap();
        self.live.push(Live { buffer, byte });
    }

    fn step(&mut self) {
        let (stream, other) = (self.any_stream(), self.any_stream());
        let some = (!self.live.is_empty()).then(|| self.rng.usize(..self.live.len()));
        match (self.rng.u32(..100), some) {
            (0..27, _) => self.allocate(&stream).into_iter().for_each(|buffer| self.write(buffer)),
            (27..37, _) => {
                let Some(buffer) = self.allocate(&stream) else { return };
                self.rig.write_raw(&stream, &buffer);
                other.wait_for(&stream).unwrap();
                buffer.record_use(&other).unwrap();
                self.rig.write_raw(&other, &buffer);
            }
            (37..60, Some(at)) => drop(self.live.swap_remove(at)),
            (60..70, Some(at)) => self.rig.read(&stream, &self.live[at].buffer),
            (70..76, Some(at)) => {
                let buffer = self.live.swap_remove(at).buffer;
                self.write(buffer);
            }
            (76..86, Some(at)) => {
                let Live { buffer, byte } = &self.live[at];
                let end = if self.rng.bool() { buffer.view(..1) } else { buffer.view(buffer.len() - 1..) };
                self.downloads
                    .push((stream.download(&end.unwrap(), self.rig.pinned(1).unwrap()).unwrap(), *byte));
            }
            (86..90, _) => stream.wait_for(&other).unwrap(),
            (90..92, _) => {
                let at = self.rng.usize(..self.streams.len());
                self.streams[at] = self.new_stream();
            }
            (92, _) => drop(self.rig.trim().unwrap()),
            (93, _) => stream.synchronize().unwrap(),
            (94, _) => self.rig.check().unwrap(),
            _ => (0..self.rng.u32(..100)).for_each(|_| self.rig.device.advance()),
        }
    }
}

fn run(seed: u64, virtual_memory: bool) -> Stats {
    let mut rng = Rng::with_seed(seed);
    let device = device().capacity(CAPACITY).page_size(PAGE).virtual_memory(virtual_memory).reorder(seed);
    let device = device.idle_queries(rng.bool()).max_range_size(if rng.bool() { 4 * MIB } else { GIB });
    let rig = Rig::with(device, |heap| heap.initial_reservation(rng.u64(..2) * rng.u64(..CAPACITY)));
    let withheld = rng.u64(..2) * rng.u64(..32);
    let pool = rig.pool(PoolOptions::new("aside").reserve(withheld * PAGE)).unwrap();
    let mut work =
        Work { rig: &rig, rng, virtual_memory, withheld, streams: vec![], live: vec![], downloads: vec![] };
    work.streams = (0..work.rng.u32(1..5)).map(|_| work.new_stream()).collect();
    (0..1500).for_each(|_| work.step());
    for (ticket, byte) in work.downloads.drain(..) {
        assert_eq!(ticket.wait().unwrap()[0], byte);
    }
    drop((work, pool));
    rig.synchronize().unwrap();
    rig.trim().unwrap();
    assert_eq!((rig.stats().live_bytes, rig.device.usage().reserved_bytes), (0, 0));
    rig.stats()
}

fn run_many(virtual_memory: bool) {
    let runs: Vec<_> =
        (0..40).inspect(|seed| println!("seed {seed}")).map(|seed| run(seed, virtual_memory)).collect();
    assert!(runs.iter().any(|stats| stats.recoveries(RecoveryStep::WaitOnHost) > 0));
    assert!(runs.iter().any(|stats| stats.out_of_memory_errors > 0));
}

#[test]
fn random_work_is_safe_and_never_fails_falsely_with_pages() {
    run_many(true);
}

#[test]
fn random_work_is_safe_with_segments() {
    run_many(false);
}
