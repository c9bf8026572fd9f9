//! A stand-in for `libxpurt.so.1`, the Kunlunxin XRE4 runtime. Tests load it through `devheap-standin`.
//!
//! This generation has no event query and no asynchronous copy.

mod runtime;

use runtime::{DRIVER, Generation};

const UNINIT: i32 = -702;
const ABNORMAL: i32 = -713;
const KEXCEPTION: i32 = -714;

const GENERATION: Generation = Generation {
    version: (4, 33),
    model: 2,
    host_wait_covers_every_record: true,
    forked: UNINIT,
    shut_down: UNINIT,
    lost: ABNORMAL,
    faulted: KEXCEPTION,
};
