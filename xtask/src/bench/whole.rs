//! A trace's whole time: its operations at their warm speed, and its driver calls at their modelled cost.

use anyhow::Result;

use super::contender::Contender::*;
use super::contender::{Measure, Programs};
use super::driver::CARD;
use super::inputs::Input;
use super::speed::least_of_rounds;
use super::table::{Table, geometric_mean};

/// In milliseconds.
#[derive(Clone, Copy)]
struct Time {
    warm: f64,
    driver: f64,
}

impl Time {
    fn whole(self) -> f64 {
        self.warm + self.driver
    }

    fn sum(times: impl Iterator<Item = Self> + Clone) -> Self {
        Self { warm: times.clone().map(|time| time.warm).sum(), driver: times.map(|time| time.driver).sum() }
    }
}

/// devheap's time over PyTorch expandable's. A row has only devheap's if PyTorch's peer is not built.
fn ratio(row: &[Time]) -> Option<f64> {
    let [_, expandable, devheap] = row else { return None };
    Some(devheap.whole() / expandable.whole())
}

fn cells(row: &[Time]) -> impl Iterator<Item = String> {
    let times = row.iter().map(|time| format!("{:.1} ({:.1} + {:.1})", time.whole(), time.warm, time.driver));
    times.chain(ratio(row).map(|ratio| format!("{ratio:.3}")))
}

pub fn report(programs: &Programs, traces: &[Input]) -> Result<()> {
    let contenders = programs.available(&[TorchDefault, TorchExpandable, Devheap]);
    let comparison = programs.torch_peer.is_ok().then_some("devheap / PyTorch expandable");
    let mut table =
        Table::new("Whole time, ms", contenders.iter().map(|contender| contender.name()).chain(comparison));
    let mut rows = Vec::new();
    for trace in traces {
        let measure = |what| programs.measure_on(Some(CARD), &contenders, what, trace);
        let ns_per_op =
            least_of_rounds(|| measure(Measure::Time)?.iter().map(|run| run.get("ns_per_op")).collect())?;
        let cold = measure(Measure::Cold)?;
        let times = cold
            .iter()
            .zip(ns_per_op)
            .map(|(run, ns)| Ok(Time { warm: run.get("ops")? * ns / 1e6, driver: run.driver_millis()? }));
        let row = times.collect::<Result<Vec<_>>>()?;
        table.row(&trace.name, cells(&row));
        rows.push(row);
    }
    let sums =
        Vec::from_iter((0..contenders.len()).map(|column| Time::sum(rows.iter().map(|row| row[column]))));
    table.row("**sum**", cells(&sums));
    if let Some(ratios) = rows.iter().map(|row| ratio(row)).collect::<Option<Vec<_>>>() {
        let mean = format!("{:.3}", geometric_mean(ratios.into_iter()));
        table.row("**geometric mean**", contenders.iter().map(|_| String::new()).chain([mean]));
    }

    println!("## Whole time on a device of {} GiB\n", CARD >> 30);
    println!(
        "In brackets: the trace's operations times the measured time of a warm one, plus the modelled time of"
    );
    println!("the driver calls that one replay makes from an empty heap.\n");
    println!("{table}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devheap_is_compared_with_the_expandable_mode_if_there_is_one() {
        let row = [(9.0, 1.0), (3.0, 5.0), (0.5, 1.5)].map(|(warm, driver)| Time { warm, driver });
        assert_eq!(Vec::from_iter(cells(&row))[2..], ["2.0 (0.5 + 1.5)", "0.250"]);
        assert_eq!(cells(&row[2..]).count(), 1);
    }
}
