//! The packer on public instances, beside the figures that were recorded for its peers.

use std::process::Command;

use anyhow::Result;

use super::contender::{Figures, Programs};
use super::inputs::Input;
use super::table::Table;

const ORDERS: [&str; 3] = ["given", "shuffled", "reversed"];
const SECONDS: &str = "15";

/// What minimalloc's instances must fit in.
const CAPACITY: u64 = 1 << 20;

/// The CPU seconds that minimalloc took to fit each.
const MINIMALLOC_SECONDS: [(&str, f64); 11] = [
    ("minimalloc-A", 12.23),
    ("minimalloc-B", 8.83),
    ("minimalloc-C", 1.84),
    ("minimalloc-D", 7.51),
    ("minimalloc-E", 9.06),
    ("minimalloc-F", 13.25),
    ("minimalloc-G", 2.49),
    ("minimalloc-H", 3.51),
    ("minimalloc-I", 8.95),
    ("minimalloc-J", 2.65),
    ("minimalloc-K", 1.20),
];

/// The lowest height that greedy best fit, idealloc or minimalloc reached.
const PEER_HEIGHTS: [(&str, u64); 7] = [
    ("iopddl-G", 3_030_937_746),
    ("iopddl-S", 1_535_980_319),
    ("iopddl-Y", 499_031_546_849),
    ("minimalloc-D", CAPACITY),
    ("minimalloc-J", CAPACITY),
    ("somas-pangu_2.6B", 5_714_911_295),
    ("somas-resnet50", 1_515_472_556),
];

pub fn report(programs: &Programs, instances: &[Input], seed: u64) -> Result<()> {
    println!("## Packing\n");
    println!(
        "Each instance is packed as given, with its rows shuffled (seed {seed}) and with time reversed, and a"
    );
    println!(
        "cell has those three figures. Every answer is checked for overlaps. A run includes reading, and stops"
    );
    println!(
        "after {SECONDS} s. The peers did not run here: their figures were recorded earlier, on a busy 2-core AMD EPYC.\n"
    );
    let runs = |instance: &Input, option: &str| {
        eprintln!("Packing {}", instance.name);
        let run = |order| {
            let mut command = Command::new(&programs.bench);
            command.arg("packing").arg(&instance.path).args(["--seconds", SECONDS, "--order", order, option]);
            Figures::of(command.arg(format!("--seed={seed}")))
        };
        ORDERS.into_iter().map(run).collect()
    };
    fitting(instances, runs)?;
    lowering(instances, runs)
}

fn fitting(instances: &[Input], runs: impl Fn(&Input, &str) -> Result<Vec<Figures>>) -> Result<()> {
    let mut table = Table::new("Instance", ["Fits", "CPU seconds", "minimalloc, recorded"]);
    let (mut totals, mut peer_total) = ([0.0; ORDERS.len()], 0.0);
    for instance in instances {
        let Some(peer) = recorded(&MINIMALLOC_SECONDS, instance) else { continue };
        let runs = runs(instance, &format!("--capacity={CAPACITY}"))?;
        let fits = cell(&runs, "height_bytes", |height| {
            if height <= CAPACITY as f64 { "yes" } else { "NO" }.into()
        })?;
        let seconds = cell(&runs, "cpu_seconds", |seconds| format!("{seconds:.2}"))?;
        table.row(&instance.name, [fits, seconds, format!("{peer:.2}")]);
        for (total, run) in totals.iter_mut().zip(&runs) {
            *total += run.get("cpu_seconds")?;
        }
        peer_total += peer;
    }
    if peer_total > 0.0 {
        let totals = totals.map(|total| format!("{total:.2}")).join(" / ");
        table.row("Total", [String::new(), totals, format!("{peer_total:.2}")]);
        println!(
            "The first fit in {CAPACITY} bytes, on one thread. The target is 14 s for A to K together.\n"
        );
        println!("{table}");
    }
    Ok(())
}

fn lowering(instances: &[Input], runs: impl Fn(&Input, &str) -> Result<Vec<Figures>>) -> Result<()> {
    let headings =
        ["Buffers", "Threads", "Lower bound", "Above it", "Best peer, recorded", "CPU seconds", "MB"];
    let mut table = Table::new("Instance", headings);
    for instance in instances {
        let peer = recorded(&PEER_HEIGHTS, instance);
        // Of minimalloc's instances, those with no peer's height here are solved once they fit.
        let threads = match (recorded(&MINIMALLOC_SECONDS, instance), peer) {
            (Some(_), None) => continue,
            (Some(_), Some(_)) => 2,
            (None, _) => 1,
        };
        let runs = runs(instance, &format!("--threads={threads}"))?;
        let bound = runs[0].get("lower_bound_bytes")?;
        let above = |height: f64| {
            if height == bound { "0".into() } else { format!("{:.4}%", 100.0 * (height / bound - 1.0)) }
        };
        let cells = [
            runs[0].get("buffers")?.to_string(),
            threads.to_string(),
            bound.to_string(),
            cell(&runs, "height_bytes", above)?,
            peer.map_or(String::new(), |height| above(height as f64)),
            cell(&runs, "cpu_seconds", |seconds| format!("{seconds:.1}"))?,
            cell(&runs, "peak_bytes", |bytes| format!("{:.0}", bytes / 1e6))?,
        ];
        table.row(&instance.name, cells);
    }
    println!(
        "The lowest height, with no capacity. The target is the lower bound where a peer reached it, and"
    );
    println!("elsewhere less than the best of greedy best fit, idealloc and minimalloc, within 1,000 MB.\n");
    println!("{table}");
    Ok(())
}

/// minimalloc's files have their capacity after their name.
fn recorded<T: Copy>(figures: &[(&str, T)], instance: &Input) -> Option<T> {
    let name = instance.name.strip_suffix(&format!(".{CAPACITY}")).unwrap_or(&instance.name);
    figures.iter().find_map(|&(known, figure)| (known == name).then_some(figure))
}

fn cell(runs: &[Figures], key: &str, show: impl Fn(f64) -> String) -> Result<String> {
    Ok(runs.iter().map(|run| run.get(key).map(&show)).collect::<Result<Vec<_>>>()?.join(" / "))
}
