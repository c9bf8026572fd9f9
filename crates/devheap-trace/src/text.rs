//! From a file's bytes to its text, for every format.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// The file as UTF-8, decompressed and without a byte-order mark.
pub(crate) fn text_of<'a>(file: impl Read + 'a) -> io::Result<impl BufRead + 'a> {
    Ok(BufReader::new(decoded(decompressed(file)?)))
}

pub(crate) fn decompressed<'a>(file: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (start, file) = peek(file, GZIP_MAGIC.len())?;
    Ok(if start == GZIP_MAGIC { Box::new(Gunzip(MultiGzDecoder::new(file))) } else { Box::new(file) })
}

pub(crate) fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Up to `len` bytes from the start of a file that may be a pipe, and the whole file again.
pub(crate) fn peek(mut file: impl Read, len: usize) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    file.by_ref().take(len as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(file)))
}

/// Says in plain words what is wrong with a gzip file.
struct Gunzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("its gzip data is cut short"),
            io::ErrorKind::InvalidInput => io::Error::other(format!("its gzip data is damaged ({error})")),
            _ => error,
        })
    }
}
