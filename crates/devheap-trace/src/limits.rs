//! The largest files that are accepted. A few training steps of a large model make a trace of 200,000 rows,
//! and one step makes a graph of 5,000 ops.

/// Rows in a trace, and lines in a file, empty ones included.
pub const MAX_ROWS: u64 = 50_000_000;

/// Streams in a trace, with stream 0 always among them: as many as a heap allows.
pub const MAX_STREAMS: usize = 4096;

/// Bytes of text in a trace, after decompression.
pub const MAX_TEXT_BYTES: u64 = 2 << 30;

/// Bytes of text in one row.
pub const MAX_ROW_BYTES: usize = 64 << 10;

/// Lines of text above the header.
pub const MAX_TITLE_LINES: usize = 100;

/// Bytes of text in a graph, after decompression.
pub const MAX_GRAPH_TEXT_BYTES: u64 = 256 << 20;

/// Ops in a graph, and also tensors.
pub const MAX_GRAPH_ITEMS: usize = 1_000_000;

/// Entries in one of an op's lists of tensors.
pub const MAX_OPERANDS: usize = 100_000;

/// The sum of the sizes of a graph's tensors.
pub const MAX_GRAPH_BYTES: u64 = 1 << 60;

/// The duration of an op, in microseconds: ten minutes.
pub const MAX_OP_MICROS: f64 = 600e6;

/// Bytes in a snapshot, after decompression. An event takes from 40, with no stack, to about 1,000.
pub const MAX_SNAPSHOT_BYTES: u64 = 2 << 30;

/// Bytes of memory for a snapshot's values, for each byte that has been read. PyTorch's take from 1 to 2.
pub const MAX_SNAPSHOT_GROWTH: u64 = 3;

/// Memory that they may take beyond that.
pub const SPARE_SNAPSHOT_BYTES: u64 = 256 << 20;

/// Instructions in a snapshot's pickle beyond one for each byte of that memory, which a pickler never reaches.
pub const SPARE_SNAPSHOT_OPCODES: u64 = 10_000_000;

/// Frames in a snapshot, over all its distinct stacks.
pub const MAX_SNAPSHOT_FRAMES: usize = 30_000_000;

/// Events in a snapshot, over all its devices: more than the largest file holds. Also its blocks, and the items of
/// any one list.
pub const MAX_SNAPSHOT_EVENTS: usize = 60_000_000;

/// Lists and dicts inside one another in a snapshot. PyTorch's go about 10 deep.
pub const MAX_SNAPSHOT_DEPTH: usize = 100;

/// Bytes in one string of a snapshot.
pub const MAX_SNAPSHOT_STRING_BYTES: u64 = 16 << 20;

/// Rows in a list of buffers to pack. The largest compiled models have about 60,000.
pub const MAX_BUFFERS: u64 = 1_000_000;

/// Gaps in a list of buffers, over all of them.
pub const MAX_BUFFER_GAPS: u64 = 1_000_000;

/// Cells in a list of buffers, empty ones included. They are kept, to be written out with the answer.
pub const MAX_BUFFER_CELLS: u64 = 20_000_000;

/// Bytes of text in those cells.
pub const MAX_BUFFER_TEXT_BYTES: u64 = 256 << 20;
