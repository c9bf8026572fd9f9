//! A stand-in for `libxpurt.so.2`, the Kunlunxin XRE5 runtime. Tests load it through `devheap-standin`.
//!
//! No header of this generation is public, so it keeps XRE4's rules and limits, and adds two functions.
//! Its driver is modelled on CUDA's, and the state of the device and of an event comes back in CUDA's codes, negated.

// Shared as source, because each library needs the symbols and the state to itself.
#[path = "../../devheap-standin-xre4/src/runtime.rs"]
mod runtime;

use devheap_standin_core::{Failure, entry_points};
use runtime::{DRIVER, Generation, copy, event, stream};

const NOT_INITIALIZED: i32 = -3;
const DEINITIALIZED: i32 = -4;
const NOT_READY: i32 = -600;
const ILLEGAL_ADDRESS: i32 = -700;
const LAUNCH_FAILED: i32 = -719;

const GENERATION: Generation = Generation {
    version: (5, 0),
    model: 300,
    host_wait_covers_every_record: false,
    forked: NOT_INITIALIZED,
    shut_down: DEINITIALIZED,
    lost: LAUNCH_FAILED,
    faulted: ILLEGAL_ADDRESS,
};

entry_points! {
    fn xpu_event_query(call, handle: u64) {
        let work = event(call, handle)?.awaited_by_host.clone();
        if call.streams.report(&work) { Ok(()) } else { Err(Failure::Code(NOT_READY)) }
    }

    // Nothing says that pageable memory is staged, so it too is touched only when the stream gets there.
    fn xpu_memcpy_async(call, to: u64, from: u64, len: u64, kind: i32, handle: u64) {
        let stream = stream(call, handle)?;
        call.submit(stream, copy(to, from, len, kind)?)
    }
}
