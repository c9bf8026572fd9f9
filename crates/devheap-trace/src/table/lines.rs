use std::io::{self, BufRead, Read};

use crate::error::Problem;
use crate::limits::{MAX_ROW_BYTES, MAX_ROWS, MAX_TEXT_BYTES};

/// Hands out text no further than the end of the next line, and enforces the limits on it.
///
/// A parser above it therefore never reads ahead, and the line that it is on is known exactly. The
/// csv crate's own positions are off after an empty line or a CRLF.
pub(super) struct Lines<R> {
    text: R,
    bytes: u64,
    ended_lines: u64,
    last_byte: u8,
    at_end: bool,
    lacked_last_ending: bool,
    /// The line on which the current row began, once it has.
    row_line: Option<u64>,
    row_bytes: usize,
}

fn ends_line(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl<R: BufRead> Lines<R> {
    pub(super) fn new(text: R) -> Self {
        Self {
            text,
            bytes: 0,
            ended_lines: 0,
            last_byte: b'\n',
            at_end: false,
            lacked_last_ending: false,
            row_line: None,
            row_bytes: 0,
        }
    }

    /// Says that the next text begins a row.
    pub(super) fn start_row(&mut self) {
        self.row_line = None;
        self.row_bytes = 0;
    }

    /// The line on which the current row began, or else the line that is being read.
    pub(super) fn row_line(&self) -> u64 {
        self.row_line.unwrap_or(self.ended_lines + 1)
    }

    /// Whether the current row went on past a line's end and never closed, as an open quote does.
    pub(super) fn row_ran_off_the_end(&self) -> bool {
        self.at_end
    }

    /// Whether the text has stopped in the middle of a line.
    pub(super) fn lacked_last_ending(&self) -> bool {
        self.lacked_last_ending
    }

    /// The next line that is not empty, without its ending.
    pub(super) fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.start_row();
        let mut line = Vec::new();
        let mut piece = [0; 256];
        loop {
            let len = self.read(&mut piece)?;
            line.extend(piece[..len].iter().filter(|&&byte| !ends_line(byte)));
            if len == 0 {
                return Ok(None);
            }
            if ends_line(self.last_byte) && !line.is_empty() {
                return Ok(Some(line));
            }
        }
    }

    fn count(&mut self, piece: &[u8]) -> Result<(), Problem> {
        let (first, last) = (piece[0], piece[piece.len() - 1]);
        if !ends_line(first) {
            self.row_line.get_or_insert(self.ended_lines + 1);
        }
        if self.row_line.is_some() {
            self.row_bytes += piece.len();
        }
        let rest_of_crlf = first == b'\n' && self.last_byte == b'\r';
        if self.ended_lines == MAX_ROWS && !rest_of_crlf {
            return Err(Problem::TooManyLines);
        }
        self.ended_lines += u64::from(ends_line(last) && !rest_of_crlf);
        self.bytes += piece.len() as u64;
        self.last_byte = last;

        if self.row_bytes > MAX_ROW_BYTES {
            Err(Problem::RowTooLong)
        } else if self.bytes > MAX_TEXT_BYTES {
            Err(Problem::TooMuchText)
        } else {
            Ok(())
        }
    }
}

impl<R: BufRead> Read for Lines<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if out.is_empty() {
            return Ok(0);
        }
        let ready = self.text.fill_buf()?;
        let len = if !ready.is_empty() {
            let ready = &ready[..ready.len().min(out.len())];
            let len = ready.iter().position(|&byte| ends_line(byte)).map_or(ready.len(), |end| end + 1);
            out[..len].copy_from_slice(&ready[..len]);
            self.text.consume(len);
            len
        } else if !ends_line(self.last_byte) {
            // With the last line ended too, only a row with an open quote reads as far as the end.
            out[0] = b'\n';
            self.lacked_last_ending = true;
            1
        } else {
            self.at_end = true;
            return Ok(0);
        };
        self.count(&out[..len]).map_err(io::Error::other)?;
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem_after(text: &str, bytes: u64, ended_lines: u64) -> Option<Problem> {
        let mut lines = Lines { bytes, ended_lines, ..Lines::new(text.as_bytes()) };
        io::copy(&mut lines, &mut io::sink()).err().map(Problem::from)
    }

    #[test]
    fn text_is_read_up_to_its_limit_and_no_further() {
        assert!(problem_after("step\n", MAX_TEXT_BYTES - 5, 0).is_none());
        assert!(matches!(problem_after("step\n", MAX_TEXT_BYTES - 4, 0), Some(Problem::TooMuchText)));
    }

    #[test]
    fn empty_lines_count_towards_the_limit_on_lines() {
        assert!(problem_after("\r\n\n", 0, MAX_ROWS - 2).is_none());
        assert!(matches!(problem_after("\r\n\n\n", 0, MAX_ROWS - 2), Some(Problem::TooManyLines)));
    }
}
