//! Lists of buffers to pack, in minimalloc's CSV.
//!
//! ```
//! use devheap_trace::buffers::BufferList;
//!
//! let list = BufferList::read("id,start,end,size\nlogits,2,4,4096\n".as_bytes())?;
//! assert_eq!(list.entries()[0].lifetime, 2..5);
//! let mut answer = Vec::new();
//! list.write(&[512], &mut answer)?;
//! assert_eq!(answer, b"id,start,end,size,offset\nlogits,2,4,4096,512\n");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod columns;

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Write};
use std::ops::Range;

use csv::ByteRecord;

use self::columns::{Columns, LAYOUT};
use crate::ReadError;
use crate::error::Excerpt;
use crate::limits::{MAX_BUFFER_CELLS, MAX_BUFFER_GAPS, MAX_BUFFER_TEXT_BYTES, MAX_BUFFERS};
use crate::table::Table;
use crate::text::text_of;

/// What a spreadsheet calls a row of sums.
const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];

/// Buffers with distinct ids, none of which ends before it starts. Whether they can be packed is the packer's to say.
#[derive(Clone, Debug)]
pub struct BufferList {
    entries: Vec<Entry>,
    /// The header and then each row, `width` cells apiece, with a column for the offsets.
    cells: ByteRecord,
    width: usize,
    offset_column: usize,
    ignored_columns: Vec<String>,
}

/// One row of the list.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// What the file calls it.
    pub id: String,
    /// Half open, whether or not the file's times are.
    pub lifetime: Range<i64>,
    /// In bytes.
    pub size: u64,
    /// Its offset must be a multiple of this.
    pub alignment: u64,
    /// The offset that it must have.
    pub offset: Option<u64>,
    /// An offset to try first.
    pub hint: Option<u64>,
    /// In the file's order.
    pub gaps: Vec<Gap>,
    /// Its line in the file, counted from 1.
    pub line: u64,
}

/// A time during which a buffer holds only some of its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// Half open.
    pub time: Range<i64>,
    /// The bytes that it holds then, most often none.
    pub bytes: Range<u64>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Flaw {
    #[error(
        "column {found} is nearly `{known}`; call it that if it means the same, in the same unit, or give it a name \
         unlike that to have it ignored"
    )]
    NearColumn { found: Excerpt, known: &'static str },
    #[error("column {found} is a second `{known}`; rename or remove one")]
    SecondColumn { found: Excerpt, known: &'static str },
    #[error("repeated id {id}: line {first_line} has it too")]
    RepeatedId { id: Excerpt, first_line: u64 },
    #[error("buffer {id} ends at {end}, before it starts at {start}")]
    EndsBeforeItStarts { id: Excerpt, start: i64, end: i64 },
    #[error("gap {0} is not `a-b` or `a-b@x:y`, in whole numbers that do not run backwards")]
    BadGap(Excerpt),
    #[error("row {0} looks like the sum of those above; remove it, or rename it if it is a buffer")]
    Total(Excerpt),
    #[error("the list is past the limit of {0} {1}")]
    PastLimit(u64, &'static str),
}

impl BufferList {
    /// Reads a CSV list, plain or gzipped, within the [limits](crate::limits), and spelt as freely as a
    /// [trace](crate::Trace::read).
    pub fn read(file: impl Read) -> Result<Self, ReadError> {
        let table = Table::open(text_of(file).map_err(ReadError::new)?, &[&LAYOUT])?;
        let columns = Columns::of(&table)?;
        let mut list = Self::with_header(&table, columns.offset.index);
        let (mut line_of_id, mut gaps, mut sizes) = (HashMap::new(), 0, 0u64);
        table.for_each_row(|row| {
            let (entry, id) = (columns.entry(row)?, row.text(columns.id)?);
            if let Some(first_line) = line_of_id.insert(id.to_vec(), row.line) {
                return Err(Flaw::RepeatedId { id: Excerpt::new(id), first_line }.into());
            }
            let is_total = TOTALS.iter().any(|word| entry.id.eq_ignore_ascii_case(word));
            if is_total && entry.size == sizes && list.entries.len() > 1 {
                return Err(Flaw::Total(Excerpt::new(id)).into());
            }
            sizes = sizes.saturating_add(entry.size);
            gaps += entry.gaps.len();
            list.entries.push(entry);
            list.cells.extend(row.cells().chain(std::iter::repeat(&[][..])).take(list.width));
            Ok(list.check_limits(gaps)?)
        })?;
        Ok(list)
    }

    /// In the file's order.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The names of the columns that say nothing to the packer, as the file has them.
    pub fn ignored_columns(&self) -> &[String] {
        &self.ignored_columns
    }

    /// Writes the file's columns and rows again, with one of `offsets` in each row's `offset` column.
    pub fn write(&self, offsets: &[u64], out: impl Write) -> io::Result<()> {
        if offsets.len() != self.entries.len() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "each buffer needs one offset"));
        }
        let mut out = csv::Writer::from_writer(out);
        let mut cells = self.cells.iter();
        for offset in std::iter::once("offset".into()).chain(offsets.iter().map(u64::to_string)) {
            let row = cells.by_ref().take(self.width).enumerate();
            let row = row.map(|(at, cell)| if at == self.offset_column { offset.as_bytes() } else { cell });
            out.write_record(row).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => error,
                other => io::Error::other(format!("{other:?}")),
            })?;
        }
        out.flush()
    }

    fn with_header(table: &Table<impl BufRead>, offset_column: Option<usize>) -> Self {
        let mut cells = ByteRecord::from_iter(table.names());
        let offset_column = offset_column.unwrap_or_else(|| {
            cells.push_field(b"");
            cells.len() - 1
        });
        let ignored_columns =
            table.ignored_names().map(|name| String::from_utf8_lossy(name).into()).collect();
        Self { entries: Vec::new(), width: cells.len(), cells, offset_column, ignored_columns }
    }

    fn check_limits(&self, gaps: usize) -> Result<(), Flaw> {
        let counts = [
            (self.entries.len(), MAX_BUFFERS, "buffers"),
            (gaps, MAX_BUFFER_GAPS, "gaps"),
            (self.cells.len(), MAX_BUFFER_CELLS, "cells"),
            (self.cells.as_slice().len(), MAX_BUFFER_TEXT_BYTES, "bytes of text"),
        ];
        let passed = counts.into_iter().find(|&(count, limit, _)| count as u64 > limit);
        passed.map_or(Ok(()), |(_, limit, things)| Err(Flaw::PastLimit(limit, things)))
    }
}
