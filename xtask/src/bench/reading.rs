//! Reading PyTorch snapshots, beside Python's `pickle.load`.

use std::fs;
use std::process::Command;

use anyhow::Result;
use xshell::{Shell, cmd};

use super::contender::{Figures, Programs};
use super::inputs::{Input, SNAPSHOTS};
use super::speed::least_of_rounds;
use super::table::Table;

/// About 10 MB and 100 MB.
const GENERATED_EVENTS: [u32; 2] = [40_000, 400_000];

pub fn report(sh: &Shell, programs: &Programs) -> Result<()> {
    let (script, folder) = (sh.current_dir().join("xtask/snapshot_pickle.py"), sh.create_temp_dir()?);
    let mut snapshots = SNAPSHOTS.shared(sh)?;
    for events in GENERATED_EVENTS.map(|events| events.to_string()) {
        let path = folder.path().join(&events);
        cmd!(sh, "python3 {script} write {path} {events}").quiet().run()?;
        snapshots.push(Input { name: format!("generated, {events} events"), path });
    }

    let headings = [
        "MB",
        "pickle.load, ms",
        "devheap, ms",
        "Ratio (target: 1)",
        "devheap, ms / MB",
        "pickle.load, memory / file",
        "devheap, memory / file",
    ];
    let mut table = Table::new("Snapshot", headings);
    for Input { name, path } in snapshots {
        eprintln!("Measuring {name}");
        let least = least_of_rounds(|| {
            let python = Figures::of(Command::new("python3").arg(&script).arg("load").arg(&path))?;
            let ours = Figures::of(Command::new(&programs.bench).arg("reading").arg(&path))?;
            ["millis", "peak_bytes"].into_iter().flat_map(|key| [python.get(key), ours.get(key)]).collect()
        })?;
        let (python, ours, bytes) = (least[0], least[1], fs::metadata(&path)?.len() as f64);
        let mb = bytes / 1e6;
        let cells = [mb, python, ours, ours / python, ours / mb, least[2] / bytes, least[3] / bytes];
        table.row(&name, cells.map(|figure| format!("{figure:.2}")));
    }

    println!("## Reading snapshots\n");
    println!("CPU time and growth of peak resident memory for one reading in a fresh process. devheap also");
    println!("makes the trace and frees the pickle. Python only loads it, with its garbage collector off.\n");
    println!("{table}");
    Ok(())
}
