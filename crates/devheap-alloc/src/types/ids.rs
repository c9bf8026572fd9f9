use std::fmt;

/// Names a stream. A heap numbers its streams from 0, and never uses a number again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct StreamId(pub(crate) u64);

impl StreamId {
    /// The number, as errors and recordings give it.
    pub fn number(self) -> u64 {
        self.0
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {}", self.0)
    }
}

/// Names a pool. A heap never uses a name again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolId(pub u64);

/// Names a capture into a pool. A heap never uses a name again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaptureId {
    pub pool: PoolId,
    pub number: u64,
}

/// Names a segment or a range for as long as the heap holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegionKey(pub usize);
