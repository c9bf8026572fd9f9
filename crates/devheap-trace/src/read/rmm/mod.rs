//! The CSV that RMM's logging adaptor writes, with one call a row.

mod log;

use std::io::BufRead;

use self::log::{Action, Call, Log, Stream};
use crate::error::{Excerpt, Problem};
use crate::table::{Column, Layout, Names, Row, Table, keyword};
use crate::{History, ReadError};

const COLUMNS: [Names; 4] = [&["Action"], &["Pointer"], &["Size"], &["Stream"]];
const THREAD: Names = &["Thread"];

pub(super) const LAYOUT: Layout = Layout {
    noun: "an RMM log",
    header: "Thread,Time,Action,Pointer,Size,Stream",
    required: &COLUMNS,
    optional: &[THREAD],
    looks_like_data: |row| row.cells().any(|cell| keyword(cell, &ACTIONS).is_some()) && row.numbers() > 0,
};

const ACTIONS: [(&str, Action); 4] = [
    ("allocate", Action::Allocate),
    ("free", Action::Free),
    ("allocate failure", Action::Fail),
    // RMM never writes it, but its documentation has.
    ("deallocate", Action::Free),
];

/// CUDA's `cudaStreamLegacy`.
const LEGACY_STREAM: u64 = 1;
/// CUDA's `cudaStreamPerThread`.
const PER_THREAD_STREAM: u64 = 2;

pub(super) fn read(table: Table<impl BufRead>) -> Result<History, ReadError> {
    let [action, pointer, size, stream] = COLUMNS.map(|names| table.column(names));
    let columns = Columns { thread: table.column(THREAD), action, pointer, size, stream };
    let mut log = Log::default();
    let mut cut_warning = None;
    table.for_each_row(|row| {
        let (call, line) = (columns.call(row), row.line);
        if row.is_ended {
            return Ok(log.push(call?, line)?);
        }
        let (call, fate) = match call {
            Ok(call) if columns.is_whole(row, call, &log) => (Some(call), "It looks whole, and was read."),
            _ => (None, "It was left out."),
        };
        cut_warning = Some(format!(
            "Line {line} has no ending, so the log may have been cut short, as by a crash. {fate} \
             With `auto_flush`, RMM's logging adaptor writes each line at once."
        ));
        Ok(call.map_or(Ok(()), |call| log.push(call, line))?)
    })?;
    let mut history = log.finish();
    history.warnings.extend(cut_warning);
    Ok(history)
}

struct Columns {
    thread: Column,
    action: Column,
    pointer: Column,
    size: Column,
    stream: Column,
}

impl Columns {
    fn call(&self, row: &Row) -> Result<Call, Problem> {
        let word = row.text(self.action)?;
        let action = keyword(word, &ACTIONS).ok_or_else(|| Problem::UnknownAction {
            found: Excerpt::new(word),
            expected: "allocate, free or allocate failure",
        })?;
        let pointer = if action == Action::Fail { 0 } else { address(row, self.pointer)? };
        let size = row.number(self.size)?;
        let stream = match address(row, self.stream)? {
            0 => Stream::Default,
            LEGACY_STREAM => Stream::Legacy,
            PER_THREAD_STREAM => Stream::OfThread(row.number(self.thread)?),
            handle => Stream::Handle(handle),
        };
        Ok(Call { action, pointer, size, stream })
    }

    /// Whether a row with no line ending is all there. RMM writes the stream last, and the start of a handle is a
    /// number too, so only a stream that the rows above bear out will do.
    fn is_whole(&self, row: &Row, call: Call, log: &Log) -> bool {
        let text = row.get(self.stream).unwrap_or_default().to_ascii_lowercase();
        let is_start_of = |stream| match stream {
            Stream::Default => false,
            Stream::Legacy | Stream::OfThread(_) => text == b"0",
            Stream::Handle(handle) => {
                stream != call.stream && format!("{handle:#x}").as_bytes().starts_with(&text)
            }
        };
        // With its columns moved, the file was last saved by something other than the program that crashed.
        !self.stream.is_last
            || (call.action == Action::Free && log.stream_of(call.pointer) == Some(call.stream))
            || (log.streams().any(|stream| stream == call.stream) && !log.streams().any(is_start_of))
    }
}

/// A pointer or a handle. The C library prints a null one as `(nil)`.
fn address(row: &Row, column: Column) -> Result<u64, Problem> {
    if row.text(column)?.eq_ignore_ascii_case(b"(nil)") { Ok(0) } else { row.number(column) }
}
