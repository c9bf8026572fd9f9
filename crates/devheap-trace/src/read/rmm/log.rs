//! From RMM's calls to a trace, past whatever the log has missed.

use std::collections::HashMap;

use crate::{Event, Format, History, InvalidEvent, TraceBuilder};

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) action: Action,
    pub(super) pointer: u64,
    pub(super) size: u64,
    pub(super) stream: Stream,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Allocate,
    Free,
    Fail,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Stream {
    Default,
    /// The default stream by another name.
    Legacy,
    OfThread(u64),
    Handle(u64),
}

/// The calls so far. Blocks and streams are numbered as they appear, since no handle names a thread's own stream.
#[derive(Default)]
pub(super) struct Log {
    builder: TraceBuilder,
    block_at: HashMap<u64, Block>,
    blocks: u64,
    stream_ids: HashMap<Stream, u64>,
    side_streams: u64,
    unmatched_frees: Tally,
    missing_frees: Tally,
}

#[derive(Clone, Copy)]
struct Block {
    id: u64,
    size: u64,
    stream: Stream,
}

/// The lines that have one flaw.
#[derive(Default)]
struct Tally {
    first_line: Option<u64>,
    lines: u64,
    bytes: u64,
}

impl Log {
    pub(super) fn push(&mut self, call: Call, line: u64) -> Result<(), InvalidEvent> {
        match call.action {
            // RMM hands out no memory for it, and any number of them share the null pointer.
            Action::Allocate if call.size == 0 => Ok(()),
            Action::Allocate if call.pointer != 0 => self.allocate(call, line),
            Action::Allocate | Action::Fail => {
                let stream = self.stream_id(call.stream);
                self.builder.push_from_line(Event::Oom { size: call.size, stream }, line)
            }
            Action::Free => self.free(call, line),
        }
    }

    /// Every stream in use so far.
    pub(super) fn streams(&self) -> impl Iterator<Item = Stream> {
        self.stream_ids.keys().copied()
    }

    /// The stream on which a live block was allocated.
    pub(super) fn stream_of(&self, pointer: u64) -> Option<Stream> {
        self.block_at.get(&pointer).map(|block| block.stream)
    }

    pub(super) fn finish(self) -> History {
        let trace = self.builder.finish();
        let warnings = [
            self.unmatched_frees.describe("frees a pointer that is not allocated").map(|flaw| {
                format!(
                    "{flaw} Such blocks are left out, so the true peak may be higher. \
                     Start logging before the first allocation."
                )
            }),
            self.missing_frees.describe("allocates a pointer that is not freed").map(|flaw| {
                format!(
                    "{flaw} The earlier block is taken as freed there, so the true peak may be lower. \
                     Lines are missing, or several processes wrote this log."
                )
            }),
            trace.rows().is_empty().then(|| {
                "The log holds no allocations. Check that the logging adaptor is the resource in use, \
                 and that it is flushed."
                    .to_owned()
            }),
        ];
        History {
            format: Format::RmmLog,
            trace,
            recorded: None,
            warnings: warnings.into_iter().flatten().collect(),
        }
    }

    fn allocate(&mut self, Call { pointer, size, stream, .. }: Call, line: u64) -> Result<(), InvalidEvent> {
        let id = self.blocks;
        self.blocks += 1;
        if let Some(earlier) = self.block_at.insert(pointer, Block { id, size, stream }) {
            self.missing_frees.add(line, earlier.size);
            self.builder.push_from_line(Event::Free { id: earlier.id }, line)?;
        }
        let stream = self.stream_id(stream);
        self.builder.push_from_line(Event::Alloc { id, size, stream }, line)
    }

    fn free(&mut self, call: Call, line: u64) -> Result<(), InvalidEvent> {
        let Some(Block { id, stream, .. }) = self.block_at.remove(&call.pointer) else {
            if call.pointer != 0 && call.size != 0 {
                self.unmatched_frees.add(line, call.size);
            }
            return Ok(());
        };
        // RMM orders a free after the work on the stream that it names, so that stream may be using the block.
        let (own, stream) = (self.stream_id(stream), self.stream_id(call.stream));
        if stream != own {
            self.builder.push_from_line(Event::Record { id, stream }, line)?;
        }
        self.builder.push_from_line(Event::Free { id }, line)
    }

    fn stream_id(&mut self, stream: Stream) -> u64 {
        *self.stream_ids.entry(stream).or_insert_with(|| match stream {
            Stream::Default | Stream::Legacy => 0,
            Stream::OfThread(_) | Stream::Handle(_) => {
                self.side_streams += 1;
                self.side_streams
            }
        })
    }
}

impl Tally {
    fn add(&mut self, line: u64, bytes: u64) {
        self.first_line.get_or_insert(line);
        self.lines += 1;
        self.bytes = self.bytes.saturating_add(bytes);
    }

    fn describe(&self, flaw: &str) -> Option<String> {
        let (line, bytes) = (self.first_line?, self.bytes);
        Some(match self.lines {
            1 => format!("Line {line} {flaw} ({bytes} bytes)."),
            lines => format!("Line {line} {flaw} ({lines} such lines, {bytes} bytes in all)."),
        })
    }
}
