//! CSV as people save it, for every format that is CSV.
//!
//! A format states its [`Layout`]. A [`Table`] finds the header, whatever its separator and whatever stands above
//! it, and hands out each [`Row`] that is not empty. The limits, and the line in an error, are seen to here.

mod cells;
mod header;
mod lines;
pub(crate) mod names;

use std::io::BufRead;

use csv::ByteRecord;

pub(crate) use self::cells::{Row, keyword, signed_number, whole_number};
use self::header::Header;
pub(crate) use self::header::{Column, Layout};
use self::lines::Lines;
pub(crate) use self::names::Names;
use crate::ReadError;
use crate::error::Problem;

/// A file that has been read up to the end of its header.
pub(crate) struct Table<R> {
    header: Header,
    rows: csv::Reader<Lines<R>>,
}

impl<R: BufRead> Table<R> {
    /// Finds the first line that is the header of one of `layouts`.
    pub(crate) fn open(text: R, layouts: &[&'static Layout]) -> Result<Self, ReadError> {
        let mut lines = Lines::new(text);
        let header = Header::find(&mut lines, layouts)?;
        Ok(Self { rows: header::dialect(header.delimiter).from_reader(lines), header })
    }

    /// Whether the header is that of `layout`.
    pub(crate) fn is(&self, layout: &Layout) -> bool {
        self.header.layout.header == layout.header
    }

    /// Whether the header is spelt just as its layout usually is.
    pub(crate) fn has_usual_header(&self) -> bool {
        let usual = self.header.layout.header.split(',').map(str::as_bytes);
        self.header.delimiter == b',' && self.names().eq(usual)
    }

    /// The column that has one of these names. If the file has none, all its cells are empty.
    pub(crate) fn column(&self, names: Names) -> Column {
        self.header.column(names)
    }

    /// What the header calls each of its columns.
    pub(crate) fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.header.names()
    }

    /// What the header calls the columns that the layout has no use for. Those with no name are left out.
    pub(crate) fn ignored_names(&self) -> impl Iterator<Item = &[u8]> {
        let used = Vec::from_iter(self.header.layout.columns().filter_map(|names| self.column(names).index));
        let ignored =
            self.names().enumerate().filter(move |(at, name)| !used.contains(at) && !name.is_empty());
        ignored.map(|(_, name)| name)
    }

    /// An error that names the header's line.
    pub(crate) fn header_error(&self, problem: impl Into<Problem>) -> ReadError {
        ReadError::at(self.header.line, problem)
    }

    /// Gives `read` each row in turn, and names the line of the first that fails.
    pub(crate) fn for_each_row(
        mut self,
        mut read: impl FnMut(&Row) -> Result<(), Problem>,
    ) -> Result<(), ReadError> {
        self.read_rows(&mut read).map_err(|problem| ReadError::at(self.rows.get_ref().row_line(), problem))
    }

    fn read_rows(&mut self, read: &mut impl FnMut(&Row) -> Result<(), Problem>) -> Result<(), Problem> {
        let mut cells = ByteRecord::new();
        loop {
            self.rows.get_mut().start_row();
            if !self.rows.read_byte_record(&mut cells)? {
                return Ok(());
            }
            let lines = self.rows.get_ref();
            if lines.row_ran_off_the_end() {
                return Err(Problem::OpenQuote);
            }
            let row = Row { cells: &cells, line: lines.row_line(), is_ended: !lines.lacked_last_ending() };
            row.fits(self.header.width)?;
            if !row.is_empty() {
                read(&row).map_err(|problem| {
                    if self.header.is_repeated_by(&cells) { Problem::RepeatedHeader } else { problem }
                })?;
            }
        }
    }
}
