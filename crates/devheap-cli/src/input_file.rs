use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use devheap_trace::History;
use devheap_trace::limits::MAX_TEXT_BYTES;

use crate::status::{Failure, Result};
use crate::terminal;

/// Reads a trace, one device of a snapshot, or an RMM log.
pub(crate) fn history(path: &Path, device: Option<usize>) -> Result<History> {
    read(path, MAX_TEXT_BYTES, |file| History::read(file, device))
}

/// Parses a file of at most `limit` bytes, or standard input for `-`. An error names the file.
pub(crate) fn read<T, E: Display>(
    path: &Path,
    limit: u64,
    parse: impl FnOnce(&mut dyn Read) -> Result<T, E>,
) -> Result<T> {
    if is_standard_input(path) {
        return parse(&mut io::stdin().lock()).map_err(|error| Failure::in_file(path, error));
    }
    let file = File::open(path).map_err(|error| Failure::in_file(path, error))?;
    let len = file.metadata().map_err(|error| Failure::in_file(path, error))?.len();
    if len > limit {
        let limit = terminal::size(limit);
        return Err(Failure::in_file(path, format_args!("the file is past the limit of {limit}")));
    }
    parse(&mut terminal::progress("Reading", len).wrap_read(file))
        .map_err(|error| Failure::in_file(path, error))
}

/// Describes the file that [`read`] would read.
pub(crate) fn metadata(path: &Path) -> io::Result<Metadata> {
    if is_standard_input(path) {
        File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()
    } else {
        fs::metadata(path)
    }
}

fn is_standard_input(path: &Path) -> bool {
    path == Path::new("-")
}
