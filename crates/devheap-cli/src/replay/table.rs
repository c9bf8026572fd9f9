//! A replay's report, for people.

use std::fmt;

use indicatif::HumanCount;

use super::report::Report;
use super::search::Fit;
use crate::terminal::{Table, counted, file_name, size};

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.heading(f)?;
        let mut table = Table::default();
        self.run_rows(&mut table);
        self.requested_rows(&mut table);
        write!(f, "\n{table}")?;
        self.troubles().try_for_each(|trouble| writeln!(f, "\n{}", trouble.trim_end()))
    }
}

impl Report<'_> {
    fn heading(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (trace, file) = (self.trace, &self.args.file);
        write!(
            f,
            "{}: {}, {}, {}",
            file_name(file),
            counted(trace.ops(), "operation"),
            counted(trace.steps(), "step"),
            counted(trace.stream_ids().len() as u64, "stream"),
        )?;
        if self.args.scale.get() > 1 {
            write!(f, ", sizes divided by {}", self.args.scale)?;
        }
        let device = &self.device;
        let growth = if self.virtual_memory { "with" } else { "without" };
        writeln!(f, "\n{device}: capacity {}, {growth} virtual memory", size(self.capacity))
    }

    fn run_rows(&self, table: &mut Table) {
        let run = &self.run;
        let in_last_step = |count: Option<u64>| {
            count.map_or(String::new(), |count| format!("{} in the last step", HumanCount(count)))
        };
        let reserved = match run.out_of_memory {
            None => self.over_peak_live(run.peak_reserved_bytes),
            Some(_) => "up to the row that did not fit".into(),
        };
        table.row("Peak live", size(self.trace.peak_live_bytes()), "");
        table.row("Peak reserved", size(run.peak_reserved_bytes), reserved);
        let last_calls = in_last_step(run.last_step.map(|costs| costs.driver_calls));
        table.row("Driver calls", HumanCount(run.costs.driver_calls), last_calls);
        table.row("Remapped", size(run.costs.remapped_bytes), "");
        table.row("Stream waits", HumanCount(run.costs.stream_waits), "");
        let last_waits = in_last_step(run.last_step.map(|costs| costs.host_waits));
        table.row("Host waits", HumanCount(run.costs.host_waits), last_waits);
        run.findings.add_row(table, self.args.verify, self.device.simulated);
    }

    fn requested_rows(&self, table: &mut Table) {
        match self.search.as_ref().map(|search| search.smallest) {
            Some(Some(Fit { capacity, costs })) => {
                table.row("Smallest capacity", size(capacity), self.over_peak_live(capacity));
                table.row("  driver calls", HumanCount(costs.driver_calls), "");
                table.row("  remapped", size(costs.remapped_bytes), "");
                table.row("  stream waits", HumanCount(costs.stream_waits), "");
                table.row("  host waits", HumanCount(costs.host_waits), "");
            }
            Some(None) => table.row("Smallest capacity", "-", "the search found none that fits"),
            None => {}
        }
        match self.timing {
            Some(Some(timing)) => {
                let build = if cfg!(debug_assertions) { ", in a debug build" } else { "" };
                let method = format!("median of {}{build}", counted(timing.repeats as u64, "warm repeat"));
                table.row("Time per operation", format!("{:.1} ns", timing.median), method);
            }
            Some(None) => table.row("Time per operation", "-", "nothing could be timed"),
            None => {}
        }
    }

    fn over_peak_live(&self, bytes: u64) -> String {
        match self.trace.peak_live_bytes() {
            0 => String::new(),
            live => format!("{:.3} x peak live", bytes as f64 / live as f64),
        }
    }
}
