//! Checks that the public surfaces still have all that the listings in `ci/compat/` promise.

mod header;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{build, python};

#[derive(Args)]
pub struct Options {
    /// Which to check [default: all]
    surfaces: Vec<Surface>,
    /// Add what is new to the listings. Nothing is ever removed from them
    #[arg(long)]
    accept: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Surface {
    Rust,
    C,
    Python,
    Command,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let surfaces = if options.surfaces.is_empty() { Surface::value_variants() } else { &options.surfaces };
    let errors = surfaces.iter().filter_map(|surface| surface.check(sh, options.accept).err());
    let errors = Vec::from_iter(errors.map(|error| format!("{error:#}")));
    ensure!(errors.is_empty(), errors.join("\n"));
    Ok(())
}

impl Surface {
    fn check(self, sh: &Shell, accept: bool) -> Result<()> {
        let check = |name, lines: Vec<String>| Ok(devheap_compat::check(name, lines, accept)?);
        match self {
            Self::Rust => check("rust", rust(sh)?),
            Self::C => check("c", header::promises(&sh.read_file("crates/devheap-capi/include/devheap.h")?)),
            Self::Python => check("python", python(sh)?),
            Self::Command => {
                let _accept = accept.then(|| sh.push_env(devheap_compat::ACCEPT, "1"));
                Ok(cmd!(sh, "cargo test --locked --workspace --test cli -- surface::").run()?)
            }
        }
    }
}

fn rust(sh: &Shell) -> Result<Vec<String>> {
    let workspace: Value = cmd!(sh, "cargo metadata --no-deps --format-version=1").read()?.parse()?;
    let folder =
        Path::new(workspace["target_directory"].as_str().context("no target directory")?).join("doc");
    // Selecting what `lint` selects shares its build.
    cmd!(sh, "cargo doc --locked --workspace --all-features --no-deps --lib")
        .env("RUSTDOC", sh.current_dir().join("ci/rustdoc-json.sh"))
        .env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json")
        .run()?;
    let build =
        cmd!(sh, "cargo build --locked --workspace --features devheap-compat/rust-api --bin rust-api");
    let lister = build::executables(build)?.pop().context("the build made no rust-api")?;
    let items = cmd!(sh, "{lister} {folder}").read()?;

    let facade = workspace["packages"].as_array().into_iter().flatten().find(|it| it["name"] == "devheap");
    let features = facade.and_then(|it| it["features"].as_object()).context("the facade has no features")?;
    let features = features.keys().map(|name| format!("feature {name}"));
    Ok(items.lines().map(String::from).chain(features).collect())
}

fn python(sh: &Shell) -> Result<Vec<String>> {
    let (python, package) = (python::interpreter(sh)?, python::package_path(sh)?);
    let lines = cmd!(sh, "{python} xtask/python_surface.py").env("PYTHONPATH", package).read()?;
    Ok(lines.lines().map(String::from).collect())
}
