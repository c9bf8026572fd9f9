//! What `replay --learn` saves on a full device, and what it costs.

use std::process::Command;

use anyhow::Result;

use super::contender::{Figures, Programs};
use super::inputs::Input;
use super::speed::least_of_rounds;
use super::table::Table;

const TIGHT: f64 = 1.01;

pub fn report(programs: &Programs, traces: &[Input]) -> Result<()> {
    let mut cost = Table::new(
        "No cap",
        ["Reserved, with / without", "Plans", "Planning, s", "ns without", "ns with", "With / without"],
    );
    let mut saving = Table::new(
        "Last step at 1.01 x peak live",
        ["Driver calls without", "with", "Host waits without", "with"],
    );
    for trace in traces {
        eprintln!("Measuring {}", trace.name);
        let both = |options: &str| -> Result<[Figures; 2]> {
            let replay = |flags: &[&str]| {
                let mut command = Command::new(&programs.devheap);
                Figures::of(
                    command
                        .args(["replay", "--json"])
                        .args(flags)
                        .args(options.split_whitespace())
                        .arg(&trace.path),
                )
            };
            Ok([replay(&[])?, replay(&["--learn"])?])
        };
        let [plain, learnt] = both("")?;
        if plain.get("steps")? < 2.0 {
            continue;
        }
        let times = least_of_rounds(|| both("--time")?.iter().map(|run| run.get("ns_per_op")).collect())?;
        let reserved = learnt.get("peak_reserved_bytes")? / plain.get("peak_reserved_bytes")?;
        let (plans, seconds) = (learnt.get("plans")?, learnt.get("planning_seconds")?);
        let figures =
            [(reserved, 4), (plans, 0), (seconds, 3), (times[0], 1), (times[1], 1), (times[1] / times[0], 2)];
        cost.row(&trace.name, figures.map(|(figure, digits)| format!("{figure:.digits$}")));
        if plans > 0.0 {
            let runs = both(&format!("--capacity {:.0}", plain.get("peak_live_bytes")? * TIGHT))?;
            let keys = ["last_step_driver_calls", "last_step_host_waits"];
            let counts = keys.iter().flat_map(|key| runs.iter().map(|run| Ok(run.get(key)?.to_string())));
            saving.row(&trace.name, counts.collect::<Result<Vec<_>>>()?);
        }
    }
    println!(
        "## Learning\n\nWith and without `--learn`. Where there is a plan, only the last step is repeated.\n\n{cost}\n{saving}"
    );
    Ok(())
}
