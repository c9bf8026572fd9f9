//! Optimised builds.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Deserializer, Value};
use xshell::{Shell, cmd};

pub fn run(sh: &Shell) -> Result<()> {
    Ok(cmd!(sh, "cargo build --locked --release --workspace --exclude xtask --exclude devheap-bench")
        .run()?)
}

/// Builds a package's program and returns its path, wherever cargo is set to put it.
pub fn program(sh: &Shell, package: &str, features: &str) -> Result<PathBuf> {
    let build = cmd!(sh, "cargo build --locked --release --package {package} --features {features}")
        .arg("--message-format=json-render-diagnostics");
    let output = Command::from(build).stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot build {package}");
    Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .find_map(|message| message.ok()?["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("{package} has no program"))
}
