//! How much of the device each contender needs, and what that costs in driver calls.

use anyhow::Result;

use super::contender::Contender::{self, *};
use super::contender::{Figures, Measure, Programs};
use super::inputs::Input;
use super::table::{Table, geometric_mean};

const GIB: f64 = (1u64 << 30) as f64;

/// One of the two runs that a memory measurement describes.
struct Run {
    heading: &'static str,
    bytes_key: &'static str,
    /// What precedes `driver_calls` and `remapped_bytes` in its keys.
    key_prefix: &'static str,
}

const UNCAPPED: Run =
    Run { heading: "Reserved / peak live", bytes_key: "peak_reserved_bytes", key_prefix: "" };
const TIGHTEST: Run = Run {
    heading: "Smallest device / peak live",
    bytes_key: "min_capacity_bytes",
    key_prefix: "min_capacity_",
};

#[derive(Clone, Copy)]
struct Cost {
    over_peak_live: f64,
    driver_calls: f64,
    remapped_bytes: f64,
}

impl Cost {
    fn of(run: &Run, figures: &Figures) -> Result<Self> {
        Ok(Self {
            over_peak_live: figures.over_peak_live(run.bytes_key)?,
            driver_calls: figures.get(&format!("{}driver_calls", run.key_prefix))?,
            remapped_bytes: figures.get(&format!("{}remapped_bytes", run.key_prefix))?,
        })
    }

    fn overall(costs: &[Self]) -> Self {
        Self {
            over_peak_live: geometric_mean(costs.iter().map(|cost| cost.over_peak_live)),
            driver_calls: costs.iter().map(|cost| cost.driver_calls).sum(),
            remapped_bytes: costs.iter().map(|cost| cost.remapped_bytes).sum(),
        }
    }

    fn cell(self) -> String {
        format!("{:.3} ({:.0}, {:.1})", self.over_peak_live, self.driver_calls, self.remapped_bytes / GIB)
    }
}

pub fn report(title: &str, programs: &Programs, traces: &[Input]) -> Result<()> {
    let contenders = programs.available(&[TorchDefault, TorchExpandable, Devheap, DevheapSegments]);
    let measure = |trace| programs.measure(&contenders, Measure::Memory, trace);
    let figures = traces.iter().map(measure).collect::<Result<Vec<_>>>()?;

    println!("## {title}\n");
    println!(
        "In brackets: driver calls that allocate, map, unmap or release, then GiB remapped. The last row"
    );
    println!(
        "has the geometric mean of the ratios and the sum of the rest. Calls are counted for each page or"
    );
    println!("segment, of whatever size. The device has 1 TiB, unless it is the smallest.\n");
    for run in [UNCAPPED, TIGHTEST] {
        println!("{}", costs(&run, &contenders, traces, &figures)?);
    }
    println!(
        "The Rust peers know nothing of streams: they reuse a freed block at once. offset-allocator takes no"
    );
    println!("memory from a driver, so its figure is the highest offset that it lends.\n");
    println!("{}", peer_footprints(programs, traces)?);
    Ok(())
}

/// `figures` has a row for each trace and a column for each contender.
fn costs(run: &Run, contenders: &[Contender], traces: &[Input], figures: &[Vec<Figures>]) -> Result<Table> {
    let mut table =
        Table::new(run.heading, ["Peak live, GiB"].into_iter().chain(contenders.iter().map(|c| c.name())));
    let mut columns = vec![Vec::new(); contenders.len()];
    for (trace, row) in traces.iter().zip(figures) {
        let mut cells = vec![format!("{:.1}", row[0].get("peak_live_bytes")? / GIB)];
        for (column, figures) in columns.iter_mut().zip(row) {
            let cost = Cost::of(run, figures)?;
            column.push(cost);
            cells.push(cost.cell());
        }
        table.row(&trace.name, cells);
    }
    let overall = columns.iter().map(|column| Cost::overall(column).cell());
    table.row("**all**", [String::new()].into_iter().chain(overall));
    Ok(table)
}

fn peer_footprints(programs: &Programs, traces: &[Input]) -> Result<Table> {
    let peers = [OffsetAllocator, GpuAllocator];
    let mut table = Table::new(UNCAPPED.heading, peers.map(Contender::name));
    let mut rows = Vec::new();
    for trace in traces {
        let ratio = |run: &Figures| run.over_peak_live(UNCAPPED.bytes_key);
        let ratios = programs
            .measure(&peers, Measure::Memory, trace)?
            .iter()
            .map(ratio)
            .collect::<Result<Vec<_>>>()?;
        table.row(&trace.name, ratios.iter().map(|ratio| format!("{ratio:.3}")));
        rows.push(ratios);
    }
    let means = (0..peers.len()).map(|column| geometric_mean(rows.iter().map(|row| row[column])));
    table.row("**geometric mean**", means.map(|mean| format!("{mean:.3}")));
    Ok(table)
}
