//! The `.crate` files that a registry would serve.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use super::outside::{self, BACKENDS, Outside};
use super::{Dist, VERSION};

pub fn build(sh: &Shell, dist: &Dist) -> Result<()> {
    let selected = dist.packages.published().map(|package| format!("--package={}", package.name));
    // Cargo would verify them with one build each, where `check` makes one in all. It warns of each omitted test.
    cmd!(sh, "cargo package --locked --allow-dirty --no-verify --quiet {selected...}").run()?;
    for package in dist.packages.published() {
        let file = format!("package/{}.crate", package.label());
        sh.copy_file(dist.packages.target_folder.join(file), &dist.folder)?;
    }
    Ok(())
}

/// Builds every crate and its examples from those files alone, with a program that uses them.
pub fn check(outside: &Outside, dist: &Dist) -> Result<()> {
    let sh = &outside.folder("crates")?;
    let mut workspace = String::from("[workspace]\nresolver = '3'\nmembers = ['*']\n\n[patch.crates-io]\n");
    for package in dist.packages.published() {
        let label = package.label();
        let file = dist.folder.join(format!("{label}.crate"));
        // With the archive's fixed dates, Cargo would take an earlier check's build for fresh.
        cmd!(sh, "tar --extract --touch --file {file}").run()?;
        ensure!(sh.path_exists(format!("{label}/LICENSE")), "{file:?} has no LICENSE");
        workspace += &format!("{} = {{ path = '{label}' }}\n", package.name);
    }
    sh.write_file("Cargo.toml", workspace)?;
    outside::write_round_trip(sh, &format!("version = '{VERSION}'"), &BACKENDS)?;
    outside::cargo(sh).args(["build", "--quiet", "--release", "--lib", "--bins", "--examples"]).run()?;

    let round_trip = outside.program("round-trip");
    BACKENDS.iter().try_for_each(|backend| cmd!(sh, "{round_trip} {backend}").run())?;
    outside.replay_with(sh, &outside.program("devheap"))
}
