//! What each cell of a row means.

use std::io::BufRead;

use super::{Entry, Flaw, Gap};
use crate::ReadError;
use crate::error::{Excerpt, NumberFlaw, Problem};
use crate::table::{Column, Layout, Names, Row, Table, names, signed_number, whole_number};

/// Under this name, a lifetime's last moment belongs to it, and so does a gap's.
const INCLUSIVE_UPPER: &str = "end";

const REQUIRED: [Names; 4] =
    [&["id", "buffer", "buffer_id"], &["lower", "start", "begin"], &["upper", INCLUSIVE_UPPER], &["size"]];
const OPTIONAL: [Names; 4] = [&["alignment", "align"], &["offset", "fixed_offset"], &["hint"], &["gaps"]];

pub(super) const LAYOUT: Layout = Layout {
    noun: "a list of buffers",
    header: "id,lower,upper,size",
    required: &REQUIRED,
    optional: &OPTIONAL,
    looks_like_data: |row| row.cells().filter(|cell| signed_number(cell).is_ok()).count() >= 3,
};

pub(super) struct Columns {
    pub(super) id: Column,
    lower: Column,
    upper: Column,
    size: Column,
    alignment: Column,
    pub(super) offset: Column,
    hint: Column,
    gaps: Column,
}

impl Columns {
    pub(super) fn of(table: &Table<impl BufRead>) -> Result<Self, ReadError> {
        if let Some(flaw) = table.ignored_names().find_map(|name| misnamed_constraint(table, name)) {
            return Err(table.header_error(flaw));
        }
        let [id, lower, upper, size] = REQUIRED.map(|names| table.column(names));
        let [alignment, offset, hint, gaps] = OPTIONAL.map(|names| table.column(names));
        Ok(Self { id, lower, upper, size, alignment, offset, hint, gaps })
    }

    pub(super) fn entry(&self, row: &Row) -> Result<Entry, Problem> {
        let id = row.text(self.id)?;
        let (start, end) = (row.parsed(self.lower, signed_number)?, row.parsed(self.upper, signed_number)?);
        if end < start {
            return Err(Flaw::EndsBeforeItStarts { id: Excerpt::new(id), start, end }.into());
        }
        let gaps = row.get(self.gaps).unwrap_or_default().split(u8::is_ascii_whitespace);
        let gap = |text| self.gap(text).ok_or_else(|| Flaw::BadGap(Excerpt::new(text)));
        Ok(Entry {
            id: String::from_utf8_lossy(id).into_owned(),
            lifetime: start..row.parsed(self.upper, |_| self.exclusive(end).ok_or(NumberFlaw::Overflows))?,
            size: row.number(self.size)?,
            alignment: row.get(self.alignment).map_or(Ok(1), |_| row.number(self.alignment))?,
            offset: place(row, self.offset)?,
            hint: place(row, self.hint)?,
            gaps: gaps.filter(|text| !text.is_empty()).map(gap).collect::<Result<_, _>>()?,
            line: row.line,
        })
    }

    fn exclusive(&self, end: i64) -> Option<i64> {
        end.checked_add((self.upper.name == INCLUSIVE_UPPER).into())
    }

    fn gap(&self, text: &[u8]) -> Option<Gap> {
        let text = str::from_utf8(text).ok()?;
        let (time, bytes) = text.split_once('@').unwrap_or((text, "0:0"));
        // A dash at the very start is a sign.
        let (dash, _) = time.match_indices('-').find(|&(at, _)| at > 0)?;
        let [start, end] = [&time[..dash], &time[dash + 1..]].map(|it| signed_number(it.as_bytes()).ok());
        let [low, high] = <[_; 2]>::from(bytes.split_once(':')?).map(|it| whole_number(it.as_bytes()).ok());
        let gap = Gap { time: start?..self.exclusive(end?)?, bytes: low?..high? };
        (start <= end && low <= high).then_some(gap)
    }
}

/// Whether a column that would be ignored may be meant as an optional one. Without it, the answer would be to another
/// problem than the user's, and would still be called optimal.
fn misnamed_constraint(table: &Table<impl BufRead>, name: &[u8]) -> Option<Flaw> {
    OPTIONAL.into_iter().find_map(|names| {
        let (is_near, is_respelt) = (names::resembles(name, names), names::respelt(name, names).is_some());
        if !is_near && !is_respelt {
            return None;
        }
        let (found, column) = (Excerpt::new(name), table.column(names));
        match column.index {
            None => Some(Flaw::NearColumn { found, known: column.name }),
            Some(_) => is_respelt.then_some(Flaw::SecondColumn { found, known: column.name }),
        }
    })
}

/// An empty cell or a negative number stands for none.
fn place(row: &Row, column: Column) -> Result<Option<u64>, Problem> {
    let is_given = |text: &&[u8]| !signed_number(text).is_ok_and(i64::is_negative);
    row.get(column).filter(is_given).map(|_| row.number(column)).transpose()
}
