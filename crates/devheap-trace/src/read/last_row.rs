//! Telling whether a trace's last row, if it has no line ending and cannot be read, was cut short.
//!
//! A row that can be read is always kept, since many programs save a file with no last ending. If a number in it was
//! cut, it frees the wrong block or names the wrong stream, which as the last event changes no peak of live bytes.

use super::trace::ACTIONS;
use crate::table::Row;

/// How many cells devheap writes in every row.
const WIDTH: usize = 4;

/// Whether the row stops before its end, in a file that devheap may have written, and has no other fault.
pub(super) fn is_cut(row: &Row) -> bool {
    !row.is_ended
        && match Vec::from_iter(row.cells())[..] {
            [word] => ACTIONS.iter().any(|(action, _)| action.as_bytes().starts_with(word)),
            [word, ref numbers @ ..] => {
                ACTIONS.iter().any(|(action, _)| action.as_bytes() == word)
                    && numbers.iter().all(|number| number.iter().all(u8::is_ascii_digit))
                    && numbers.get(WIDTH - 2).is_none_or(|stream| stream.is_empty())
                    && (word != b"free" || row.width() < WIDTH - 1)
            }
            [] => false,
        }
}
