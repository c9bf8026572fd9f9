//! The heap under a driver that fails.

#![allow(clippy::undocumented_unsafe_blocks)]

mod chapters;
mod faulty;
mod held_calls;
mod late_completion;
mod panics;
mod refusals;
mod simulator;
mod standins;
mod sweep;

use devheap::{Error, OutOfMemory};

/// The figures of an out-of-memory error, which must add up.
#[track_caller]
fn figures(error: &Error) -> &OutOfMemory {
    let Error::OutOfMemory(it) = error else { panic!("expected out of memory, got {error:?}") };
    let held = it.live_bytes + it.padding_bytes + it.pending_bytes + it.graph_bytes + it.pool_bytes;
    assert_eq!(held + it.stranded_bytes + it.free_bytes + it.others_bytes, it.budget_bytes, "{it:?}");
    it
}
