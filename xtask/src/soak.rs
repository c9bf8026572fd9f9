//! `cargo xtask soak`: builds the soak program, optimised, and runs it.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;
use xshell::{Shell, cmd};

use crate::build;

#[derive(Args)]
#[command(after_help = "`cargo xtask soak -- --help` describes the program's own options.")]
pub struct Options {
    /// Options for the program: --ops N, --seed S and --threads T
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let program = build::program(sh, "devheap-soak", "")?;
    Ok(cmd!(sh, "{program}").args(&options.arguments).quiet().run()?)
}
