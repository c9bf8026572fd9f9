use std::collections::HashMap;

use crate::limits::{MAX_ROWS, MAX_STREAMS};
use crate::trace::LineMap;
use crate::{Event, InvalidEvent, Row, Trace};

/// Makes a [`Trace`] one event at a time, and checks each against those before it.
#[derive(Clone, Debug)]
pub struct TraceBuilder {
    trace: Trace,
    live: HashMap<u64, LiveBlock>,
    live_bytes: u64,
    spare_slots: Vec<u32>,
    stream_indices: HashMap<u64, u16>,
}

#[derive(Clone, Copy, Debug)]
struct LiveBlock {
    slot: u32,
    size: u64,
}

impl TraceBuilder {
    /// Starts an empty trace.
    pub fn new() -> Self {
        Self {
            trace: Trace {
                rows: Vec::new(),
                alloc_ids: Vec::new(),
                stream_ids: vec![0],
                slots: 0,
                steps: 0,
                ooms: 0,
                peak_live_bytes: 0,
                lines: LineMap::default(),
            },
            live: HashMap::new(),
            live_bytes: 0,
            spare_slots: Vec::new(),
            stream_indices: HashMap::new(),
        }
    }

    /// Appends an event. One that is refused changes nothing.
    pub fn push(&mut self, event: Event) -> Result<(), InvalidEvent> {
        if self.trace.rows.len() as u64 == MAX_ROWS {
            return Err(InvalidEvent::TooManyRows);
        }
        let row = match event {
            Event::Alloc { id, size, stream } => self.alloc(id, size, stream)?,
            Event::Free { id } => {
                let block = self.live.remove(&id).ok_or(InvalidEvent::UnknownId(id))?;
                self.live_bytes -= block.size;
                self.spare_slots.push(block.slot);
                Row::Free { slot: block.slot }
            }
            Event::Record { id, stream } => {
                let slot = self.live.get(&id).ok_or(InvalidEvent::UnknownId(id))?.slot;
                Row::Record { slot, stream: self.stream_index(stream)? }
            }
            Event::Oom { size, stream } => {
                let stream = self.stream_index(stream)?;
                self.trace.ooms += 1;
                Row::Oom { size, stream }
            }
            Event::Step => {
                self.trace.steps += 1;
                Row::Step
            }
        };
        self.trace.rows.push(row);
        Ok(())
    }

    /// The trace so far. Blocks need not have been freed.
    pub fn finish(self) -> Trace {
        self.trace
    }

    pub(crate) fn push_from_line(&mut self, event: Event, line: u64) -> Result<(), InvalidEvent> {
        self.push(event)?;
        self.trace.lines.note(self.trace.rows.len() - 1, line);
        Ok(())
    }

    fn alloc(&mut self, id: u64, size: u64, stream: u64) -> Result<Row, InvalidEvent> {
        if self.live.contains_key(&id) {
            return Err(InvalidEvent::RepeatedId(id));
        }
        let live_bytes = self.live_bytes.checked_add(size).ok_or(InvalidEvent::LiveBytesOverflow(size))?;
        let stream = self.stream_index(stream)?;
        let slot = self.spare_slots.pop().unwrap_or_else(|| {
            self.trace.slots += 1;
            self.trace.slots - 1
        });
        self.live.insert(id, LiveBlock { slot, size });
        self.live_bytes = live_bytes;
        self.trace.peak_live_bytes = self.trace.peak_live_bytes.max(live_bytes);
        self.trace.alloc_ids.push(id);
        Ok(Row::Alloc { slot, size, stream })
    }

    fn stream_index(&mut self, id: u64) -> Result<u16, InvalidEvent> {
        if id == 0 {
            return Ok(0);
        }
        if let Some(&index) = self.stream_indices.get(&id) {
            return Ok(index);
        }
        if self.trace.stream_ids.len() == MAX_STREAMS {
            return Err(InvalidEvent::TooManyStreams(id));
        }
        let index = self.trace.stream_ids.len() as u16;
        self.trace.stream_ids.push(id);
        self.stream_indices.insert(id, index);
        Ok(index)
    }
}

impl Default for TraceBuilder {
    fn default() -> Self {
        Self::new()
    }
}
