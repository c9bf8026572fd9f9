//! A history's rows, each with what else the job did at that point. Only a snapshot knows of anything else.

use devheap_trace::{Call, History, Row};

#[derive(Clone, Copy)]
pub(crate) struct RowInJob<'a> {
    pub(crate) index: usize,
    pub(crate) row: Row,
    /// The private pool of the capture that the row is in.
    pub(crate) pool: Option<u32>,
    calls: &'a [(usize, Call)],
}

impl RowInJob<'_> {
    /// The calls that come just before the row.
    pub(crate) fn calls(&self) -> impl Iterator<Item = Call> {
        self.calls.iter().map(|&(_, call)| call)
    }
}

pub(crate) fn rows(history: &History) -> impl Iterator<Item = RowInJob<'_>> {
    let mut later = history.recorded.as_ref().map_or(&[][..], |recorded| &recorded.calls);
    let mut capture = None;
    history.trace.rows().iter().enumerate().map(move |(index, &row)| {
        let calls;
        (calls, later) = later.split_at(later.iter().take_while(|&&(row, _)| row == index).count());
        for &(_, call) in calls {
            if let Call::Capture { pool, until } = call {
                capture = Some((pool, until));
            }
        }
        let pool = capture.and_then(|(pool, until)| (index < until).then_some(pool));
        RowInJob { index, row, pool, calls }
    })
}
