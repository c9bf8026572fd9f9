//! PyTorch's memory snapshots.

use std::io::BufRead;

use crate::History;

/// Why a file is not a snapshot. Its text is one line, and safe to print on a terminal.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("PyTorch snapshots cannot be read yet")]
    Unsupported,
}

/// Reads `device`, or else the busiest, from a pickle that is already decompressed.
pub(crate) fn read(_bytes: impl BufRead, _device: Option<usize>) -> Result<History, Problem> {
    Err(Problem::Unsupported)
}
