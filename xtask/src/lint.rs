//! Static checks of the Rust and the Python in the repository.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub fn run(sh: &Shell) -> Result<()> {
    crate::licences::check(sh)?;
    rust(sh)?;
    crate::programs::lint(sh)?;
    python(sh)
}

fn rust(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --locked --workspace --all-targets --all-features -- -D warnings").run()?;
    cmd!(sh, "cargo doc --locked --workspace --all-features --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;
    Ok(())
}

fn python(sh: &Shell) -> Result<()> {
    let listing = cmd!(sh, "git ls-files -z --cached --others --exclude-standard *.py *.pyi").read()?;
    let files: &Vec<_> = &listing.split_terminator('\0').filter(|file| sh.path_exists(file)).collect();
    if files.is_empty() {
        return Ok(());
    }
    let installer = sh.current_dir().join("ci/python-tools.sh");
    let tools = PathBuf::from(cmd!(sh, "{installer}").read().context("cannot install ruff and mypy")?);
    let (ruff, mypy) = (tools.join("ruff"), tools.join("mypy"));
    cmd!(sh, "{ruff} check --no-cache {files...}").run()?;
    cmd!(sh, "{ruff} format --no-cache --check {files...}").run()?;
    let sources: Vec<_> = files.iter().filter(|file| !is_test(Path::new(file))).collect();
    if !sources.is_empty() {
        cmd!(sh, "{mypy} --strict --cache-dir target/mypy {sources...}").run()?;
    }
    Ok(())
}

fn is_test(file: &Path) -> bool {
    file.iter().any(|part| part == "tests" || part.to_string_lossy().starts_with("test_"))
}
