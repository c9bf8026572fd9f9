//! What Cargo knows of the workspace's packages, and of those that they depend on.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

pub struct Package {
    pub name: String,
    pub version: String,
    /// An SPDX expression.
    pub licence: Option<String>,
    pub folder: PathBuf,
    is_ours: bool,
    is_published: bool,
}

/// The packages that a build on this machine can use.
pub struct Packages {
    all: Vec<Package>,
    pub target_folder: PathBuf,
    pub platform: String,
}

impl Packages {
    pub fn read(sh: &Shell) -> Result<Self> {
        let platform = cmd!(sh, "rustc --print host-tuple").read()?;
        let query = cmd!(sh, "cargo metadata --locked --all-features --format-version 1");
        let metadata: Value = serde_json::from_str(&query.args(["--filter-platform", &platform]).read()?)?;
        let parse = || {
            let all = metadata["packages"].as_array()?.iter().map(Package::parse).collect::<Option<_>>()?;
            Some(Self { all, target_folder: metadata["target_directory"].as_str()?.into(), platform })
        };
        parse().context("cannot understand `cargo metadata`")
    }

    /// Ours that go to a registry.
    pub fn published(&self) -> impl Iterator<Item = &Package> {
        self.all.iter().filter(|package| package.is_ours && package.is_published)
    }

    /// Other people's packages that go into building these of ours, with every feature.
    pub fn dependencies_of(&self, sh: &Shell, names: &[&str]) -> Result<Vec<&Package>> {
        // Unlike the metadata, the tree leaves out what only tests and the other members turn on.
        let roots = names.iter().map(|name| format!("--package={name}"));
        let tree =
            cmd!(sh, "cargo tree --locked --all-features --edges no-dev --prefix none {roots...}").read()?;
        let used: BTreeSet<Vec<_>> = tree.lines().map(|line| line.split(' ').take(2).collect()).collect();
        let is_used =
            |package: &Package| used.contains(&vec![&*package.name, &format!("v{}", package.version)]);
        Ok(self.all.iter().filter(|package| !package.is_ours && is_used(package)).collect())
    }
}

impl Package {
    fn parse(entry: &Value) -> Option<Self> {
        Some(Self {
            name: entry["name"].as_str()?.into(),
            version: entry["version"].as_str()?.into(),
            licence: entry["license"].as_str().map(Into::into),
            folder: Path::new(entry["manifest_path"].as_str()?).parent()?.into(),
            is_ours: entry["source"].is_null(),
            is_published: entry["publish"].is_null(),
        })
    }

    /// Its name and version, as in the name of its `.crate` file.
    pub fn label(&self) -> String {
        format!("{}-{}", self.name, self.version)
    }
}
