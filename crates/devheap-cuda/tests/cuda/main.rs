//! The backend on the stand-in driver. Each test has a process, and so a driver, of its own.

#![allow(clippy::undocumented_unsafe_blocks)]

mod captures;
mod conformance;
mod failures;
mod loading;
mod paging;
mod streams;
mod timestamps;

use devheap_standin::Standin;

/// Runs a test that must break no rule of the driver's, and give everything back.
fn on_standin(test: impl FnOnce(&'static Standin)) {
    devheap_standin::isolated(|| {
        let driver = devheap_standin::cuda();
        test(driver);
        assert!(driver.outstanding().is_empty(), "{:?}", driver.outstanding());
    });
}
