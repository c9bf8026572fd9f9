use crate::{InvalidEvent, TraceBuilder};

/// One thing that a program did, named by the program's own ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A block is allocated.
    Alloc {
        /// Names the block until it is freed, and may then be used again.
        id: u64,
        /// The bytes requested, which may be 0.
        size: u64,
        /// The block's own stream.
        stream: u64,
    },
    /// A block is freed.
    Free {
        /// A live block.
        id: u64,
    },
    /// A block is also used on a stream other than its own.
    Record {
        /// A live block.
        id: u64,
        /// The stream that uses it.
        stream: u64,
    },
    /// An iteration ends and the device drains.
    Step,
    /// A request failed. A replay tries it, and frees it at once.
    Oom {
        /// The bytes requested.
        size: u64,
        /// Its stream.
        stream: u64,
    },
}

/// An [`Event`] in 16 bytes, with indices for ids, so that replaying it looks nothing up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Row {
    /// A block is allocated.
    Alloc {
        /// Below [`Trace::slots`], and held by no other live block.
        slot: u32,
        /// The bytes requested, which may be 0.
        size: u64,
        /// An index into [`Trace::stream_ids`].
        stream: u16,
    },
    /// A block is freed.
    Free {
        /// The slot of a live block.
        slot: u32,
    },
    /// A block is also used on a stream other than its own.
    Record {
        /// The slot of a live block.
        slot: u32,
        /// An index into [`Trace::stream_ids`].
        stream: u16,
    },
    /// An iteration ends and the device drains.
    Step,
    /// A request failed. A replay tries it, and frees it at once.
    Oom {
        /// The bytes requested.
        size: u64,
        /// An index into [`Trace::stream_ids`].
        stream: u16,
    },
}

const _: () = assert!(size_of::<Row>() == 16);

/// A valid sequence of events.
#[derive(Clone, Debug)]
pub struct Trace {
    pub(crate) rows: Vec<Row>,
    pub(crate) alloc_ids: Vec<u64>,
    pub(crate) stream_ids: Vec<u64>,
    pub(crate) slots: u32,
    pub(crate) steps: u64,
    pub(crate) ooms: u64,
    pub(crate) peak_live_bytes: u64,
    pub(crate) lines: LineMap,
}

impl Trace {
    /// Checks the events and makes a trace of them.
    pub fn from_events(events: impl IntoIterator<Item = Event>) -> Result<Self, InvalidEvent> {
        let mut builder = TraceBuilder::new();
        events.into_iter().try_for_each(|event| builder.push(event))?;
        Ok(builder.finish())
    }

    /// The rows, in order.
    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// The events that the rows were made from, in order.
    pub fn events(&self) -> impl Iterator<Item = Event> {
        let mut id_in_slot = vec![0; self.slots()];
        let mut allocs = 0;
        self.rows.iter().map(move |&row| match row {
            Row::Alloc { slot, size, stream } => {
                let id = self.alloc_ids[allocs];
                allocs += 1;
                id_in_slot[slot as usize] = id;
                Event::Alloc { id, size, stream: self.stream_ids[usize::from(stream)] }
            }
            Row::Free { slot } => Event::Free { id: id_in_slot[slot as usize] },
            Row::Record { slot, stream } => {
                Event::Record { id: id_in_slot[slot as usize], stream: self.stream_ids[usize::from(stream)] }
            }
            Row::Step => Event::Step,
            Row::Oom { size, stream } => Event::Oom { size, stream: self.stream_ids[usize::from(stream)] },
        })
    }

    /// The id of each `alloc` row, in order.
    pub fn alloc_ids(&self) -> &[u64] {
        &self.alloc_ids
    }

    /// The id of each stream: 0 first, used or not, then the others in order of first use.
    pub fn stream_ids(&self) -> &[u64] {
        &self.stream_ids
    }

    /// How many slots the rows use: the most blocks that are live at one time.
    pub fn slots(&self) -> usize {
        self.slots as usize
    }

    /// How many `alloc`, `free` and `record` rows there are.
    pub fn ops(&self) -> u64 {
        self.rows.len() as u64 - self.steps - self.ooms
    }

    /// How many `step` rows there are.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// How many `oom` rows there are.
    pub fn ooms(&self) -> u64 {
        self.ooms
    }

    /// The largest sum of the sizes of blocks that are live at one time. Requests that failed are not among them.
    pub fn peak_live_bytes(&self) -> u64 {
        self.peak_live_bytes
    }

    /// The line of the file, counted from 1, that a row was read from. A trace made in code has none.
    pub fn line_of(&self, row: usize) -> Option<u64> {
        self.lines.line_of(row).filter(|_| row < self.rows.len())
    }

    /// Divides every size by `divisor`, rounding up so that no block becomes empty.
    pub fn scale_down(&mut self, divisor: std::num::NonZeroU64) {
        let mut size_in_slot = vec![0; self.slots()];
        let mut live_bytes = 0;
        self.peak_live_bytes = 0;
        for row in &mut self.rows {
            match row {
                Row::Alloc { slot, size, .. } => {
                    *size = size.div_ceil(divisor.get());
                    size_in_slot[*slot as usize] = *size;
                    live_bytes += *size;
                    self.peak_live_bytes = self.peak_live_bytes.max(live_bytes);
                }
                Row::Free { slot } => live_bytes -= size_in_slot[*slot as usize],
                Row::Oom { size, .. } => *size = size.div_ceil(divisor.get()),
                Row::Record { .. } | Row::Step => {}
            }
        }
    }
}

/// Finds a row's line from the few rows that do not directly follow the row before them.
#[derive(Clone, Debug, Default)]
pub(crate) struct LineMap(Vec<(usize, u64)>);

impl LineMap {
    /// Rows are noted in order.
    pub(crate) fn note(&mut self, row: usize, line: u64) {
        if self.0.last().is_none_or(|&(known, its_line)| its_line + (row - known) as u64 != line) {
            self.0.push((row, line));
        }
    }

    fn line_of(&self, row: usize) -> Option<u64> {
        let after = self.0.partition_point(|&(known, _)| known <= row);
        let (known, line) = self.0[after.checked_sub(1)?];
        line.checked_add((row - known) as u64)
    }
}
