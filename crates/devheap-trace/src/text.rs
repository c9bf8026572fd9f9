//! From a file's bytes to its text, for every format.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::error::Problem;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// How deflate ends a flush: with the length of an empty stored block, and its complement.
const FLUSH_MARK: [u8; 4] = [0, 0, 0xff, 0xff];

/// How much of a gzip file is searched for that. A recording is flushed at its header.
const FIRST_FLUSH_BYTES: usize = 64 << 10;

/// The file as UTF-8, decompressed and without a byte-order mark.
pub(crate) fn text_of<'a>(file: impl Read + 'a) -> io::Result<impl BufRead + 'a> {
    Ok(BufReader::new(decoded(decompressed(file)?)))
}

pub(crate) fn decompressed<'a>(file: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (start, file) = peek(file, GZIP_MAGIC.len())?;
    if start != GZIP_MAGIC {
        return Ok(Box::new(file));
    }
    let (start, file) = peek(file, FIRST_FLUSH_BYTES)?;
    let is_flushed = start.windows(FLUSH_MARK.len()).any(|bytes| bytes == FLUSH_MARK);
    Ok(Box::new(Gunzip { decoder: MultiGzDecoder::new(file), is_flushed, is_cut: false }))
}

pub(crate) fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Up to `len` bytes from the start of a file that may be a pipe, and the whole file again.
pub(crate) fn peek(mut file: impl Read, len: usize) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    match file.by_ref().take(len as u64).read_to_end(&mut start) {
        // The reader meets this again, once it has had the bytes before it.
        Err(error)
            if matches!(error.get_ref().and_then(|it| it.downcast_ref()), Some(Problem::Unfinished)) => {}
        outcome => _ = outcome?,
    }
    Ok((start.clone(), Cursor::new(start).chain(file)))
}

/// Says in plain words what is wrong with a gzip file.
struct Gunzip<R> {
    decoder: MultiGzDecoder<R>,
    /// Whether the file was flushed as it grew, as a recording is. If that has no end, its writer was probably killed,
    /// and there is no better copy to ask for.
    is_flushed: bool,
    is_cut: bool,
}

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if !self.is_cut {
            match self.decoder.read(out) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => self.is_cut = true,
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                    return Err(io::Error::other(format!("its gzip data is damaged ({error})")));
                }
                outcome => return outcome,
            }
        }
        Err(if self.is_flushed {
            io::Error::other(Problem::Unfinished)
        } else {
            io::Error::other("its gzip data is cut short")
        })
    }
}
