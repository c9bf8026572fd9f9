//! The reports of a job's files, one for each rank, and which rank is the worst.

use std::cmp::Reverse;
use std::fmt;

use serde_json::Value;

use super::report::Report;
use crate::status::Status;
use crate::terminal::{escaped, size};

/// What is kept of each report, so that its history can be dropped.
#[derive(Default)]
pub(super) struct Ranks(Vec<Rank>);

struct Rank {
    status: Status,
    fits: bool,
    needed_bytes: u64,
    peak_reserved_bytes: u64,
    cells: [String; 7],
    text: String,
    json: Value,
    complaints: Vec<String>,
    warnings: Vec<String>,
}

const HEADINGS: [&str; 7] =
    ["File", "Peak live", "PyTorch reserved", "devheap reserves", "Smallest capacity", "Failed", "Fits"];

impl Ranks {
    pub(super) fn add(&mut self, report: &Report) {
        let (history, fits) = (report.history, report.verdict().fits);
        let name = escaped(report.file.display());
        let is_judged = report.args.capacity.is_some() || report.retry.is_some() || !fits;
        let or_dash = |bytes: Option<u64>| bytes.map_or("-".into(), size);
        let if_any = |bytes: u64| (!history.trace.rows().is_empty()).then_some(bytes);
        let named = |text: String| if report.args.files.len() > 1 { format!("{name}: {text}") } else { text };
        let mut json = report.to_json();
        if report.args.files.len() > 1 {
            json["file"] = report.file.to_string_lossy().into();
        }
        self.0.push(Rank {
            status: report.status(),
            fits,
            needed_bytes: report.needed_bytes,
            peak_reserved_bytes: report.run.peak_reserved_bytes,
            cells: [
                name.clone(),
                or_dash(if_any(history.trace.peak_live_bytes())),
                or_dash(history.recorded.as_ref().map(|recorded| recorded.peak_reserved_bytes)),
                or_dash(
                    if_any(report.run.peak_reserved_bytes).filter(|_| report.run.out_of_memory.is_none()),
                ),
                or_dash(report.search.as_ref().and_then(|search| Some(search.smallest?.capacity))),
                history.trace.ooms().to_string(),
                if !is_judged || history.trace.rows().is_empty() {
                    "-"
                } else if fits {
                    "yes"
                } else {
                    "no"
                }
                .into(),
            ],
            text: report.to_string(),
            json,
            complaints: report.troubles().map(named).collect(),
            warnings: history.warnings.iter().map(|warning| named(format!("Warning: {warning}"))).collect(),
        });
    }

    /// The first of those that ended worst and need the most.
    fn worst(&self) -> &Rank {
        let badness = |rank: &&Rank| {
            Reverse((rank.status.code(), !rank.fits, rank.needed_bytes, rank.peak_reserved_bytes))
        };
        self.0.iter().min_by_key(badness).expect("the command takes at least one file")
    }

    pub(super) fn status(&self) -> Status {
        self.worst().status
    }

    /// What the text says and the JSON's reader should not miss.
    pub(super) fn complaints(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(|rank| rank.warnings.iter().chain(&rank.complaints))
    }

    pub(super) fn to_json(&self) -> Value {
        let mut object = self.worst().json.clone();
        if self.0.len() > 1 {
            object["files"] = self.0.iter().map(|rank| rank.json.clone()).collect();
        }
        object
    }

    fn table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (headings, worst) = (HEADINGS.map(String::from), self.worst());
        let rows = self
            .0
            .iter()
            .map(|rank| (&rank.cells, if std::ptr::eq(rank, worst) { "  <- worst" } else { "" }));
        let rows: Vec<_> = std::iter::once((&headings, "")).chain(rows).collect();
        let columns: Vec<_> = (0..HEADINGS.len())
            .filter(|&column| column == 0 || self.0.iter().any(|rank| rank.cells[column] != "-"))
            .map(|column| (column, rows.iter().map(|row| row.0[column].chars().count()).max().unwrap_or(0)))
            .collect();
        for (cells, mark) in rows {
            for &(column, width) in &columns {
                match column {
                    0 => write!(f, "  {:width$}", cells[column])?,
                    _ => write!(f, "  {:>width$}", cells[column])?,
                }
            }
            writeln!(f, "{mark}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let worst = self.worst();
        if self.0.len() > 1 {
            self.table(f)?;
            let others = self.0.iter().filter(|&rank| !std::ptr::eq(rank, worst));
            others.flat_map(|rank| &rank.warnings).try_for_each(|warning| writeln!(f, "\n{warning}"))?;
            write!(f, "\nThe worst of {} files is {}.\n\n", self.0.len(), worst.cells[0])?;
        }
        f.write_str(&worst.text)
    }
}
