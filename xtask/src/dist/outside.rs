//! A user's side of things: folders away from the checkout, and the jobs that an installed package must do.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use devheap_standin::Library;
use serde_json::Value;
use xshell::{Cmd, Shell, TempDir, cmd};

use super::Dist;
use crate::drivers;

pub const BACKENDS: [&str; 5] = ["cuda", "xpu", "vulkan", "host", "sim"];

const TRACE: &str = "crates/devheap-cli/examples/traces/gpt2-train.csv.gz";

pub struct Outside {
    sh: Shell,
    scratch: TempDir,
    pub checkout: PathBuf,
    /// Where Cargo leaves the programs that it builds.
    programs: PathBuf,
}

impl Outside {
    pub fn new(sh: &Shell, dist: &Dist) -> Result<Self> {
        let sh = sh.clone();
        // `cargo xtask` puts its own build on the first of these.
        sh.set_var("LD_LIBRARY_PATH", "");
        sh.set_var("PYTHONPATH", "");
        drivers::use_lavapipe(&sh)?;
        sh.set_var("LD_LIBRARY_PATH", drivers::library_path_with(&sh, &[Library::Cuda, Library::Xre5])?);
        // Builds from source try the packaging and not the compiler, so they are unoptimised and share their work.
        let target = dist.packages.target_folder.join("dist-check");
        sh.set_var("CARGO_TARGET_DIR", &target);
        sh.set_var("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0");
        sh.set_var("CARGO_PROFILE_RELEASE_LTO", "off");
        sh.set_var("PIP_DISABLE_PIP_VERSION_CHECK", "1");
        let (scratch, checkout) = (sh.create_temp_dir()?, sh.current_dir());
        Ok(Self { sh, scratch, checkout, programs: target.join("release") })
    }

    /// A shell in a new, empty folder.
    pub fn folder(&self, name: &str) -> Result<Shell> {
        let sh = self.sh.clone();
        sh.change_dir(sh.create_dir(self.scratch.path().join(name))?);
        Ok(sh)
    }

    /// A program that a release build has made.
    pub fn program(&self, name: &str) -> PathBuf {
        self.programs.join(name)
    }

    /// Has an installed command replay a real model's allocations.
    pub fn replay_with(&self, sh: &Shell, devheap: &Path) -> Result<()> {
        replay(sh, devheap, &self.checkout.join(TRACE), 1 << 20)
    }
}

/// Cargo, without the setting that the checkout's `.cargo/config.toml` has passed down to this process.
pub fn cargo(sh: &Shell) -> Cmd<'_> {
    cmd!(sh, "cargo").env_remove("CUDARC_CUDA_VERSION")
}

/// Writes the package `round-trip`, whose program sends bytes to the device that it is given, and back.
pub fn write_round_trip(sh: &Shell, source: &str, features: &[&str]) -> Result<()> {
    let manifest = format!(
        "[package]\nname = 'round-trip'\nedition = '2024'\n\n\
         [dependencies]\ndevheap = {{ {source}, features = {features:?} }}\n"
    );
    sh.write_file("round-trip/Cargo.toml", manifest)?;
    Ok(sh.write_file("round-trip/src/main.rs", include_str!("../../dist/round_trip.rs"))?)
}

/// Fails unless the trace replays, and has at least this many bytes live at its peak.
pub fn replay(sh: &Shell, devheap: &Path, trace: &Path, live_bytes: u64) -> Result<()> {
    let report: Value = serde_json::from_str(&cmd!(sh, "{devheap} replay {trace} --json").read()?)?;
    let peak = &report["peak_live_bytes"];
    ensure!(peak.as_u64() >= Some(live_bytes), "{trace:?} peaks at {peak} live bytes, below {live_bytes}");
    eprintln!("{devheap:?} replayed {trace:?}, which peaks at {peak} live bytes.");
    Ok(())
}
