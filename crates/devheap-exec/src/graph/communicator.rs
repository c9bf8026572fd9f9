use devheap_alloc::{Heap, Stream, StreamOptions};

use crate::Result;

/// A group of ranks that run collectives together, and the stream for them.
#[derive(Clone, Debug)]
pub struct Communicator(Stream);

impl Communicator {
    /// With a new stream, which [may block](StreamOptions::may_block).
    pub fn new(heap: &Heap) -> Result<Self> {
        Ok(Self(heap.stream_with(StreamOptions::new().may_block(true))?))
    }

    /// With the caller's stream, which must be one that [may block](StreamOptions::may_block).
    pub fn on(stream: &Stream) -> Self {
        Self(stream.clone())
    }

    /// The stream for its collectives.
    pub fn stream(&self) -> &Stream {
        &self.0
    }
}
