//! Time per operation when threads share one allocator.

use anyhow::Result;

use super::contender::Contender::*;
use super::contender::{Figures, Measure, Programs};
use super::inputs::Input;
use super::table::Table;

pub fn report(programs: &Programs, trace: &Input) -> Result<()> {
    let contenders = programs.available(&[TorchDefault, TorchExpandable, Devheap, OffsetAllocator]);
    let mut table = Table::new("Threads", contenders.iter().map(|contender| contender.name()));
    for count in [1, 2, 8] {
        let cell = |run: &Figures| {
            Ok(format!("{:.1} / {:.1}", run.get("wall_ns_per_op")?, run.get("cpu_ns_per_op")?))
        };
        let figures = programs.measure(&contenders, Measure::Threads(count), trace)?;
        table.row(&count.to_string(), figures.iter().map(cell).collect::<Result<Vec<_>>>()?);
    }

    println!("## Threads\n");
    println!("Each thread replays the `alloc` and `free` rows of `{}` on its own stream of one", trace.name);
    println!(
        "shared allocator. A cell is wall / CPU ns per operation, counting the operations of all threads.\n"
    );
    println!("{table}");
    Ok(())
}
