//! Time per operation on one thread.

use anyhow::Result;

use super::contender::Contender::*;
use super::contender::{Measure, Programs};
use super::table::{Table, geometric_mean};
use super::traces::Trace;

pub fn report(programs: &Programs, traces: &[Trace]) -> Result<()> {
    let contenders =
        programs.available(&[TorchDefault, TorchExpandable, Devheap, OffsetAllocator, GpuAllocator]);
    let mut rows = Vec::new();
    for trace in traces {
        let figures = programs.measure(&contenders, Measure::Time, trace)?;
        let mut row = figures.iter().map(|run| run.get("ns_per_op")).collect::<Result<Vec<_>>>()?;
        let time_of = |wanted| contenders.iter().position(|&contender| contender == wanted).map(|at| row[at]);
        if let [Some(default), Some(expandable), Some(ours)] =
            [TorchDefault, TorchExpandable, Devheap].map(time_of)
        {
            row.push(default.min(expandable) / ours);
        }
        rows.push(row);
    }

    let ratio = programs.torch_peer.is_ok().then_some("PyTorch's faster mode / devheap");
    let mut table =
        Table::new("ns per operation", contenders.iter().map(|contender| contender.name()).chain(ratio));
    for (trace, row) in traces.iter().zip(&rows) {
        table.row(&trace.name, row.iter().map(|figure| format!("{figure:.1}")));
    }
    let means = (0..rows[0].len()).map(|column| geometric_mean(rows.iter().map(|row| row[column])));
    table.row("**geometric mean**", means.map(|mean| format!("{mean:.1}")));

    println!("## Speed\n");
    println!(
        "Median thread CPU time per `alloc`, `free` and `record` row over warm repeats. The Rust peers run"
    );
    println!("behind a mutex and know nothing of streams, so they do nothing for a `record`.\n");
    println!("{table}");
    Ok(())
}
