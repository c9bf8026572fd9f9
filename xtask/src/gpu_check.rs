//! `cargo xtask gpu-check`: builds the program that checks real devices, and runs it or bundles it.

use std::env;
use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use anyhow::Result;
use clap::Args;
use devheap_standin::Library;
use xshell::{Shell, cmd};

use crate::{build, drivers, python};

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
    // Staged beside the program, where that looks for it.
    let package = python::release_package_path(sh)?;
    if let Some(folder) = &options.bundle {
        return bundle(sh, &program, &package, &path::absolute(folder)?);
    }
    let mut preload = None;
    if options.arguments.iter().any(|argument| argument == "--rehearse") {
        drivers::use_lavapipe(sh)?;
        let path = drivers::library_path_with(sh, &[Library::Cuda, Library::Xre5])?;
        let folders = [devheap_standin::pytorch_directory()].into_iter().chain(env::split_paths(&path));
        sh.set_var("LD_LIBRARY_PATH", env::join_paths(folders)?);
        preload = Some(("LD_PRELOAD", Library::Cuda.path()));
    }
    // Paths among the arguments are relative to the caller's folder.
    sh.change_dir(env::current_dir()?);
    Ok(cmd!(sh, "{program}").args(&options.arguments).envs(preload).quiet().run()?)
}

fn bundle(sh: &Shell, program: &Path, package: &Path, folder: &Path) -> Result<()> {
    sh.create_dir(folder)?;
    sh.copy_file(program, folder.join("gpu-check"))?;
    sh.copy_file("xtask/gpu-check/gpu-check.txt", folder)?;
    copy_folder(sh, package, &folder.join("python"))?;
    eprintln!("Copy {folder:?} to the machine with the device, and run ./gpu-check in it.");
    Ok(())
}

fn copy_folder(sh: &Shell, from: &Path, to: &Path) -> Result<()> {
    sh.create_dir(to)?;
    for entry in sh.read_dir(from)? {
        let copy = to.join(entry.strip_prefix(from)?);
        if entry.is_dir() { copy_folder(sh, &entry, &copy)? } else { sh.copy_file(&entry, copy)? }
    }
    Ok(())
}
