use std::fmt;
use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::{Event, Trace};

pub(crate) const HEADER: &str = "action,id,size,stream";

impl Trace {
    /// Writes the trace as CSV, with its own ids.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        writeln!(out, "{HEADER}")?;
        self.events().try_for_each(|event| writeln!(out, "{event}"))?;
        out.flush()
    }

    /// Writes the trace as gzipped CSV.
    pub fn write_gzipped(&self, out: impl Write) -> io::Result<()> {
        let mut gzip = GzEncoder::new(out, Compression::default());
        self.write(&mut gzip)?;
        gzip.finish()?.flush()
    }
}

/// The event as a line of a file.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Alloc { id, size, stream } => write!(f, "alloc,{id},{size},{stream}"),
            Self::Free { id } => write!(f, "free,{id},,"),
            Self::Record { id, stream } => write!(f, "record,{id},,{stream}"),
            Self::Oom { size, stream } => write!(f, "oom,,{size},{stream}"),
            Self::Step => f.write_str("step,,,"),
        }
    }
}
