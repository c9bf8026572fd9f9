//! Builds, and where their programs end up.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Deserializer, Value};
use xshell::{Cmd, Shell, cmd};

const NEVER_SHIPPED: [&str; 6] =
    ["xtask", "devheap-bench", "devheap-compat", "devheap-gpu-check", "devheap-soak", "devheap-standin*"];

pub fn run(sh: &Shell) -> Result<()> {
    let excluded = NEVER_SHIPPED.map(|package| format!("--exclude={package}"));
    Ok(cmd!(sh, "cargo build --locked --release --workspace {excluded...}").run()?)
}

/// Builds a package's program, optimised, and returns its path.
pub fn program(sh: &Shell, package: &str, features: &str) -> Result<PathBuf> {
    let build = cmd!(sh, "cargo build --locked --release --package {package} --features {features}");
    executables(build)?.pop().with_context(|| format!("{package} has no program"))
}

/// Runs a build and returns the paths of its programs, wherever cargo is set to put them.
pub fn executables(build: Cmd) -> Result<Vec<PathBuf>> {
    Ok(messages(build)?
        .iter()
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .collect())
}

/// As [`executables`], with libraries too.
pub fn files(build: Cmd) -> Result<Vec<PathBuf>> {
    let messages = messages(build)?;
    let files = messages.iter().filter_map(|message| message["filenames"].as_array()).flatten();
    Ok(files.filter_map(|file| file.as_str().map(PathBuf::from)).collect())
}

fn messages(build: Cmd) -> Result<Vec<Value>> {
    let line = build.to_string();
    let build = build.arg("--message-format=json-render-diagnostics");
    let output = Command::from(build).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "`{line}` failed");
    Ok(Deserializer::from_slice(&output.stdout).into_iter().map_while(Result::ok).collect())
}
