//! Time per operation and memory when requests take turns on a pool of streams.

use anyhow::Result;

use super::contender::Contender::*;
use super::contender::{Figures, Measure, Programs};
use super::inputs::Input;
use super::speed::least_of_rounds;
use super::table::Table;

pub fn report(programs: &Programs, pools: &[Input]) -> Result<()> {
    let contenders = programs.available(&[TorchDefault, TorchExpandable, Devheap]);
    let comparison = programs.torch_peer.is_ok().then_some("PyTorch's faster mode / devheap");
    let mut table =
        Table::new("ns per operation", contenders.iter().map(|contender| contender.name()).chain(comparison));
    let cell = |(run, ns): (&Figures, &f64)| {
        let (reserved, calls) = (run.over_peak_live("peak_reserved_bytes")?, run.get("driver_calls")?);
        Ok(format!("{ns:.1} ({reserved:.2}, {calls:.0})"))
    };
    for pool in pools {
        let measure = |what| programs.measure(&contenders, what, pool);
        let times =
            least_of_rounds(|| measure(Measure::Time)?.iter().map(|run| run.get("ns_per_op")).collect())?;
        let mut cells = measure(Measure::Cold)?.iter().zip(&times).map(cell).collect::<Result<Vec<_>>>()?;
        if let [default, expandable, devheap] = times[..] {
            cells.push(format!("{:.2}", default.min(expandable) / devheap));
        }
        table.row(&pool.name, cells);
    }

    println!("## A pool of streams\n");
    println!(
        "Each of 1,500 requests takes the next stream, allocates 20 blocks of 1 KiB to 128 MiB and frees them."
    );
    println!(
        "The name has the number of streams. Times are of warm repeats, as for speed. In brackets: reserved /"
    );
    println!("peak live, then driver calls, from an empty heap on a device of 1 TiB.\n");
    println!("{table}");
    Ok(())
}
