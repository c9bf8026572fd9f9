//! From a file's bytes to a history: decompress, tell the format by the contents, and hand over to its reader.

mod foreign;
mod last_row;
mod rmm;
mod trace;

use std::io::{self, BufReader, Read};

pub(crate) use self::foreign::Foreign;
use crate::error::Problem;
use crate::table::Table;
use crate::text::{decoded, decompressed, peek};
use crate::{History, ReadError, snapshot};

/// Enough of a file to tell what it is.
const START_BYTES: usize = 1024;

/// The opcode with which a pickle states its protocol.
const PICKLE_PROTO: u8 = 0x80;

pub(crate) fn history(file: impl Read, device: Option<usize>) -> Result<History, ReadError> {
    let (start, bytes) =
        decompressed(file).and_then(|bytes| peek(bytes, START_BYTES)).map_err(ReadError::new)?;
    match start[..] {
        [PICKLE_PROTO, protocol, ..] if protocol.is_ascii_control() => match Foreign::of_pickle(&start) {
            Some(foreign) => Err(ReadError::new(foreign)),
            None => pickle(bytes, device),
        },
        _ => csv(decoded(bytes), device),
    }
}

fn pickle(bytes: impl Read, device: Option<usize>) -> Result<History, ReadError> {
    let mut bytes = BufReader::with_capacity(64 << 10, bytes);
    let history = snapshot::read(&mut bytes, device).map_err(ReadError::new)?;
    // A pickle says where it ends, but gzip checks its sum only when it is asked for more.
    io::copy(&mut bytes.take(1), &mut io::sink()).map_err(ReadError::new)?;
    Ok(history)
}

fn csv(text: impl Read, device: Option<usize>) -> Result<History, ReadError> {
    let (start, text) = peek(text, START_BYTES).map_err(ReadError::new)?;
    if let Some(foreign) = Foreign::of_binary(&start) {
        return Err(ReadError::new(foreign));
    }
    // A title may look like anything, so text is foreign only once it has turned out to have no header.
    let table = Table::open(BufReader::new(text), &[&trace::LAYOUT, &rmm::LAYOUT]).map_err(|error| {
        match error.problem() {
            Problem::NoHeader { .. } | Problem::RowTooLong => {
                Foreign::of_headerless(&start).map_or(error, ReadError::new)
            }
            _ => error,
        }
    })?;
    let is_log = table.is(&rmm::LAYOUT);
    if let Some(device @ 1..) = device {
        let noun = if is_log { rmm::LAYOUT.noun } else { trace::LAYOUT.noun };
        return Err(ReadError::new(Problem::NoSuchDevice { device, noun }));
    }
    if is_log { rmm::read(table) } else { trace::history(table) }
}
