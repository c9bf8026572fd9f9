//! `cargo xtask gpu-check`: builds the program that checks real devices, and runs it or bundles it.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use anyhow::Result;
use clap::Args;
use devheap_standin::Library;
use xshell::{Shell, cmd};

use crate::{build, drivers};

const PACKAGE: &str = "devheap-gpu-check";

#[derive(Args)]
#[command(after_help = "`cargo xtask gpu-check -- --help` lists the program's own options.")]
pub struct Options {
    /// Instead of running the check, put it in a folder that runs with no Rust and no network
    #[arg(long, value_name = "DIR", conflicts_with = "arguments")]
    bundle: Option<PathBuf>,
    /// Options for the program, such as --output FILE.md, --device cuda:1 or --rehearse, which
    /// here also puts the stand-in drivers and lavapipe in place of the real ones
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let program = build::program(sh, PACKAGE, "")?;
    if let Some(folder) = &options.bundle {
        return bundle(sh, &program, &path::absolute(folder)?);
    }
    if options.arguments.iter().any(|argument| argument == "--rehearse") {
        drivers::use_lavapipe(sh)?;
        sh.set_var("LD_LIBRARY_PATH", drivers::library_path_with(sh, &[Library::Cuda, Library::Xre5])?);
    }
    // Paths among the arguments are relative to the caller's folder.
    sh.change_dir(std::env::current_dir()?);
    Ok(cmd!(sh, "{program}").args(&options.arguments).quiet().run()?)
}

fn bundle(sh: &Shell, program: &Path, folder: &Path) -> Result<()> {
    sh.create_dir(folder)?;
    sh.copy_file(program, folder.join("gpu-check"))?;
    sh.copy_file(format!("crates/{PACKAGE}/gpu-check.txt"), folder)?;
    eprintln!("Copy {folder:?} to the machine with the device, and run ./gpu-check in it.");
    Ok(())
}
