//! The simulator's own memory under long runs.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use devheap_backend::DeviceBackend;
use devheap_sim::HazardKind::Race;

use crate::rig::Rig;

thread_local! {
    static HELD_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD_BYTES.set(HELD_BYTES.get() + layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD_BYTES.set(HELD_BYTES.get() - layout.size() as isize);
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// After `rounds` to warm up, three times as many must take hardly any more memory.
#[track_caller]
fn stays_flat(rounds: u64, round: impl Fn(&Rig, u64)) {
    let (rig, baseline) = (Rig::new(), HELD_BYTES.get());
    let [warm, later] = [0..rounds, rounds..4 * rounds].map(|indices| {
        let held = indices.map(|index| {
            round(&rig, index);
            HELD_BYTES.get() - baseline
        });
        held.max().unwrap()
    });
    assert!(later < warm + warm / 4, "{warm} bytes grew to {later}");
    assert_eq!(rig.hazards(), []);
}

#[test]
fn memory_is_flat_when_nobody_asks_and_the_clock_stands_still() {
    stays_flat(70_000, |rig, index| {
        let block = rig.segment.span(index * 7919 % 1000 * 256, (1 + index % 13) * 256);
        rig.claim(rig.a, block);
        rig.retire(block, &[rig.a]);
    });
}

#[test]
fn memory_is_flat_when_streams_come_and_go_unasked() {
    stays_flat(3000, |rig, _| {
        let visitor = rig.stream();
        rig.order(rig.a, visitor);
        rig.write(visitor, rig.block());
        rig.order(visitor, rig.a);
        unsafe { rig.release_stream(visitor) }.unwrap();
        rig.advance();
    });
}

#[test]
fn accesses_that_the_host_has_seen_end_are_forgotten() {
    stays_flat(10_000, |rig, index| {
        rig.write(rig.a, rig.segment.span(index * 2, 1));
        rig.sync(rig.a);
    });
}

#[test]
fn an_access_that_nobody_asked_about_is_never_forgotten() {
    let rig = Rig::new();
    rig.read(rig.b, rig.block());
    unsafe { rig.release_stream(rig.b) }.unwrap();
    for _ in 0..5000 {
        unsafe { rig.release_stream(rig.stream()) }.unwrap();
        rig.drain();
    }
    rig.write(rig.a, rig.block());
    assert_eq!(rig.kinds(), [Race]);
}
