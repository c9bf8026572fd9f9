//! Driver calls and their modelled time, on a device as large as a real card.

use anyhow::Result;
use devheap_sim::CostModel;

use super::contender::Contender::*;
use super::contender::{Figures, Measure, Programs};
use super::inputs::Input;
use super::table::{Table, geometric_mean};

/// The heap chooses its pages by the room that it has, so the device's size changes the calls.
pub const CARD: u64 = 80 << 30;

#[derive(Clone, Copy)]
struct Cost {
    calls: f64,
    millis: f64,
    over_peak_live: f64,
}

impl Cost {
    fn of(run: &Figures) -> Result<Self> {
        Ok(Self {
            calls: run.get("driver_calls")?,
            millis: run.driver_millis()?,
            over_peak_live: run.over_peak_live("peak_reserved_bytes")?,
        })
    }

    fn overall(costs: &[Self]) -> Self {
        Self {
            calls: costs.iter().map(|cost| cost.calls).sum(),
            millis: costs.iter().map(|cost| cost.millis).sum(),
            over_peak_live: geometric_mean(costs.iter().map(|cost| cost.over_peak_live)),
        }
    }

    fn cell(self) -> String {
        format!("{:.0} ({:.1}, {:.3})", self.calls, self.millis, self.over_peak_live)
    }
}

pub fn report(programs: &Programs, traces: &[Input]) -> Result<()> {
    let contenders = programs.available(&[TorchDefault, TorchExpandable, Devheap, DevheapSegments]);
    let mut table = Table::new("Driver calls", contenders.iter().map(|contender| contender.name()));
    let mut columns = vec![Vec::new(); contenders.len()];
    for trace in traces {
        let runs = programs.measure_on(Some(CARD), &contenders, Measure::Cold, trace)?;
        let costs = runs.iter().map(Cost::of).collect::<Result<Vec<_>>>()?;
        table.row(&trace.name, costs.iter().map(|cost| cost.cell()));
        columns.iter_mut().zip(costs).for_each(|(column, cost)| column.push(cost));
    }
    table.row("**all**", columns.iter().map(|column| Cost::overall(column).cell()));

    println!("## Driver calls on a device of {} GiB\n", CARD >> 30);
    println!(
        "Calls that allocate, map, unmap or release, from an empty heap: one for each page or segment. In"
    );
    println!(
        "brackets: their modelled time in ms, then reserved / peak live. The last row has the sums, and the"
    );
    println!("geometric mean of the ratios. All contenders are charged the same:\n");
    println!("```text\n{}\n```\n", CostModel::default());
    println!("{table}");
    Ok(())
}
