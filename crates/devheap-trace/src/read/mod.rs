//! From a file's bytes to a trace: decompress, find the header, then read one event a row.

mod cells;
mod header;
mod lines;

use std::io::{BufRead, Read};

use csv::ByteRecord;

use self::header::Header;
use self::lines::Lines;
use crate::error::Problem;
use crate::text::text_of;
use crate::{ReadError, Trace, TraceBuilder};

impl Trace {
    /// Reads a CSV trace, plain or gzipped, within the [limits](crate::limits).
    ///
    /// Columns are found by name, in any order and case, and others are ignored. Cells are separated
    /// by commas, semicolons, tabs or bars. A title above the header and empty rows are skipped.
    pub fn read(file: impl Read) -> Result<Self, ReadError> {
        let text = text_of(file).map_err(|error| ReadError::at(1, error))?;
        let mut lines = Lines::new(text);
        let header = Header::find(&mut lines)?;
        let mut rows = header::dialect(header.delimiter).from_reader(lines);
        read_rows(&mut rows, &header)
            .map_err(|problem| ReadError::at(rows.get_ref().row_line(), problem))
    }
}

fn read_rows(rows: &mut csv::Reader<Lines<impl BufRead>>, header: &Header) -> Result<Trace, Problem> {
    let mut builder = TraceBuilder::new();
    let mut row = ByteRecord::new();
    loop {
        rows.get_mut().start_row();
        if !rows.read_byte_record(&mut row)? {
            return Ok(builder.finish());
        }
        let lines = rows.get_ref();
        if lines.row_ran_off_the_end() {
            return Err(Problem::OpenQuote);
        }
        if let Some(event) = cells::event(&row, header)? {
            builder.push_from_line(event, lines.row_line())?;
        }
    }
}
