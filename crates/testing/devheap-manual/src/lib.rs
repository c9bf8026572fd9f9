//! Runs the Rust examples of the README and `docs`: the build script makes a doctest of each.
//!
//! The Python package's `test_manual.py` covers the other blocks, and the links.

use std::env;
use std::error::Error;

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/examples.rs"));

/// Runs an example in an empty folder, with the stand-in drivers as `cuda` and `xpu`.
///
/// # Panics
/// If it fails, or breaks a rule of a driver.
pub fn run(example: impl FnOnce() -> Result<(), Box<dyn Error>>) {
    let drivers = [devheap_standin::cuda(), devheap_standin::xre5()];
    let folder = tempfile::tempdir().expect("cannot create a folder");
    env::set_current_dir(&folder).expect("cannot enter the folder");
    example().unwrap_or_else(|error| panic!("the example failed: {error}"));
    drivers.iter().for_each(|driver| driver.assert_no_violations());
}
