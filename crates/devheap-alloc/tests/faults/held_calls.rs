//! Holds each slow driver call of a program in turn. Another thread must be able to use the heap meanwhile, and the
//! call then succeeds or fails.

use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use devheap::sim::Call;
use devheap::{Heap, Release, Result, Stream, StreamOptions};

use crate::sweep::{Fault, Victim, explains};

/// The page size of both devices.
pub const PAGE: u64 = 2 << 20;
/// Too little for two of the program's buffers, so each needs the memory of the one before.
const BUDGET: u64 = 10 * PAGE;
const LARGE: u64 = 5 * PAGE;
/// After this long a held call goes on, so that a thread that is wrongly blocked fails the test.
const PATIENCE: Duration = Duration::from_secs(10);

pub const WITH_PAGES: [Call; 6] = [
    Call::ReserveRange,
    Call::AllocatePage,
    Call::Map,
    Call::Unmap,
    Call::ReleasePage,
    Call::SynchronizeUnknownStreams,
];
pub const WITH_SEGMENTS: [Call; 3] =
    [Call::AllocateSegment, Call::ReleaseSegment, Call::SynchronizeUnknownStreams];

/// A device whose driver can run a test's code at the start of a call.
pub trait Intercept: Victim {
    /// Lets `skip` calls of the kind through, and runs `action` in the next.
    fn intercept(&self, call: Call, skip: u64, action: impl FnOnce() + Send + 'static);
}

/// Makes a test for each way in which a held call ends.
macro_rules! for_each_ending {
    ($name:ident, $sweep:expr) => {
        mod $name {
            use super::*;

            #[test]
            fn a_warm_allocation_a_drop_and_stats_return_during_any_slow_call() {
                $sweep(None);
            }

            #[test]
            fn a_call_that_fails_after_the_heap_has_changed_is_undone() {
                $sweep(Some(Fault::Transient));
            }

            #[test]
            fn a_call_that_is_refused_memory_after_the_heap_has_changed_is_undone() {
                $sweep(Some(Fault::OutOfMemory));
            }
        }
    };
}
pub(crate) use for_each_ending;

#[derive(Clone, Copy, Debug)]
struct Case {
    call: Call,
    skip: u64,
    fault: Option<Fault>,
    release: Release,
    /// Whether the thread that is not held has a stream like PyTorch's.
    keeps_its_memory: bool,
}

pub fn hold_each<V: Intercept>(open: impl Fn() -> V, calls: &[Call], fault: Option<Fault>) {
    let settings = [
        (Release::OnTrim, false),
        (Release::OnTrim, true),
        (Release::AtOnce, false),
        (Release::Above(PAGE), false),
    ];
    for &call in calls {
        for (release, keeps_its_memory) in settings {
            let was_reached = |&skip: &u64| {
                let (victim, case) = (open(), Case { call, skip, fault, release, keeps_its_memory });
                println!("{case:?}");
                let was_reached = run(&victim, case);
                victim.close(false);
                was_reached
            };
            assert!((0..).take_while(was_reached).count() > 0, "the program never calls {call:?}");
        }
    }
}

/// Grows, moves memory between streams, waits for the device, and releases.
fn program(heap: &Heap, stream: &Stream, keeper: &Stream) -> Result<()> {
    if heap.backend().virtual_memory().is_some() {
        stream.alloc_growable(PAGE, LARGE)?.grow(2 * PAGE)?;
    }
    for stream in [stream, keeper, stream, keeper] {
        stream.fill(&mut stream.alloc(LARGE)?.view_mut(..64)?, 1)?;
    }
    heap.synchronize()?;
    heap.trim().map(drop)
}

/// Tells whether the program got as far as the call.
fn run(victim: &impl Intercept, Case { call, skip, fault, release, keeps_its_memory }: Case) -> bool {
    let heap = Heap::builder(victim.backend()).budget(BUDGET).release(release).build().unwrap();
    let [stream, keeper, warm] = [false, true, keeps_its_memory].map(|keeps| {
        heap.stream_with(StreamOptions::new().may_block(keeps).keeps_its_memory(keeps)).unwrap()
    });
    // The first leaves a hole in its page. The last ends in the page where the program's growth begins.
    let [small, whole_page, neighbour] = [(&warm, 256), (&warm, PAGE), (&stream, 3 * PAGE / 2)]
        .map(|(stream, len)| stream.alloc(len).unwrap());

    let ((arrive, arrived), (open, gate), (tell, told)) = (channel(), channel(), channel());
    let finish = arrive.clone();
    victim.intercept(call, skip, move || {
        _ = arrive.send(true);
        _ = tell.send(gate.recv_timeout(PATIENCE).is_ok());
    });
    let (was_reached, result) = thread::scope(|scope| {
        let held = scope.spawn(|| {
            let result = program(&heap, &stream, &keeper);
            _ = finish.send(false);
            result
        });
        let was_reached = arrived.recv_timeout(PATIENCE).unwrap();
        // If the program has ended, these drops may make the call, and must not be held in it.
        let open = was_reached.then_some(open);
        drop((whole_page, neighbour));
        if let Some(open) = open {
            let (second, stats) = (warm.alloc(256).unwrap(), heap.stats());
            assert!(stats.live_bytes >= small.len() + second.len() && stats.reserved_bytes <= BUDGET);
            drop(second);
            fault.inspect(|&fault| victim.plant(0, fault));
            assert!(open.send(()).is_ok() && told.recv().unwrap(), "the heap waited for the held call");
        }
        (was_reached, held.join().unwrap())
    });
    assert!(victim.withdraw(), "the fault has not struck");
    if let Err(error) = result {
        assert!(fault.is_some_and(|fault| explains(fault, &error)), "{error:?}");
    }

    heap.check().unwrap();
    drop(small);
    heap.synchronize().unwrap();
    if release == Release::AtOnce && fault.is_none() {
        assert_eq!(heap.stats().reserved_bytes, 0, "a drop's release was forgotten");
    }
    assert_eq!(heap.stats().reserved_bytes, heap.backend().usage().reserved_bytes);
    drop(stream.alloc(BUDGET).unwrap());
    assert_eq!(heap.backend().usage().peak_reserved_bytes, BUDGET);
    was_reached
}
