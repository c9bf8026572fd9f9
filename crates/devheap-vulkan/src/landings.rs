//! The host's half of downloads: invalidating non-coherent memory, and copying out of staging.
//!
//! It is done by whichever call first reports progress past the download. That may be progress on another
//! stream, which waited for this one, so every such call looks at all streams.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use devheap_backend::{HostSpan, Result};

use crate::context::lock;
use crate::memory::HostBuffer;
use crate::streams::Stream;

pub(crate) struct Landing {
    /// The stream's value at which the device has written the bytes.
    pub value: u64,
    pub buffer: Arc<HostBuffer>,
    pub bytes: Range<u64>,
    /// Where they go on to, if the buffer is staging.
    pub destination: Option<HostSpan>,
}

impl Landing {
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

/// The unfinished ones, by the number of their stream.
#[derive(Default)]
pub(crate) struct Landings(Mutex<BTreeMap<u64, Awaited>>);

struct Awaited {
    stream: Arc<Stream>,
    /// By rising value.
    landings: VecDeque<Landing>,
}

impl Landings {
    pub fn add(&self, stream: &Arc<Stream>, landing: Landing) {
        let mut all = lock(&self.0);
        let awaited = all
            .entry(stream.number)
            .or_insert_with(|| Awaited { stream: stream.clone(), landings: VecDeque::new() });
        // Threads that share the stream may arrive here out of order.
        let place = awaited.landings.partition_point(|earlier| earlier.value < landing.value);
        awaited.landings.insert(place, landing);
    }

    /// The lock is held throughout, so that no thread reports a download that another is still finishing.
    pub fn finish_arrived(&self) -> Result<()> {
        let mut all = lock(&self.0);
        for Awaited { stream, landings } in all.values_mut() {
            while let Some(landing) = landings.front()
                && stream.timeline.has_reached(landing.value)?
            {
                landing.finish()?;
                landings.pop_front();
            }
        }
        all.retain(|_, awaited| !awaited.landings.is_empty());
        Ok(())
    }
}
