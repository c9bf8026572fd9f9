//! The largest traces that are accepted. A few training steps of a large model take 200,000 rows.

/// Rows in a trace, and lines in a file, empty ones included.
pub const MAX_ROWS: u64 = 50_000_000;

/// Streams in a trace, with stream 0 always among them: as many as a heap allows.
pub const MAX_STREAMS: usize = 4096;

/// Bytes of text in a file, after decompression.
pub const MAX_TEXT_BYTES: u64 = 2 << 30;

/// Bytes of text in one row.
pub const MAX_ROW_BYTES: usize = 64 << 10;

/// Lines of text above the header.
pub const MAX_TITLE_LINES: usize = 100;
