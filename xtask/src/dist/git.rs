//! Installing from the repository itself, which gives its last commit.

use anyhow::{Result, ensure};
use xshell::cmd;

use super::outside::{self, BACKENDS, Outside};
use super::wheel;

pub fn check(outside: &Outside) -> Result<()> {
    let url = format!("file://{}", outside.checkout.display());
    command(outside, &url)?;
    dependency(outside, &url)?;
    python_package(outside, &url)
}

fn command(outside: &Outside, url: &str) -> Result<()> {
    let sh = &outside.folder("git-command")?;
    outside::cargo(sh)
        .args(["install", "--quiet", "--root=.", "--locked", "--git", url, "devheap-cli"])
        .run()?;
    outside.replay_with(sh, &sh.current_dir().join("bin/devheap"))
}

fn dependency(outside: &Outside, url: &str) -> Result<()> {
    let sh = &outside.folder("git-dependency")?;
    let round_trip = outside.program("round-trip");
    for backend in BACKENDS {
        outside::write_round_trip(sh, &format!("git = {url:?}"), &[backend])?;
        let build = ["build", "--quiet", "--release", "--manifest-path=round-trip/Cargo.toml"];
        outside::cargo(sh).args(build).run()?;
        cmd!(sh, "{round_trip} {backend}").run()?;
    }
    Ok(())
}

/// The package is described twice, at the root and in its own folder, and the two must agree.
fn python_package(outside: &Outside, url: &str) -> Result<()> {
    let describe = |folder, requirement: String| -> Result<String> {
        let sh = &outside.folder(folder)?;
        wheel::install_and_use(sh, requirement)?;
        Ok(sh.read_file(wheel::installed_metadata(sh)?.join("METADATA"))?)
    };
    let from_root = describe("git-pip", format!("git+{url}"))?;
    let from_folder = describe("git-pip-folder", format!("git+{url}#subdirectory={}", wheel::SOURCE))?;
    ensure!(from_root == from_folder, "the two pyproject.toml files disagree:\n{from_root}\n{from_folder}");
    Ok(())
}
