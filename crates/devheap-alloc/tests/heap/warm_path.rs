//! The warm path calls neither the driver nor the system allocator, and its books are small.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::rig::*;

struct Counting;

thread_local! {
    /// This thread's calls, and the bytes that it holds.
    static COUNTS: Cell<(u64, isize)> = const { Cell::new((0, 0)) };
}

fn count(bytes: isize) {
    COUNTS.set((COUNTS.get().0 + 1, COUNTS.get().1 + bytes));
}

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    /// The default would write, and so commit, every byte of the simulator's pinned memory.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_step_makes_no_driver_call_and_no_system_allocation() {
    for virtual_memory in [true, false] {
        let rig = Rig::new(device().virtual_memory(virtual_memory));
        let [stream, _another] = rig.streams();
        let step = || {
            let (mut rng, mut live) = (fastrand::Rng::with_seed(7), [const { None }; 200]);
            let before = (rig.device.calls(), COUNTS.get().0);
            for _ in 0..5000 {
                let mut buffer = stream.alloc(1 + (rng.u64(..64 * MIB) >> rng.u32(..24))).unwrap();
                if rng.bool() {
                    stream.submit(&[], &mut [&mut buffer], |_| ()).unwrap();
                }
                live[rng.usize(..200)] = Some(buffer);
            }
            drop(live);
            (rig.device.calls() - before.0, COUNTS.get().0 - before.1)
        };
        let (driver_calls, system_calls) = step();
        assert!(driver_calls > 0 && system_calls > 0);
        (0..5).for_each(|_| _ = step());
        assert_eq!(step(), (0, 0));
    }
}

#[test]
fn bookkeeping_is_at_most_128_bytes_a_block_with_its_handle() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let before = COUNTS.get().1;
    let buffers: Vec<_> = (0..100_000).map(|_| stream.alloc(512).unwrap()).collect();
    assert!((COUNTS.get().1 - before) as usize <= 128 * buffers.len());
}

/// For each of so many steps, whether it called the system allocator.
fn steps_that_allocate(steps: u64, len_in: fn(u64) -> u64) -> Vec<bool> {
    let rig = Rig::with(device().contents(false), |heap| heap.learn(true).initial_reservation(64 * MIB));
    let [stream] = rig.streams();
    let step = |step| {
        let before = COUNTS.get().0;
        drop([1, 3, 2].map(|factor| stream.alloc(factor * len_in(step)).unwrap()));
        rig.mark_step();
        COUNTS.get().0 > before
    };
    (0..steps).map(step).collect()
}

#[test]
fn a_planned_step_makes_no_system_allocation() {
    assert_eq!(steps_that_allocate(8, |_| MIB)[5..], [false; 3]);
}

#[test]
fn work_that_never_repeats_is_watched_ever_more_seldom() {
    let is_watched = steps_that_allocate(1000, |step| MIB + step * 1001);
    let count = |steps: &[bool]| steps.iter().filter(|&&is_watched| is_watched).count();
    assert!(count(&is_watched[..20]) >= 10 && count(&is_watched[400..]) <= 6, "{is_watched:?}");
}
