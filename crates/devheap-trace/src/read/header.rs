use std::io::BufRead;

use csv::ByteRecord;

use super::cells::{self, bare};
use super::lines::Lines;
use crate::ReadError;
use crate::error::{Excerpt, Problem};
use crate::limits::MAX_TITLE_LINES;

const DELIMITERS: [u8; 4] = *b",;\t|";
const COLUMNS: [&str; 4] = ["action", "id", "size", "stream"];

/// How a file's rows are laid out.
pub(super) struct Header {
    pub(super) delimiter: u8,
    /// How many columns there are, up to the last that has a name.
    pub(super) width: usize,
    pub(super) action: Column,
    pub(super) id: Column,
    pub(super) size: Column,
    pub(super) stream: Column,
}

#[derive(Clone, Copy)]
pub(super) struct Column {
    pub(super) name: &'static str,
    pub(super) index: usize,
}

pub(super) fn dialect(delimiter: u8) -> csv::ReaderBuilder {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

impl Header {
    /// Reads up to the header and no further.
    pub(super) fn find(lines: &mut Lines<impl BufRead>) -> Result<Self, ReadError> {
        // If no header turns up, the line that came nearest to being one is at fault.
        let mut nearest: Option<(usize, ReadError)> = None;
        for _ in 0..=MAX_TITLE_LINES {
            let text = lines.next_line();
            let line = lines.row_line();
            let Some(text) = text.map_err(|error| ReadError::at(line, error))? else { break };

            let splits = DELIMITERS.map(|delimiter| (delimiter, split(&text, delimiter)));
            if splits.iter().any(|(_, row)| cells::looks_like_event(row)) {
                // Skipping it as a title would lose a row.
                if nearest.as_ref().is_none_or(|(named, _)| *named < 2) {
                    return Err(ReadError::at(line, Problem::NoHeader(Excerpt::new(&text))));
                }
                break;
            }
            for (delimiter, names) in &splits {
                let problem = match Self::parse(names, *delimiter) {
                    Ok(header) => return Ok(header),
                    Err(problem) => problem,
                };
                let named = COLUMNS.iter().filter(|name| indices_of(names, name).next().is_some()).count();
                if nearest.as_ref().is_none_or(|(most, _)| named > *most) {
                    let problem = if named < 2 { Problem::NoHeader(Excerpt::new(&text)) } else { problem };
                    nearest = Some((named, ReadError::at(line, problem)));
                }
            }
        }
        Err(nearest.map_or(ReadError::at(1, Problem::Empty), |(_, error)| error))
    }

    fn parse(names: &ByteRecord, delimiter: u8) -> Result<Self, Problem> {
        let [action, id, size, stream] = COLUMNS.map(|name| {
            let mut indices = indices_of(names, name);
            match (indices.next(), indices.next()) {
                (Some(index), None) => Ok(Column { name, index }),
                (None, _) => Err(Problem::MissingColumn(name)),
                (Some(_), Some(_)) => Err(Problem::RepeatedColumn(name)),
            }
        });
        let width = names.len() - names.iter().rev().take_while(|name| bare(name).is_empty()).count();
        Ok(Self { delimiter, width, action: action?, id: id?, size: size?, stream: stream? })
    }
}

fn split(line: &[u8], delimiter: u8) -> ByteRecord {
    dialect(delimiter).from_reader(line).into_byte_records().next().and_then(Result::ok).unwrap_or_default()
}

fn indices_of(names: &ByteRecord, name: &str) -> impl Iterator<Item = usize> {
    (0..names.len()).filter(move |&index| bare(&names[index]).eq_ignore_ascii_case(name.as_bytes()))
}
