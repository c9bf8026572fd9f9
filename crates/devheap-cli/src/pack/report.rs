//! What packing found, for scripts and for people.

use std::fmt;
use std::time::Duration;

use devheap::pack::{Packing, Problem};
use devheap_trace::buffers::Entry;
use serde::Serialize;
use serde_json::{Value, json};

use super::problem::name;
use crate::args::PackArgs;
use crate::terminal::{Table, counted, file_name, size};

pub(super) struct Report<'a> {
    pub(super) args: &'a PackArgs,
    pub(super) entries: &'a [Entry],
    pub(super) ignored_columns: &'a [String],
    pub(super) problem: &'a Problem,
    /// There is none if the capacity is below the lower bound.
    pub(super) packing: Option<Packing>,
    pub(super) time: Duration,
}

/// What is known about the capacity.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Fits,
    Impossible,
    NotFound,
}

impl Report<'_> {
    /// Why the buffers are not packed within the capacity, in words.
    pub(super) fn trouble(&self) -> Option<String> {
        let capacity = self.args.capacity?;
        match self.verdict(capacity) {
            Verdict::Fits => None,
            Verdict::Impossible => {
                Some(format!("The buffers cannot fit in {capacity} bytes: {}.", self.obstacle(capacity)))
            }
            Verdict::NotFound => Some(format!(
                "No packing within {capacity} bytes was found in time, but one may exist. \
                 A larger {} searches for longer.",
                if self.args.effort.is_some() { "--effort" } else { "--time-limit" },
            )),
        }
    }

    /// Names the columns that had no part in the answer, if there are any.
    pub(super) fn ignored_note(&self) -> Option<String> {
        let names = Vec::from_iter(self.ignored_columns.iter().map(|name| format!("{name:?}")));
        let count = counted(names.len() as u64, "column");
        (!names.is_empty()).then(|| format!("Ignored {count}: {}", names.join(", ")))
    }

    pub(super) fn to_json(&self) -> Value {
        json!({
            "buffers": self.entries.len(),
            "ignored_columns": self.ignored_columns,
            "peak_live_bytes": self.problem.peak_live_bytes(),
            "peak_time": self.problem.peak_time(),
            "lower_bound_bytes": self.problem.lower_bound(),
            "proven_bound_bytes": self.proven_bound(),
            "height_bytes": self.packing.as_ref().map(|packing| packing.height),
            "optimal": self.packing.as_ref().is_some_and(Packing::is_optimal),
            "capacity_bytes": self.args.capacity,
            "verdict": self.args.capacity.map(|capacity| self.verdict(capacity)),
            "seconds": self.time.as_secs_f64(),
        })
    }

    fn proven_bound(&self) -> u64 {
        self.packing.as_ref().map_or(self.problem.lower_bound(), |packing| packing.proven_bound)
    }

    fn verdict(&self, capacity: u64) -> Verdict {
        if self.packing.as_ref().is_some_and(|packing| packing.height <= capacity) {
            Verdict::Fits
        } else if capacity < self.proven_bound() {
            Verdict::Impossible
        } else {
            Verdict::NotFound
        }
    }

    /// What rules out a capacity that is known to be impossible.
    fn obstacle(&self, capacity: u64) -> String {
        let top = |entry: &Entry| entry.offset.unwrap_or(0) + entry.size;
        let peak = self.problem.peak_live_bytes();
        if let Some(time) = self.problem.peak_time().filter(|_| peak > capacity) {
            format!("{peak} bytes are live at time {time}")
        } else if let Some(entry) = self.entries.iter().find(|entry| top(entry) > capacity) {
            format!("{} reaches up to byte {}", name(entry), top(entry))
        } else {
            format!("the search proved that every packing takes at least {}", self.proven_bound())
        }
    }

    fn height_remark(&self, packing: &Packing) -> String {
        let excess = packing.height - self.problem.lower_bound();
        let percent = 100.0 * excess as f64 / self.problem.lower_bound() as f64;
        let proof = if packing.is_optimal() { "optimal" } else { "not proved optimal" };
        if excess == 0 { proof.into() } else { format!("{percent:.3}% above the lower bound, {proof}") }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffers = counted(self.entries.len() as u64, "buffer");
        writeln!(f, "{}: {buffers}, {:.2} s", file_name(&self.args.file), self.time.as_secs_f64())?;
        self.ignored_note().iter().try_for_each(|note| writeln!(f, "{note}"))?;
        let mut table = Table::default();
        let mut row = |label, bytes, remark: &str| {
            table.row(label, format!("{bytes} bytes"), format!("{:>11}  {remark}", size(bytes)));
        };
        let moment = self.problem.peak_time().map(|time| format!("at time {time}"));
        row("Peak live", self.problem.peak_live_bytes(), &moment.unwrap_or_default());
        row("Lower bound", self.problem.lower_bound(), "");
        if let Some(packing) = &self.packing {
            row("Height", packing.height, &self.height_remark(packing));
        }
        let trouble = self.trouble();
        if let Some(capacity) = self.args.capacity {
            row("Capacity", capacity, if trouble.is_none() { "fits" } else { "" });
        }
        write!(f, "\n{table}")?;
        trouble.iter().try_for_each(|trouble| writeln!(f, "\n{trouble}"))
    }
}
