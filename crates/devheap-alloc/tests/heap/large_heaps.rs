//! Heaps so large that their long loops let go of the lock, while other threads allocate and free.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use devheap::backend::{DeviceBackend, Span};
use devheap::sim::SimDeviceBuilder;
use devheap::{Buffer, Holder, Stream, StreamOptions};
use fastrand::Rng;

use crate::rig::*;

const PAGE: u64 = 16 * KIB;
const BLOCKS: u64 = 20_000;
const CRUMB: u64 = 512;
/// More than the other threads' live blocks can touch: two threads have 16 each, on at most two pages.
const SPARE: u64 = 96 * PAGE;

/// A buffer that the simulator knows to be live, so that it reports any overlap, early reuse or unmapping.
struct Claimed<'a> {
    rig: &'a Rig,
    buffer: Buffer,
    span: Span,
}

impl<'a> Claimed<'a> {
    fn written(rig: &'a Rig, stream: &Stream, len: u64) -> Self {
        let buffer = stream.alloc(len).unwrap();
        let span = buffer.span().unwrap();
        rig.device.claim(stream.handle(), span);
        rig.write_raw(stream, &buffer);
        Self { rig, buffer, span }
    }
}

impl Drop for Claimed<'_> {
    fn drop(&mut self) {
        self.rig.device.retire(self.span, &[]);
    }
}

fn small_pages() -> SimDeviceBuilder {
    device().contents(false).page_size(PAGE).reorder(1)
}

/// Runs `work` while a thread for each of `streams` allocates and frees there, and first drops its share of `litter`.
fn among_threads(rig: &Rig, streams: [&Stream; 2], mut litter: Vec<Claimed>, work: impl FnOnce()) {
    struct SetOnDrop<'a>(&'a AtomicBool);

    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    let (is_over, shares) = (&AtomicBool::new(false), [litter.split_off(litter.len() / 2), litter]);
    std::thread::scope(|scope| {
        for ((stream, mut share), seed) in streams.into_iter().zip(shares).zip(0..) {
            scope.spawn(move || {
                let (mut rng, mut live) = (Rng::with_seed(seed), [const { None }; 15]);
                // Without a bound, slow work would see a step with more requests than can be planned.
                for _ in (0..BLOCKS).take_while(|_| !is_over.load(SeqCst)) {
                    share.pop();
                    live[rng.usize(..15)] = Some(Claimed::written(rig, stream, rng.u64(1..4 * CRUMB)));
                    rig.device.advance();
                    std::thread::yield_now();
                }
            });
        }
        let _stop = SetOnDrop(is_over);
        work();
    });
}

fn assert_ends_empty(rig: &Rig) {
    rig.synchronize().unwrap();
    rig.trim().unwrap();
    assert_eq!((rig.stats().live_bytes, rig.device.usage().reserved_bytes), (0, 0));
}

#[test]
fn a_request_gathers_tens_of_thousands_of_pending_blocks() {
    for options in [StreamOptions::new(), StreamOptions::new().may_block(true), like_pytorch()] {
        let rig = Rig::new(small_pages().capacity(BLOCKS * CRUMB + SPARE));
        let [home, reader, asker, bystander] = [(); 4].map(|()| rig.stream_with(options).unwrap());
        let mut crumbs: Vec<_> = (0..BLOCKS).map(|_| Claimed::written(&rig, &home, CRUMB)).collect();
        reader.wait_for(&home).unwrap();
        for crumb in crumbs.iter().step_by(2) {
            crumb.buffer.record_use(&reader).unwrap();
            rig.write_raw(&reader, &crumb.buffer);
        }
        Rng::with_seed(0).shuffle(&mut crumbs);
        drop(crumbs);
        among_threads(&rig, [&home, &bystander], vec![], || {
            drop(Claimed::written(&rig, &asker, BLOCKS * CRUMB));
        });
        assert_ends_empty(&rig);
    }
}

#[test]
fn trims_and_reports_stay_right_among_tens_of_thousands_of_holes() {
    for (virtual_memory, options) in
        [(true, StreamOptions::new()), (true, like_pytorch()), (false, like_pytorch())]
    {
        let rig = Rig::new(small_pages().virtual_memory(virtual_memory));
        let [home, dropped, bystander] = [(); 3].map(|()| rig.stream_with(options).unwrap());
        let mut rng = Rng::with_seed(0);
        let mut blocks: Vec<_> = (0..BLOCKS)
            .map(|block| Claimed::written(&rig, [&home, &dropped][block as usize % 2], rng.u64(1..PAGE / 4)))
            .collect();
        rng.shuffle(&mut blocks);
        let litter = blocks.split_off(2 * blocks.len() / 3);
        blocks.truncate(blocks.len() / 2);
        among_threads(&rig, [&home, &bystander], litter, || {
            drop(dropped);
            for _ in 0..3 {
                rig.synchronize().unwrap();
                rig.trim().unwrap();
                let dump = rig.dump().unwrap();
                let live = dump.pieces.iter().filter(|piece| matches!(piece.holder, Holder::Buffer(_)));
                assert_eq!(live.count() as u64, dump.stats.allocations - dump.stats.frees);
                assert_eq!(
                    dump.pieces.iter().map(|piece| piece.bytes).sum::<u64>(),
                    dump.stats.reserved_bytes
                );
                figures(home.alloc(rig.budget() + 1));
                blocks.truncate(blocks.len() / 2);
            }
        });
        drop(blocks);
        assert_ends_empty(&rig);
    }
}

#[test]
fn a_plan_for_ten_thousand_requests_is_taken_up_and_dropped() {
    let rig = Rig::with(small_pages(), |heap| heap.learn(true));
    let [stream, bystander] = rig.streams();
    let step = |len: u64| {
        let mut live = std::collections::VecDeque::new();
        for block in 0..BLOCKS / 2 {
            live.push_back(Claimed::written(&rig, &stream, len + block % 7 * 256));
            live.drain(..live.len().saturating_sub(64));
        }
    };
    rig.mark_step();
    for len in [CRUMB; 4].into_iter().chain([8 * CRUMB; 4]) {
        step(len);
        among_threads(&rig, [&bystander; 2], vec![], || rig.mark_step());
        rig.check().unwrap();
    }
    assert!(rig.stats().plan_hits > 0 && rig.stats().plan_misses > 0, "{:?}", rig.stats());
    assert_ends_empty(&rig);
}
