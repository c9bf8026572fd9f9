//! Writing a trace as it happens.

use std::fmt::Write as _;
use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::Event;
use crate::limits::{MAX_ROWS, MAX_TEXT_BYTES};
use crate::write::HEADER;

/// Writes events as CSV one at a time, in constant memory. It does not check them against each other.
///
/// ```
/// use devheap_trace::{Event, Trace, TraceWriter};
///
/// let mut file = Vec::new();
/// let mut writer = TraceWriter::gzipped(&mut file)?;
/// writer.push(Event::Alloc { id: 7, size: 4096, stream: 0 })?;
/// writer.finish()?;
/// assert_eq!(Trace::read(&file[..])?.peak_live_bytes(), 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct TraceWriter<W: Write> {
    out: BufWriter<Encoder<W>>,
    line: String,
    lines_left: u64,
    bytes_left: u64,
}

impl<W: Write> TraceWriter<W> {
    /// Starts a plain file.
    pub fn plain(out: W) -> io::Result<Self> {
        Self::start(Encoder::Plain(out))
    }

    /// Starts a gzipped file. It favours speed over size, since a running program waits for it.
    pub fn gzipped(out: W) -> io::Result<Self> {
        Self::start(Encoder::Gzip(Box::new(GzEncoder::new(out, Compression::fast()))))
    }

    fn start(out: Encoder<W>) -> io::Result<Self> {
        let out = BufWriter::new(out);
        let mut writer = Self { out, line: String::new(), lines_left: MAX_ROWS, bytes_left: MAX_TEXT_BYTES };
        writer.write_line(HEADER)?;
        // A flush near its start is what tells a reader that a gzip file with no end is a recording, and not a bad copy.
        writer.flush()?;
        Ok(writer)
    }

    /// Appends an event. Once the file has as many lines or as much text as can be [read](crate::limits), this
    /// fails with [`io::ErrorKind::FileTooLarge`], and the file holds the events before.
    pub fn push(&mut self, event: Event) -> io::Result<()> {
        self.write_line(event)
    }

    /// Hands on what is buffered. [`History::read`](crate::History::read) can then read the events so far, even if the
    /// file is never finished.
    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    /// Ends the file. Dropping the writer does too, but reports no error.
    pub fn finish(self) -> io::Result<()> {
        match self.out.into_inner()? {
            Encoder::Plain(mut out) => out.flush(),
            Encoder::Gzip(gzip) => gzip.finish()?.flush(),
        }
    }

    fn write_line(&mut self, text: impl std::fmt::Display) -> io::Result<()> {
        self.line.clear();
        writeln!(self.line, "{text}").map_err(io::Error::other)?;
        let left = self.lines_left.checked_sub(1).zip(self.bytes_left.checked_sub(self.line.len() as u64));
        // A shorter line must not follow one that was refused.
        (self.lines_left, self.bytes_left) = left.unwrap_or_default();
        if left.is_none() {
            let text =
                format!("a trace has at most {MAX_ROWS} lines and {} GiB of text", MAX_TEXT_BYTES >> 30);
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, text));
        }
        self.out.write_all(self.line.as_bytes())
    }
}

#[derive(Debug)]
enum Encoder<W: Write> {
    Plain(W),
    Gzip(Box<GzEncoder<W>>),
}

impl<W: Write> Write for Encoder<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(out) => out.write(bytes),
            Self::Gzip(out) => out.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Plain(out) => out.flush(),
            Self::Gzip(out) => out.flush(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Trace;

    #[test]
    fn a_file_that_reaches_a_limit_is_refused_more_and_still_reads() {
        let alloc = |id| Event::Alloc { id, size: 1, stream: 0 };
        for (lines_left, bytes_left) in [(2, 1000), (1000, 35)] {
            let mut file = Vec::new();
            let mut writer =
                TraceWriter { lines_left, bytes_left, ..TraceWriter::gzipped(&mut file).unwrap() };
            let outcomes = [alloc(1), alloc(2), alloc(3), Event::Step].map(|event| writer.push(event));
            let too_large = Err(io::ErrorKind::FileTooLarge);
            assert_eq!(
                outcomes.map(|it| it.map_err(|error| error.kind())),
                [Ok(()), Ok(()), too_large, too_large]
            );
            drop(writer);
            assert!(Trace::read(&file[..]).unwrap().events().eq([alloc(1), alloc(2)]));
        }
    }
}
