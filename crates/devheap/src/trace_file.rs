//! Recording a running heap to a file that `devheap replay` reads.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use devheap_alloc::{Error, Event, Heap, Recording, Sink};
use devheap_trace::destination::Destination;
use devheap_trace::{self as trace, TraceWriter};

/// Starts recording the heap to a trace file, which is gzipped if its name ends in `.gz`.
///
/// ```
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("step.csv");
/// let heap = devheap::open("host")?;
/// let recording = devheap::record_to_file(&heap, &path)?;
/// drop(heap.stream()?.alloc(4096)?);
/// heap.mark_step();
/// recording.finish()?;
///
/// assert!(std::fs::read_to_string(&path)?.contains(",4096,0\nfree,"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn record_to_file(heap: &Heap, path: impl AsRef<Path>) -> Result<Recording, RecordError> {
    let path = path.as_ref();
    let file = TraceFile::create(path).map_err(|reason| RecordError::File { path: path.into(), reason })?;
    Ok(heap.record(file)?)
}

/// Why a recording did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// The file cannot be opened for writing.
    #[error("cannot write the trace {path:?}: {reason}")]
    File {
        /// The file.
        path: PathBuf,
        /// What the operating system said.
        reason: io::Error,
    },
    /// The heap refused.
    #[error(transparent)]
    Heap(#[from] Error),
}

/// A [`Sink`] that streams to a trace file, in constant memory. If the process is killed, the file reads up to the last
/// batch of events that was written, gzipped or not.
#[derive(Debug)]
pub struct TraceFile(Stage);

#[derive(Debug)]
enum Stage {
    Opened { file: File, is_gzipped: bool, should_empty: bool },
    Writing(TraceWriter<File>),
    Ended,
}

impl TraceFile {
    /// Opens or creates the file, which is gzipped if its name ends in `.gz`. What it held is replaced at the
    /// first write, so a recording that the heap refuses loses nothing. A file that the process was given open, such as
    /// `/dev/stdout`, is added to instead.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let is_gzipped = path.as_ref().extension().is_some_and(|it| it.eq_ignore_ascii_case("gz"));
        let (should_empty, file) = match Destination::of(path.as_ref())? {
            Destination::Inherited(file) => (false, file),
            Destination::Path(_) => {
                let file = File::options().write(true).create(true).truncate(false).open(path)?;
                // A pipe has nothing to replace.
                (file.metadata()?.is_file(), file)
            }
        };
        Ok(Self(Stage::Opened { file, is_gzipped, should_empty }))
    }

    /// The file has ended unless the writer is put back, so no row ever follows one that failed.
    fn take_writer(&mut self) -> io::Result<TraceWriter<File>> {
        match std::mem::replace(&mut self.0, Stage::Ended) {
            Stage::Opened { file, is_gzipped, should_empty } => {
                if should_empty {
                    file.set_len(0)?;
                }
                if is_gzipped { TraceWriter::gzipped(file) } else { TraceWriter::plain(file) }
            }
            Stage::Writing(writer) => Ok(writer),
            Stage::Ended => Err(io::Error::other("the trace file has already ended")),
        }
    }
}

impl Sink for TraceFile {
    fn write(&mut self, events: &[Event]) -> io::Result<()> {
        let mut writer = self.take_writer()?;
        events.iter().filter_map(row).try_for_each(|row| writer.push(row))?;
        // A job that is killed is often the one whose trace is wanted.
        writer.flush()?;
        self.0 = Stage::Writing(writer);
        Ok(())
    }

    fn finish(&mut self) -> io::Result<()> {
        self.take_writer()?.finish()
    }
}

/// `None` for an event that the format has no row for.
fn row(event: &Event) -> Option<trace::Event> {
    match *event {
        Event::Alloc { id, size, stream } => Some(trace::Event::Alloc { id, size, stream }),
        Event::Free { id } => Some(trace::Event::Free { id }),
        Event::Record { id, stream } => Some(trace::Event::Record { id, stream }),
        Event::Step => Some(trace::Event::Step),
        _ => None,
    }
}
