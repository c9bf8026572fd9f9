//! The smallest device for traces that punish large pages.

use anyhow::Result;

use super::contender::Contender::*;
use super::contender::{Figures, Measure, Programs};
use super::inputs::Input;
use super::table::Table;

pub fn report(programs: &Programs, combs: &[Input]) -> Result<()> {
    let contenders = programs.available(&[TorchExpandable, Devheap]);
    let mut table =
        Table::new("Smallest device / peak live", contenders.iter().map(|contender| contender.name()));
    let cell = |run: &Figures| {
        let (smallest, reserved) =
            (run.over_peak_live("min_capacity_bytes")?, run.over_peak_live("peak_reserved_bytes")?);
        Ok(format!("{smallest:.3} ({reserved:.3})"))
    };
    for comb in combs {
        let runs = programs.measure(&contenders, Measure::Memory, comb)?;
        table.row(&comb.name, runs.iter().map(cell).collect::<Result<Vec<_>>>()?);
    }

    println!("## Combs\n");
    println!(
        "Blocks of 256 MiB come and go, one of 4 MiB survives in the place of each, and then blocks of 512 MiB"
    );
    println!(
        "come. The name has the number of survivors. In brackets: reserved / peak live on a device of 1 TiB.\n"
    );
    println!("{table}");
    Ok(())
}
