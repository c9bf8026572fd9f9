//! devheap's own CSV, with one event a row.

use std::io::{BufRead, Read};

use crate::error::{Excerpt, Problem};
use crate::table::{Layout, Names, Table, keyword};
use crate::text::text_of;
use crate::write::HEADER;
use crate::{Event, ReadError, Trace, TraceBuilder};

const COLUMNS: [Names; 4] = [&["action"], &["id"], &["size"], &["stream"]];

pub(super) const LAYOUT: Layout = Layout {
    noun: "a trace",
    header: HEADER,
    required: &COLUMNS,
    optional: &[],
    looks_like_data: |row| row.cells().any(|cell| keyword(cell, &ACTIONS).is_some()) && row.numbers() > 0,
};

#[derive(Clone, Copy)]
enum Action {
    Alloc,
    Free,
    Record,
    Oom,
    Step,
}

const ACTIONS: [(&str, Action); 5] = [
    ("alloc", Action::Alloc),
    ("free", Action::Free),
    ("record", Action::Record),
    ("oom", Action::Oom),
    ("step", Action::Step),
];

impl Trace {
    /// Reads a CSV trace, plain or gzipped, within the [limits](crate::limits). For a file that may be of another
    /// format, use [`History::read`](crate::History::read).
    ///
    /// Columns are found by name, in any order and case, and others are ignored. Cells are separated
    /// by commas, semicolons, tabs or bars. A title above the header and empty rows are skipped.
    pub fn read(file: impl Read) -> Result<Self, ReadError> {
        read(Table::open(text_of(file).map_err(ReadError::new)?, &[&LAYOUT])?)
    }
}

/// Cells that a row's action does not use are ignored.
pub(super) fn read(table: Table<impl BufRead>) -> Result<Trace, ReadError> {
    let [action, id, size, stream] = COLUMNS.map(|names| table.column(names));
    let mut builder = TraceBuilder::new();
    table.for_each_row(|row| {
        let word = row.text(action)?;
        let unknown = || Problem::UnknownAction {
            found: Excerpt::new(word),
            expected: "alloc, free, record, oom or step",
        };
        let event = match keyword(word, &ACTIONS).ok_or_else(unknown)? {
            Action::Alloc => {
                Event::Alloc { id: row.number(id)?, size: row.number(size)?, stream: row.number(stream)? }
            }
            Action::Free => Event::Free { id: row.number(id)? },
            Action::Record => Event::Record { id: row.number(id)?, stream: row.number(stream)? },
            Action::Oom => Event::Oom { size: row.number(size)?, stream: row.number(stream)? },
            Action::Step => Event::Step,
        };
        Ok(builder.push_from_line(event, row.line)?)
    })?;
    Ok(builder.finish())
}
