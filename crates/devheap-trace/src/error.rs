use std::{fmt, io};

use crate::limits::{MAX_ROW_BYTES, MAX_ROWS, MAX_STREAMS, MAX_TEXT_BYTES};
use crate::read::Foreign;
use crate::{buffers, snapshot, timeline};

/// Why an event cannot follow those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidEvent {
    /// No live block has this id.
    #[error("unknown id {0}: it was never allocated, or is already freed")]
    UnknownId(u64),
    /// A live block has this id already.
    #[error("repeated id {0}: it is allocated again while it is live")]
    RepeatedId(u64),
    /// With a block of this size, the live sizes no longer add up in 64 bits.
    #[error("size {0} makes the sum of live sizes overflow 64 bits")]
    LiveBytesOverflow(u64),
    /// This stream is one more than [`MAX_STREAMS`].
    #[error("stream {0} is past the limit of {MAX_STREAMS} streams")]
    TooManyStreams(u64),
    /// The trace holds [`MAX_ROWS`] already.
    #[error("the trace is past the limit of {MAX_ROWS} rows")]
    TooManyRows,
}

/// Why a file cannot be read. Its text is one line, and safe to print on a terminal.
#[derive(Debug, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct ReadError {
    line: Option<u64>,
    problem: Problem,
}

impl ReadError {
    /// The line at fault, counted from 1. There is none if the file is not text, or is at fault as a whole.
    pub fn line(&self) -> Option<u64> {
        self.line
    }

    pub(crate) fn problem(&self) -> &Problem {
        &self.problem
    }

    pub(crate) fn new(problem: impl Into<Problem>) -> Self {
        Self { line: None, problem: problem.into() }
    }

    pub(crate) fn at(line: u64, problem: impl Into<Problem>) -> Self {
        Self { line: Some(line), problem: problem.into() }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("cannot read the file: {0}")]
    Io(io::Error),
    #[error("its gzip data is cut short")]
    Unfinished,
    #[error("the file is past the limit of {MAX_ROWS} lines")]
    TooManyLines,
    #[error("the file is past the limit of {} GiB of text", MAX_TEXT_BYTES >> 30)]
    TooMuchText,
    #[error(
        "the row is past the limit of {} KiB: a quote is left open, or this is not CSV",
        MAX_ROW_BYTES >> 10
    )]
    RowTooLong,
    #[error("a quote is left open, so the lines below are part of this row")]
    OpenQuote,
    #[error("the file is empty")]
    Empty,
    #[error(transparent)]
    Foreign(#[from] Foreign),
    #[error("there is no device {device}: {noun} holds one device, which counts as 0")]
    NoSuchDevice { device: usize, noun: &'static str },
    #[error("unknown version {0}; this devheap reads version 1")]
    UnknownVersion(Excerpt),
    #[error("expected the header of {expected}, found {found}")]
    NoHeader { expected: String, found: Excerpt },
    #[error("the header has no `{column}` column; {noun} has `{header}`")]
    MissingColumn { column: &'static str, noun: &'static str, header: &'static str },
    #[error("the header is repeated; if files were joined here, read each alone")]
    RepeatedHeader,
    #[error("the header has two `{0}` columns; rename or remove one")]
    RepeatedColumn(&'static str),
    #[error("the header has both `{0}` and `{1}`, which are names for one column; rename or remove one")]
    RivalColumns(&'static str, &'static str),
    #[error(
        "{0} lies past the header's last column; name its column, or take the separator out of the number"
    )]
    StrayCell(Excerpt),
    #[error("unknown action {found}; expected {expected}")]
    UnknownAction { found: Excerpt, expected: &'static str },
    #[error("the {0} is missing")]
    MissingCell(&'static str),
    #[error("{column} {text} {flaw}")]
    BadNumber { column: &'static str, text: Excerpt, flaw: NumberFlaw },
    #[error(transparent)]
    Invalid(#[from] InvalidEvent),
    #[error(transparent)]
    Snapshot(#[from] snapshot::Problem),
    #[error(transparent)]
    Timeline(#[from] timeline::Flaw),
    #[error(transparent)]
    Buffers(#[from] buffers::Flaw),
}

impl From<io::Error> for Problem {
    /// A limit that is met inside a reader comes out of it wrapped as an I/O error.
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

impl From<csv::Error> for Problem {
    fn from(error: csv::Error) -> Self {
        match error.into_kind() {
            csv::ErrorKind::Io(error) => error.into(),
            other => Self::Io(io::Error::other(format!("{other:?}"))),
        }
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum NumberFlaw {
    #[error("is negative")]
    Negative,
    #[error("overflows 64 bits")]
    Overflows,
    #[error("has an exponent that leaves a fraction or hides digits; write it in full")]
    Exponent,
    #[error("has a separator that may mark thousands or a fraction; write plain digits")]
    Separator,
    #[error("is not a whole number; write plain digits")]
    NotANumber,
}

/// The start of some text from a file, which prints quoted and escaped.
#[derive(Clone, Debug)]
pub(crate) struct Excerpt(String);

impl Excerpt {
    const MAX_CHARS: usize = 48;

    pub(crate) fn new(text: &[u8]) -> Self {
        let text = String::from_utf8_lossy(text);
        let mut rest = text.chars();
        let mut start: String = rest.by_ref().take(Self::MAX_CHARS).collect();
        if rest.next().is_some() {
            start.push_str("...");
        }
        Self(start)
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
