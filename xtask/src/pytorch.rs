//! `cargo xtask test --pytorch`: the tests on real PyTorch, which is too large for the default run.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use devheap_standin::Library;
use xshell::{Shell, cmd};

use crate::python;

/// The oldest and the newest that are supported.
const VERSIONS: [&str; 2] = ["2.11.0", "2.16.0"];
const TESTS: &str = "crates/devheap-py/tests";

/// Tests each of `versions`, or of [`VERSIONS`] if there is none. A failure hides no later result.
pub fn test(sh: &Shell, versions: &[String]) -> Result<()> {
    let versions = if versions.is_empty() { &VERSIONS.map(String::from)[..] } else { versions };
    let installer = sh.current_dir().join("ci/pytorch.sh");
    let install = |version| {
        let python = cmd!(sh, "{installer} {version}").read();
        python.with_context(|| format!("cannot install PyTorch {version:?}"))
    };
    let pythons = versions.iter().map(install).collect::<Result<Vec<_>>>()?;
    let _path = sh.push_env("PYTHONPATH", python::package_path(sh)?);

    let mut failed = Vec::new();
    let mut note = |what: String, outcome: Result<()>| {
        if let Err(error) = outcome {
            failed.push(format!("\n  {what}: {error:#}"));
        }
    };
    for (version, python) in versions.iter().zip(&pythons) {
        note(format!("the tests on PyTorch {version}"), pytest(sh, python.as_ref()));
        note(format!("gpu-check's rehearsal on PyTorch {version}"), rehearse(sh, python.as_ref()));
    }
    note("NumPy's own tests".into(), numpy_suite(sh));
    ensure!(failed.is_empty(), "these failed:{}", failed.concat());
    Ok(())
}

fn pytest(sh: &Shell, python: &Path) -> Result<()> {
    let pytest = cmd!(sh, "{python} -m pytest -p no:cacheprovider {TESTS}/pytorch");
    Ok(pytest.env("DEVHEAP_STANDIN_CUDA", Library::Cuda.path()).run()?)
}

fn rehearse(sh: &Shell, python: &Path) -> Result<()> {
    let test = cmd!(sh, "cargo test --locked --workspace --test rehearsal -- --ignored pytorch");
    Ok(test.env("DEVHEAP_PYTORCH_PYTHON", python).run()?)
}

fn numpy_suite(sh: &Shell) -> Result<()> {
    let python = python::interpreter(sh)?;
    Ok(cmd!(sh, "{python} {TESTS}/numpy_suite.py --full").run()?)
}
