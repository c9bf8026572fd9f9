//! Telling whether a trace's last row, if it has no line ending, was cut short.
//!
//! Many programs save a file with no last ending, and such a file must read whole. But a recording whose process was
//! killed may stop anywhere, and the start of a number is a number too: `free,12` may be what is left of `free,123,,`.
//! So the row is in doubt only where the file is spelt as devheap writes it, and the rows above suggest a longer number.

use foldhash::HashSet;

use super::trace::ACTIONS;
use crate::Event;
use crate::table::Row;

/// How many cells devheap writes in every row.
const WIDTH: usize = 4;

/// What the rows so far say about a last one.
pub(super) struct RowsAbove {
    may_be_recording: bool,
    largest_id: u64,
    /// Without stream 0, which no longer number starts with.
    streams: HashSet<u64>,
}

impl RowsAbove {
    pub(super) fn new(has_usual_header: bool) -> Self {
        Self { may_be_recording: has_usual_header, largest_id: 0, streams: HashSet::default() }
    }

    pub(super) fn add(&mut self, row: &Row, event: Event) {
        self.may_be_recording &= row.width() == WIDTH;
        if let Event::Alloc { id, .. } = event {
            self.largest_id = self.largest_id.max(id);
        }
        self.streams.extend(stream_of(event).filter(|&stream| stream != 0));
    }

    /// Whether the row may be the start of a longer one. `event` is what it says, if it can be read.
    pub(super) fn suggest_cut(&self, row: &Row, event: Option<Event>) -> bool {
        if row.is_ended || !self.may_be_recording {
            return false;
        }
        match event {
            None => is_start_of_row(row),
            Some(Event::Free { id }) => row.width() == 2 && id != 0 && id <= self.largest_id / 10,
            Some(event) => stream_of(event).is_some_and(|stream| self.starts_another(stream)),
        }
    }

    /// A recording numbers its streams in order, so the one after the highest may be about to appear.
    fn starts_another(&self, stream: u64) -> bool {
        let next = self.streams.iter().max().and_then(|highest| highest.checked_add(1));
        let digits = stream.to_string();
        self.streams
            .iter()
            .chain(&next)
            .any(|&other| other != stream && other.to_string().starts_with(&digits))
    }
}

fn stream_of(event: Event) -> Option<u64> {
    match event {
        Event::Alloc { stream, .. } | Event::Record { stream, .. } | Event::Oom { stream, .. } => {
            Some(stream)
        }
        Event::Free { .. } | Event::Step => None,
    }
}

/// Whether the row stops before its last cell, and has no other fault.
fn is_start_of_row(row: &Row) -> bool {
    match Vec::from_iter(row.cells())[..] {
        [word] => ACTIONS.iter().any(|(action, _)| action.as_bytes().starts_with(word)),
        [word, ref numbers @ ..] => {
            ACTIONS.iter().any(|(action, _)| action.as_bytes() == word)
                && numbers.iter().all(|number| number.iter().all(u8::is_ascii_digit))
                && numbers.get(WIDTH - 2).is_none_or(|stream| stream.is_empty())
        }
        [] => false,
    }
}
