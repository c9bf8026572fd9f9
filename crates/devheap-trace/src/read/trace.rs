//! devheap's own CSV, with one event a row.

use std::io::{BufRead, Read};

use super::last_row;
use crate::error::{Excerpt, Problem};
use crate::table::{Column, Layout, Names, Row, Table, keyword};
use crate::text::text_of;
use crate::write::HEADER;
use crate::{Event, Format, History, ReadError, Trace, TraceBuilder};

const COLUMNS: [Names; 4] = [&["action"], &["id"], &["size"], &["stream"]];

pub(super) const LAYOUT: Layout = Layout {
    noun: "a trace",
    header: HEADER,
    required: &COLUMNS,
    optional: &[],
    looks_like_data: |row| row.cells().any(|cell| keyword(cell, &ACTIONS).is_some()) && row.numbers() > 0,
};

#[derive(Clone, Copy)]
pub(super) enum Action {
    Alloc,
    Free,
    Record,
    Oom,
    Step,
}

pub(super) const ACTIONS: [(&str, Action); 5] = [
    ("alloc", Action::Alloc),
    ("free", Action::Free),
    ("record", Action::Record),
    ("oom", Action::Oom),
    ("step", Action::Step),
];

impl Trace {
    /// Reads a CSV trace, plain or gzipped, within the [limits](crate::limits). For a file that may be of another
    /// format, or a recording that was cut short, use [`History::read`].
    ///
    /// Columns are found by name, in any order and case, and others are ignored. Cells are separated
    /// by commas, semicolons, tabs or bars. A title above the header and empty rows are skipped.
    pub fn read(file: impl Read) -> Result<Self, ReadError> {
        let (trace, cut) = read(Table::open(text_of(file).map_err(ReadError::new)?, &[&LAYOUT])?)?;
        cut.map_or(Ok(trace), Err)
    }
}

/// A trace that was cut short is read up to the cut, with a warning.
pub(super) fn history(table: Table<impl BufRead>) -> Result<History, ReadError> {
    let (trace, cut) = read(table)?;
    let warning = cut.map(|cut| {
        let line = cut.line().expect("a row has a line");
        match cut.problem() {
            Problem::Unfinished => format!(
                "The gzip data stops at line {line}, as when a recording's process is killed. The lines above were \
                 read, so the job's true peak may be higher."
            ),
            _ => format!(
                "Line {line} has no ending and is cut short, as when a recording's process is killed. It was left \
                 out, so the job's true peak may be higher."
            ),
        }
    });
    Ok(History { format: Format::Trace, trace, recorded: None, warnings: Vec::from_iter(warning) })
}

/// The trace, and what stopped it if the file was cut short.
fn read(table: Table<impl BufRead>) -> Result<(Trace, Option<ReadError>), ReadError> {
    let columns = COLUMNS.map(|names| table.column(names));
    let (mut builder, may_be_recording, mut is_cut) = (TraceBuilder::new(), table.has_usual_header(), false);
    let outcome = table.for_each_row(|row| {
        let pushed = event(row, columns).and_then(|event| Ok(builder.push_from_line(event, row.line)?));
        is_cut = pushed.is_err() && may_be_recording && last_row::is_cut(row);
        pushed
    });
    match outcome {
        Err(error) if !is_cut && !matches!(error.problem(), Problem::Unfinished) => Err(error),
        outcome => Ok((builder.finish(), outcome.err())),
    }
}

/// Cells that a row's action does not use are ignored.
fn event(row: &Row, [action, id, size, stream]: [Column; 4]) -> Result<Event, Problem> {
    let word = row.text(action)?;
    let unknown =
        || Problem::UnknownAction { found: Excerpt::new(word), expected: "alloc, free, record, oom or step" };
    Ok(match keyword(word, &ACTIONS).ok_or_else(unknown)? {
        Action::Alloc => {
            Event::Alloc { id: row.number(id)?, size: row.number(size)?, stream: row.number(stream)? }
        }
        Action::Free => Event::Free { id: row.number(id)? },
        Action::Record => Event::Record { id: row.number(id)?, stream: row.number(stream)? },
        Action::Oom => Event::Oom { size: row.number(size)?, stream: row.number(stream)? },
        Action::Step => Event::Step,
    })
}
