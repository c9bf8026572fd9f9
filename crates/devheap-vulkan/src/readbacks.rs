//! The host's half of downloads: invalidating non-coherent memory, and copying out of staging.
//!
//! A readback is finished by the first call that reports progress past its download. That call may be about another
//! stream, which waited for this one, so every such call checks all streams.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use devheap_backend::internal::lock;
use devheap_backend::{HostSpan, Result};

use crate::memory::HostBuffer;
use crate::streams::Stream;

pub(crate) struct Readback {
    /// The stream's value at which the device has written the bytes.
    pub value: u64,
    pub buffer: Arc<HostBuffer>,
    pub bytes: Range<u64>,
    /// Where to copy them, if the buffer is a staging buffer.
    pub destination: Option<HostSpan>,
}

impl Readback {
    fn finish(&self) -> Result<()> {
        self.buffer.invalidate(self.bytes.clone())?;
        if let Some(to) = self.destination {
            let len = (self.bytes.end - self.bytes.start) as usize;
            // SAFETY: the download's caller leaves the destination to us until it is told of the end, which
            // comes after this. Staging is not written again before then either.
            unsafe { to.start.copy_from_nonoverlapping(self.buffer.at(self.bytes.start), len) };
        }
        Ok(())
    }
}

/// The readbacks that are not finished, by the number of their stream.
#[derive(Default)]
pub(crate) struct PendingReadbacks(Mutex<BTreeMap<u64, StreamReadbacks>>);

struct StreamReadbacks {
    stream: Arc<Stream>,
    /// By rising value.
    readbacks: VecDeque<Readback>,
}

impl PendingReadbacks {
    pub fn add(&self, stream: &Arc<Stream>, readback: Readback) {
        let mut all = lock(&self.0);
        let pending = all
            .entry(stream.number)
            .or_insert_with(|| StreamReadbacks { stream: stream.clone(), readbacks: VecDeque::new() });
        // Threads that share the stream may arrive here out of order.
        let place = pending.readbacks.partition_point(|earlier| earlier.value < readback.value);
        pending.readbacks.insert(place, readback);
    }

    /// The lock is held throughout, so that no thread reports a download that another is still finishing.
    pub fn finish_completed(&self) -> Result<()> {
        let mut all = lock(&self.0);
        for StreamReadbacks { stream, readbacks } in all.values_mut() {
            while let Some(readback) = readbacks.front()
                && stream.timeline.has_reached(readback.value)?
            {
                readback.finish()?;
                readbacks.pop_front();
            }
        }
        all.retain(|_, pending| !pending.readbacks.is_empty());
        Ok(())
    }
}
