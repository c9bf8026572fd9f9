//! A PyTorch training loop under PyTorch's two allocators and under devheap, each in processes of its own.

mod judge;

use std::io::ErrorKind;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use devheap::BackendKind;
use serde::Deserialize;

use self::judge::{Run, Runs};
use super::Subject;
use crate::finding::{Finding, Verdict};

const SCRIPT: &str = include_str!("train.py");
const ALLOCATORS: [&str; 3] = ["default", "expandable", "devheap"];

/// The folder beside this program in which a bundle carries the Python package.
const PACKAGE_FOLDER: &str = "python";

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Trained(Run),
    Unavailable(String),
}

pub fn run(subject: Subject) -> Result<Finding> {
    if subject.name.backend != BackendKind::Cuda {
        return Ok(Finding::new(Verdict::Skipped, "devheap serves PyTorch only on CUDA devices"));
    }
    let is_emulated = subject.name.open()?.info().is_emulated;
    let mut runs = ALLOCATORS.map(|_| Vec::new());
    // Each allocator goes first once, so that a card that is warming up favours none.
    for round in 0..if subject.quick { 1 } else { ALLOCATORS.len() } {
        for turn in 0..ALLOCATORS.len() {
            let index = (round + turn) % ALLOCATORS.len();
            match train(subject, ALLOCATORS[index])? {
                Outcome::Trained(run) => runs[index].push(run),
                Outcome::Unavailable(why) => {
                    ensure!(runs[0].is_empty(), "{why}, with the {} allocator", ALLOCATORS[index]);
                    return Ok(Finding::new(Verdict::Skipped, format_args!("{why}; see --python")));
                }
            }
        }
    }
    let [default, expandable, devheap] = runs;
    let runs = Runs { default, expandable, devheap };
    Ok(match (is_emulated, subject.quick) {
        (true, _) => runs.rehearsed(),
        (false, quick) => runs.judged(quick),
    })
}

fn train(subject: Subject, allocator: &str) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let (script, output) = (folder.path().join("train.py"), folder.path().join("run.json"));
    fs::write(&script, SCRIPT)?;
    let inherited = env::var_os("PYTHONPATH");
    let package = env::current_exe()?.with_file_name(PACKAGE_FOLDER);
    let path = env::join_paths([package].into_iter().chain(inherited.iter().flat_map(env::split_paths)))?;
    let status = Command::new(subject.python)
        .arg(script)
        .args([allocator, &subject.name.ordinal.to_string(), if subject.quick { "quick" } else { "full" }])
        .arg(&output)
        .env("PYTHONPATH", path)
        .status();
    let status = match status {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Ok(Outcome::Unavailable(format!("there is no {}", subject.python.display())));
        }
        status => status.with_context(|| format!("cannot start {}", subject.python.display()))?,
    };
    ensure!(status.success(), "training with the {allocator} allocator ended with {status}");
    Ok(serde_json::from_slice(&fs::read(output).context("the training loop wrote no result")?)?)
}
