//! A backend that panics, at each call of each chapter in turn.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use devheap::sim::{Call, SimDevice};
use devheap::{Error, Heap};

use crate::chapters::{CHAPTERS, Chapter, LEARNING, ROOM, use_all_room};

const UNIT: u64 = 4096;

#[test]
fn after_a_panic_in_any_call_the_heap_works_or_says_that_it_cannot() {
    let mut runs = 0;
    // A panic would leave the driver's capture open, which is not the heap's to end.
    for (name, chapter) in CHAPTERS.into_iter().filter(|(name, _)| *name != "capture") {
        for &call in Call::ALL {
            let has_struck = |&skip: &u64| {
                catch_unwind(|| run(chapter, name.starts_with(LEARNING), call, skip))
                    .unwrap_or_else(|_| panic!("a panic at {call:?} number {skip} of {name}"))
            };
            runs += (0..).take_while(has_struck).count();
        }
    }
    assert!(runs > 0);
}

/// Tells whether the chapter got as far as the call.
fn run(chapter: Chapter, learns: bool, call: Call, skip: u64) -> bool {
    let device = SimDevice::builder().page_size(UNIT).contents(true).build();
    let heap = Heap::builder(device.clone()).budget(ROOM * UNIT).learn(learns).build().unwrap();
    let is_armed = Arc::new(AtomicBool::new(true));
    let trigger = is_armed.clone();
    device.intercept(call, skip, move || {
        if trigger.swap(false, SeqCst) {
            resume_unwind(Box::new(()));
        }
    });
    let outcome = catch_unwind(AssertUnwindSafe(|| chapter(&heap, UNIT)));
    let has_struck = !is_armed.swap(false, SeqCst);
    assert!(outcome.err().is_none_or(|panic| panic.is::<()>()), "the backend's panic led to another");

    match use_all_room(&heap, UNIT) {
        Ok(()) => heap.check().unwrap(),
        Err(error) => assert!(has_struck && matches!(error, Error::Inconsistent(_)), "{error:?}"),
    }
    drop(heap);
    assert_eq!(device.hazards(), []);
    has_struck
}
