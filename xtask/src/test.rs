//! The test suite. It needs nothing but Rust.

use anyhow::Result;
use xshell::{Shell, cmd};

/// Makes the workspace's own code wrap on overflow and skip debug assertions, as it does in a release
/// build. Other people's crates keep their settings, so they are not built again.
const RELEASE_ARITHMETIC: [&str; 4] = [
    "--config=profile.test.overflow-checks=false",
    "--config=profile.test.debug-assertions=false",
    "--config=profile.test.package.'*'.overflow-checks=true",
    "--config=profile.test.package.'*'.debug-assertions=true",
];

pub fn run(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo test --locked --workspace").run()?;
    cmd!(sh, "cargo test --locked --workspace --test heap {RELEASE_ARITHMETIC...} bad_requests").run()?;
    Ok(())
}
