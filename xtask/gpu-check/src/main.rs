//! `gpu-check`: checks and measures devheap on every real device of this machine, and writes one report.
//!
//! It is one file with its traces inside, so it can be copied to a machine with no Rust and no network.
//! The checks are listed in [`checks::CHECKS`].

mod checks;
mod finding;
mod isolation;
mod report;
mod spread;
mod traces;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use devheap::{AvailableDevice, BackendKind, DeviceName, Devices};
use devheap_cli::escaped;

use crate::checks::CHECKS;
use crate::report::{DeviceReport, Report};

/// Checks and measures devheap on every real device, and writes one Markdown report
#[derive(Parser)]
#[command(name = "gpu-check", version)]
#[command(after_help = "Exit status: 0 no check failed, 1 a check failed, 2 no real device or bad usage.\n\
    A missed speed target, and a check that the deadline left out, are reported and are not failures.")]
struct Options {
    /// Where to write the report
    #[arg(long, value_name = "FILE.md", default_value = "gpu-check.md")]
    output: PathBuf,
    /// Check only this device; may be repeated
    #[arg(long = "device", value_name = "NAME[:N]")]
    devices: Vec<DeviceName>,
    /// Run only this check; may be repeated
    #[arg(long = "check", value_name = "NAME", value_parser = CHECKS.iter().map(|check| check.name).collect::<Vec<_>>())]
    checks: Vec<String>,
    /// Also run on emulated devices, such as stand-in drivers and lavapipe; the report says so
    #[arg(long)]
    rehearse: bool,
    /// Use the start of each trace, smaller blocks and fewer repeats
    #[arg(long)]
    quick: bool,
    /// The Python for the checks on PyTorch, which are skipped unless it has PyTorch with CUDA
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// Stop a check that takes longer than this, and go on with the next
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    time_limit: u32,
    /// End the whole run within this time, and report which checks were left out
    #[arg(long, value_name = "SECONDS", default_value_t = 480, value_parser = clap::value_parser!(u32).range(10..))]
    deadline: u32,
    /// Run one check on one device in this process, and write its finding to the output
    #[arg(long, hide = true, requires_all = ["devices", "checks"])]
    isolated: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let passed = if options.isolated { isolation::serve(&options).map(|()| true) } else { run(&options) };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("gpu-check: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Whether no check failed.
fn run(options: &Options) -> Result<bool> {
    let ends_at = Instant::now() + Duration::from_secs(options.deadline.into()) - isolation::TIME_TO_STOP;
    let (output, found) = (&options.output, find_devices(ends_at)?);
    let chosen = choose(&found, options)?;
    let mut report = Report { found: &found, quick: options.quick, devices: Vec::new(), is_complete: false };
    // Saved after every check, so that a machine that goes down takes only the rest with it.
    let save = |report: &Report| {
        fs::write(output, report.to_string()).with_context(|| format!("cannot write {output:?}"))
    };
    for (index, &device) in chosen.iter().enumerate() {
        report.devices.push(DeviceReport { device, findings: Vec::new() });
        save(&report)?;
        for check in CHECKS
            .iter()
            .filter(|check| options.checks.is_empty() || options.checks.iter().any(|name| name == check.name))
        {
            let finding = isolation::run(check, device.name, options, ends_at);
            eprintln!(
                "{:9} {:21} {}: {}",
                device.name,
                check.name,
                finding.verdict,
                escaped(&finding.summary)
            );
            report.devices[index].findings.push((check, finding));
            save(&report)?;
        }
    }
    report.is_complete = true;
    save(&report)?;
    eprintln!("{} The report is in {output:?}.", report.conclusion());
    Ok(report.failures() == 0)
}

/// This is the only time that the main process calls a driver, which may hang.
fn find_devices(ends_at: Instant) -> Result<Devices> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || _ = sender.send(devheap::devices()));
    let found = receiver.recv_timeout(ends_at.saturating_duration_since(Instant::now()));
    found.context("the drivers did not list their devices before the deadline")
}

/// The devices to check. There is at least one, and none is emulated outside a rehearsal.
fn choose<'a>(found: &'a Devices, options: &Options) -> Result<Vec<&'a AvailableDevice>> {
    let allowed = |device: &AvailableDevice| options.rehearse || !device.info.is_emulated;
    let accelerators =
        found.available.iter().filter(|device| BackendKind::ACCELERATORS.contains(&device.name.backend));
    let reasons = || {
        let emulated = accelerators.clone().filter(|device| !allowed(device)).map(|device| {
            format!(
                "\n  {}: {} is emulated on the CPU and not a GPU; --rehearse runs on it",
                device.name,
                escaped(&device.info.name)
            )
        });
        let unavailable =
            found.unavailable.iter().map(|each| format!("\n  {}: {}", each.subject(), escaped(&each.reason)));
        emulated.chain(unavailable).collect::<String>()
    };
    for name in &options.devices {
        if !accelerators.clone().any(|device| device.name == *name && allowed(device)) {
            bail!("{name} is not a real device of this machine{}", reasons());
        }
    }
    let wanted =
        |device: &AvailableDevice| options.devices.is_empty() || options.devices.contains(&device.name);
    let chosen: Vec<_> = accelerators.clone().filter(|device| allowed(device) && wanted(device)).collect();
    ensure!(!chosen.is_empty(), "found no real device{}", reasons());
    Ok(chosen)
}
