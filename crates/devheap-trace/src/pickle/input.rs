//! A pickle's bytes, counted against the limit.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Take};

use super::Problem;
use crate::limits::{MAX_SNAPSHOT_BYTES, MAX_SNAPSHOT_STRING_BYTES};

pub(super) struct Input<R> {
    bytes: BufReader<Take<R>>,
}

impl<R: Read> Input<R> {
    pub(super) fn new(bytes: R) -> Self {
        Self { bytes: BufReader::with_capacity(64 << 10, bytes.take(MAX_SNAPSHOT_BYTES)) }
    }

    /// How many bytes have been consumed.
    pub(super) fn position(&self) -> u64 {
        self.fetched() - self.bytes.buffer().len() as u64
    }

    /// The next bytes, as far as they are at hand.
    #[inline]
    pub(super) fn buffered(&self) -> &[u8] {
        self.bytes.buffer()
    }

    /// Steps over some of the [`buffered`](Self::buffered) bytes.
    #[inline]
    pub(super) fn skip(&mut self, len: usize) {
        self.bytes.consume(len);
    }

    #[inline(always)]
    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        let Some(&array) = self.buffered().first_chunk() else { return self.array_across_refill() };
        self.skip(N);
        Ok(array)
    }

    /// A little-endian number of `N` bytes.
    #[inline]
    pub(super) fn unsigned<const N: usize>(&mut self) -> Result<u64, Problem> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(&self.array::<N>()?);
        Ok(u64::from_le_bytes(wide))
    }

    /// Gives `read` the bytes that follow a length of `N` bytes.
    #[inline]
    pub(super) fn counted<const N: usize, T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T, Problem> {
        let len = self.unsigned::<N>()?;
        if len > MAX_SNAPSHOT_STRING_BYTES {
            return Err(Problem::StringTooLong(len));
        }
        if let Some(bytes) = self.buffered().get(..len as usize) {
            let value = read(bytes);
            self.skip(len as usize);
            return Ok(value);
        }
        let mut bytes = vec![0; len as usize];
        self.bytes.read_exact(&mut bytes).map_err(|error| self.explain(error))?;
        Ok(read(&bytes))
    }

    /// As much of a line as a message can show.
    pub(super) fn start_of_line(&mut self) -> Result<Vec<u8>, Problem> {
        let mut line = Vec::new();
        self.bytes.by_ref().take(256).read_until(b'\n', &mut line).map_err(|error| self.explain(error))?;
        line.pop_if(|last| *last == b'\n');
        Ok(line)
    }

    /// Reads on to the end, because that is where gzip finds out that a file is damaged.
    pub(super) fn finish(mut self) -> Result<(), Problem> {
        io::copy(&mut self.bytes, &mut io::sink()).map(drop).map_err(|error| self.explain(error))
    }

    #[cold]
    fn array_across_refill<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        let mut array = [0; N];
        self.bytes.read_exact(&mut array).map_err(|error| self.explain(error))?;
        Ok(array)
    }

    fn fetched(&self) -> u64 {
        MAX_SNAPSHOT_BYTES - self.bytes.get_ref().limit()
    }

    #[cold]
    fn explain(&self, error: io::Error) -> Problem {
        match (error.kind(), self.fetched()) {
            (ErrorKind::UnexpectedEof, MAX_SNAPSHOT_BYTES) => Problem::TooLarge,
            (ErrorKind::UnexpectedEof, fetched) => Problem::CutShort(fetched),
            _ => Problem::Io(error),
        }
    }
}
