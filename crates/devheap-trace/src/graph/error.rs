use std::io;

use serde_json::Number;

use crate::error::Excerpt;
use crate::limits::{MAX_GRAPH_BYTES, MAX_GRAPH_TEXT_BYTES, MAX_OP_MICROS};

/// Why a file is not an op graph, and where. Its text is one line, and safe to print on a terminal.
#[derive(Debug, thiserror::Error)]
#[error("{}{problem}", place.as_ref().map_or(String::new(), |place| format!("{place}: ")))]
pub struct GraphError {
    place: Option<String>,
    problem: Problem,
}

impl From<Problem> for GraphError {
    fn from(problem: Problem) -> Self {
        Self { place: None, problem }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("cannot read the file: {0}")]
    Io(io::Error),
    #[error("the file is past the limit of {} MiB of text", MAX_GRAPH_TEXT_BYTES >> 20)]
    TooMuchText,
    #[error("expected a JSON object with `tensors` and `ops`, found {0}")]
    NotAnObject(Excerpt),
    #[error("unknown version {0}; this devheap reads version 1")]
    UnknownVersion(String),
    #[error("{0}")]
    Json(String),
    #[error("the graph has no ops")]
    NoOps,
    #[error("repeated id {id}: tensors[{first}] has it too")]
    RepeatedId { id: u64, first: usize },
    #[error("unknown kind {0}; expected parameter, state, input, temporary or output")]
    UnknownKind(Excerpt),
    #[error("{0} {1} is negative")]
    Negative(&'static str, Number),
    #[error("size {0} is not a whole number")]
    FractionalSize(Number),
    #[error("size {0} takes the sum of sizes past the limit of {limit} EiB", limit = MAX_GRAPH_BYTES >> 60)]
    TooManyBytes(Number),
    #[error("micros {0} is past the limit of {MAX_OP_MICROS} for one op")]
    TooLong(Number),
    #[error("unknown tensor {0}: no entry of `tensors` has this id")]
    UnknownTensor(u64),
    #[error("tensor {0} is read before any op writes it, and is not a parameter, state or input")]
    ReadBeforeWritten(u64),
}

impl Problem {
    pub(super) fn at(self, place: String) -> GraphError {
        GraphError { place: Some(place), problem: self }
    }
}
