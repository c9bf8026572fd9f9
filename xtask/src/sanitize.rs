//! `cargo xtask sanitize`: the tests that touch real bytes, under AddressSanitizer.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Some tests ask for more memory than the machine has, and expect an error.
const MAY_REFUSE: &str = "allocator_may_return_null=1";

/// Naming the target keeps the sanitizer out of build scripts and macros.
pub fn run(sh: &Shell) -> Result<()> {
    let target = cmd!(sh, "rustc +nightly --print host-tuple").read().context("this needs nightly Rust")?;
    sh.set_var("RUSTFLAGS", "-Zsanitizer=address");
    let test = || cmd!(sh, "cargo +nightly test --locked --target {target} --target-dir target/sanitize");
    test().args(["--package=devheap-host", "--tests"]).env("ASAN_OPTIONS", MAY_REFUSE).run()?;
    // Some of the heap's tests forget its handles, or lose its device, on purpose.
    let options = format!("{MAY_REFUSE}:detect_leaks=0");
    Ok(test().args(["--package=devheap-alloc", "--test=heap"]).env("ASAN_OPTIONS", options).run()?)
}
