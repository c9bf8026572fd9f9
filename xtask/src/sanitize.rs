//! `cargo xtask sanitize`: the tests that touch real bytes, under AddressSanitizer.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

/// Naming the target keeps the sanitizer out of build scripts and macros.
pub fn run(sh: &Shell) -> Result<()> {
    let target = cmd!(sh, "rustc +nightly --print host-tuple").read().context("this needs nightly Rust")?;
    sh.set_var("RUSTFLAGS", "-Zsanitizer=address");
    // Some tests ask for more than the machine has, and expect an error.
    sh.set_var("ASAN_OPTIONS", "allocator_may_return_null=1");
    for tests in [["--package=devheap-host", "--tests"], ["--package=devheap", "--test=heap"]] {
        cmd!(sh, "cargo +nightly test --locked --target {target} --target-dir target/sanitize {tests...}")
            .run()?;
    }
    Ok(())
}
