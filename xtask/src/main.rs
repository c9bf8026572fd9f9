//! `cargo xtask`: the commands that build, test, lint and measure the workspace.

mod bench;
mod build;
mod compat;
mod dist;
mod drivers;
mod gpu_check;
mod licences;
mod lint;
mod packages;
mod programs;
mod python;
mod pytorch;
mod sanitize;
mod soak;
mod test;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

/// Builds, tests, lints and measures devheap
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the libraries and the `devheap` command, optimised
    Build,
    /// Run every test, doctest and example, on stand-in drivers and lavapipe
    Test(test::Options),
    /// Run seeded random work from several threads on the simulator, for as long as asked
    Soak(soak::Options),
    /// Run the host backend's and the heap's tests under AddressSanitizer, with nightly Rust
    Sanitize,
    /// Check and measure devheap on this machine's real devices, and write one report
    GpuCheck(gpu_check::Options),
    /// Check formatting, lints, documentation and dependencies' licences, with warnings as errors
    Lint,
    /// Check that the Rust, C, Python and command-line surfaces have lost nothing
    Compat(compat::Options),
    /// Measure devheap beside PyTorch's allocator and Rust peers, as Markdown tables
    Bench(bench::Options),
    /// Build the crates, the wheel and the C library of a release, in target/dist
    Dist(dist::Options),
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace"));
    match task {
        Task::Build => build::run(&sh),
        Task::Test(options) => test::run(&sh, &options),
        Task::Soak(options) => soak::run(&sh, &options),
        Task::Sanitize => sanitize::run(&sh),
        Task::GpuCheck(options) => gpu_check::run(&sh, &options),
        Task::Compat(options) => compat::run(&sh, &options),
        Task::Dist(options) => dist::run(&sh, &options),
        Task::Lint => lint::run(&sh),
        Task::Bench(options) => bench::run(&sh, &options),
    }
}
