use std::io::BufRead;

use csv::ByteRecord;

use super::cells::{Row, bare};
use super::lines::Lines;
use super::names::{self, Names};
use crate::ReadError;
use crate::error::{Excerpt, Problem};
use crate::limits::MAX_TITLE_LINES;

const DELIMITERS: [u8; 4] = *b",;\t|";

/// A line that names fewer of a layout's columns is no attempt at its header.
const FEWEST_NAMES_IN_A_HEADER: usize = 2;

/// The columns of a format. A file may have them in any order, and others beside them.
pub(crate) struct Layout {
    /// What a message calls such a file, with its article.
    pub(crate) noun: &'static str,
    /// The header as it is usually written.
    pub(crate) header: &'static str,
    pub(crate) required: &'static [Names],
    pub(crate) optional: &'static [Names],
    /// Whether a line holds data, in whatever columns. Such a line is never skipped as a title.
    pub(crate) looks_like_data: fn(&Row) -> bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Column {
    /// Which of its names the file uses.
    pub(crate) name: &'static str,
    /// Whether it is the file's last.
    pub(crate) is_last: bool,
    /// Its place in a row, if the file has it.
    pub(crate) index: Option<usize>,
}

/// How a file's rows are laid out.
pub(super) struct Header {
    pub(super) layout: &'static Layout,
    pub(super) line: u64,
    pub(super) delimiter: u8,
    /// How many columns there are, up to the last that has a name.
    pub(super) width: usize,
    cells: ByteRecord,
}

pub(super) fn dialect(delimiter: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

impl Header {
    /// Reads up to the header and no further.
    pub(super) fn find(
        lines: &mut Lines<impl BufRead>,
        layouts: &[&'static Layout],
    ) -> Result<Self, ReadError> {
        // If no header turns up, the line that came nearest to being one is at fault.
        let mut nearest: Option<(usize, ReadError)> = None;
        for _ in 0..=MAX_TITLE_LINES {
            let text = lines.next_line();
            let line = lines.row_line();
            let Some(text) = text.map_err(|error| ReadError::at(line, error))? else { break };

            // Each split builds a parser. The comma's also stands for a line of one cell.
            let delimiters =
                DELIMITERS.into_iter().filter(|delimiter| *delimiter == b',' || text.contains(delimiter));
            let splits: Vec<_> = delimiters.map(|delimiter| (delimiter, split(&text, delimiter))).collect();
            if let Some(version) = splits.iter().find_map(|(_, cells)| unknown_version(cells)) {
                return Err(ReadError::at(line, Problem::UnknownVersion(version)));
            }
            let readings =
                || layouts.iter().flat_map(|&layout| splits.iter().map(move |split| (layout, split)));
            if readings()
                .any(|(layout, (_, cells))| (layout.looks_like_data)(&Row { cells, line, is_ended: true }))
            {
                if nearest.as_ref().is_none_or(|(named, _)| *named < FEWEST_NAMES_IN_A_HEADER) {
                    return Err(ReadError::at(line, no_header(layouts, &text)));
                }
                break;
            }
            for (layout, (delimiter, cells)) in readings() {
                let header = Self::new(layout, line, *delimiter, cells.clone());
                let Err(problem) = header.check() else { return Ok(header) };
                let named = layout.columns().filter(|names| header.has_exactly(names)).count();
                if nearest.as_ref().is_none_or(|(most, _)| named > *most) {
                    let problem =
                        if named < FEWEST_NAMES_IN_A_HEADER { no_header(layouts, &text) } else { problem };
                    nearest = Some((named, ReadError::at(line, problem)));
                }
            }
        }
        Err(nearest.map_or_else(|| ReadError::new(Problem::Empty), |(_, error)| error))
    }

    pub(super) fn column(&self, names: Names) -> Column {
        let absent = Column { name: names[0], is_last: false, index: None };
        self.columns_called(names).next().unwrap_or(absent)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.cells.iter().take(self.width).map(bare)
    }

    pub(super) fn is_repeated_by(&self, row: &ByteRecord) -> bool {
        self.cells.iter().map(bare).eq(row.iter().map(bare))
    }

    fn new(layout: &'static Layout, line: u64, delimiter: u8, cells: ByteRecord) -> Self {
        let width = cells.len() - cells.iter().rev().take_while(|cell| bare(cell).is_empty()).count();
        Self { layout, line, delimiter, width, cells }
    }

    fn check(&self) -> Result<(), Problem> {
        let Layout { noun, header, required, .. } = *self.layout;
        if let Some(names) = required.iter().find(|names| self.column(names).index.is_none()) {
            return Err(Problem::MissingColumn { column: names[0], noun, header });
        }
        self.layout.columns().try_for_each(|names| {
            let mut found = self.columns_called(names).map(|column| column.name);
            match found.next().zip(found.next()) {
                Some((first, second)) if first == second => Err(Problem::RepeatedColumn(first)),
                Some((first, second)) => Err(Problem::RivalColumns(first, second)),
                None => Ok(()),
            }
        })
    }

    fn has_exactly(&self, names: Names) -> bool {
        self.names().any(|cell| names::exact(cell, names).is_some())
    }

    /// Another spelling counts only where no column has the very name, so `size` may stand beside `Size (bytes)`.
    fn columns_called(&self, names: Names) -> impl Iterator<Item = Column> {
        let name_of = if self.has_exactly(names) { names::exact } else { names::respelt };
        self.names().enumerate().filter_map(move |(index, cell)| {
            let name = name_of(cell, names)?;
            Some(Column { name, is_last: index + 1 == self.width, index: Some(index) })
        })
    }
}

impl Layout {
    pub(super) fn columns(&self) -> impl Iterator<Item = Names> {
        self.required.iter().chain(self.optional).copied()
    }
}

/// A later version of any of these formats says so above its header, with `devheap format 2`.
fn unknown_version(cells: &ByteRecord) -> Option<Excerpt> {
    const WORDS: &[u8] = b"devheap format ";
    let (words, version) = bare(cells.get(0)?).split_at_checked(WORDS.len())?;
    let is_version = words.eq_ignore_ascii_case(WORDS) && version.iter().all(u8::is_ascii_digit);
    (is_version && version != b"1").then(|| Excerpt::new(version))
}

fn no_header(layouts: &[&Layout], line: &[u8]) -> Problem {
    let headers: Vec<_> =
        layouts.iter().map(|layout| format!("{} (`{}`)", layout.noun, layout.header)).collect();
    Problem::NoHeader { expected: headers.join(" or "), found: Excerpt::new(line) }
}

fn split(line: &[u8], delimiter: u8) -> ByteRecord {
    dialect(delimiter).from_reader(line).into_byte_records().next().and_then(Result::ok).unwrap_or_default()
}
