//! `cargo xtask dist`: builds what a release ships, and tries each package as its user would.

mod c_library;
mod crates;
mod git;
mod outside;
mod wheel;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use xshell::Shell;

use self::outside::Outside;
use crate::licences;
use crate::packages::Packages;

/// That of every package in the workspace.
const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Args)]
pub struct Options {
    /// Then install each package outside the checkout and use it there, and the same from a git URL of HEAD
    #[arg(long)]
    check: bool,
}

/// The release that is being made.
struct Dist {
    packages: Packages,
    folder: PathBuf,
}

impl Dist {
    /// The third parties' notices for a binary of this package.
    fn notices(&self, sh: &Shell, package: &str) -> Result<String> {
        licences::notices(sh, &self.packages.dependencies_of(sh, &[package])?)
    }
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let packages = Packages::read(sh)?;
    let dist = Dist { folder: packages.target_folder.join("dist"), packages };
    sh.remove_path(&dist.folder)?;
    sh.create_dir(&dist.folder)?;

    crates::build(sh, &dist)?;
    let tarball = c_library::build(sh, &dist)?;
    let wheel = wheel::build(sh, &dist)?;
    eprintln!("The packages are in {:?}.", dist.folder);

    if options.check {
        let outside = Outside::new(sh, &dist)?;
        c_library::check(&outside, &tarball)?;
        wheel::check(&outside, &wheel)?;
        crates::check(&outside, &dist)?;
        git::check(&outside)?;
        eprintln!("Every package installs and works outside the checkout.");
    }
    Ok(())
}
