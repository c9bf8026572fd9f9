//! Python's pickles of plain data, protocols 2 to 5.
//!
//! A pickle is a program for a stack machine. This machine has only the instructions that build data, so nothing
//! can be run or imported. It is written here because `serde-pickle` copies a value wherever the pickle refers
//! to it again, and a snapshot is mostly such references.
//!
//! Values live in flat tables and name each other by [`Id`]. A shared value is thus stored once, a cycle is
//! harmless, and neither loading nor dropping recurses.

mod input;
mod machine;
mod opcode;
mod values;

use std::io::{self, Read};

use crate::error::Excerpt;
use crate::limits::{
    MAX_SNAPSHOT_BYTES, MAX_SNAPSHOT_DEPTH, MAX_SNAPSHOT_EVENTS, MAX_SNAPSHOT_GROWTH,
    MAX_SNAPSHOT_STRING_BYTES, SPARE_SNAPSHOT_OPCODES,
};

pub(crate) use values::{Id, Value, Values};

/// Why a pickle was not loaded. Its text is one line, and safe to print on a terminal.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("cannot read the file: {0}")]
    Io(io::Error),
    #[error("the pickle is cut short after {0} bytes; copy or dump it again")]
    CutShort(u64),
    #[error("the pickle is damaged at byte {at}: {flaw}")]
    Damaged { at: u64, flaw: Flaw },
    #[error("pickle protocol {0} is unknown; protocols 2 to 5 are read")]
    UnknownProtocol(u8),
    #[error("refused: the pickle asks to import {0}, but a snapshot is plain data; nothing was run")]
    AsksToImport(Excerpt),
    #[error("refused: the pickle asks to {0}, but a snapshot is plain data; nothing was run")]
    AsksTo(&'static str),
    #[error("the pickle is past the limit of {} GiB, after decompression; record less, with max_entries", MAX_SNAPSHOT_BYTES >> 30)]
    TooLarge,
    #[error(
        "the pickle's values are past the limit of {MAX_SNAPSHOT_GROWTH} times its size in memory, as no snapshot's are"
    )]
    TooManyValues,
    #[error("the pickle is past the limit of {SPARE_SNAPSHOT_OPCODES} instructions that build nothing")]
    TooManyOpcodes,
    #[error("a list in the pickle is past the limit of {MAX_SNAPSHOT_EVENTS} events or other items")]
    TooManyItems,
    #[error("the pickle's nesting is past the limit of {MAX_SNAPSHOT_DEPTH} levels")]
    TooDeep,
    #[error(
        "a string of {0} bytes is past the limit of {limit} MiB, or the pickle is damaged",
        limit = MAX_SNAPSHOT_STRING_BYTES >> 20
    )]
    StringTooLong(u64),
}

/// What no pickler writes.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Flaw {
    #[error("{0:#04x} is not an opcode of protocols 2 to 5")]
    UnknownOpcode(u8),
    #[error("an opcode lacks the values that it works on")]
    MissingValue,
    #[error("an opcode closes a group of values that was never opened")]
    MissingMark,
    #[error("items are added to a value that cannot hold them")]
    WrongContainer,
    #[error("a key has no value")]
    LoneKey,
    #[error("memo entry {0} is used but was never stored")]
    UnknownMemo(usize),
    #[error("memo entry {0} lies far past the number of values")]
    StrayMemo(usize),
}

/// Loads the first pickle in `bytes`, and gives its values and the outermost of them.
pub(crate) fn load(bytes: impl Read) -> Result<(Values, Id), Problem> {
    machine::Machine::new(bytes).run()
}
