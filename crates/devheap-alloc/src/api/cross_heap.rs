//! Copies between heaps. No two drivers can wait for each other, so the host relays the bytes.

use std::collections::VecDeque;

use super::transfer::ensure_same_length;
use crate::{Readable, Result, Stream, Ticket, View, ViewMut, Writable};

/// Large enough to reach a link's full speed, and small enough that the two directions overlap.
const CHUNK: u64 = 8 << 20;

impl Stream {
    /// Copies bytes of any heap, on any device, into bytes of this stream's heap that have the same length.
    ///
    /// They are downloaded on `from_stream`, a stream of their own heap, and uploaded on this one, through two
    /// pinned chunks. The call blocks until the last chunk is downloaded, and both buffers are protected until
    /// the copy has ended. Inside one heap it is [`Self::copy`].
    pub fn copy_from_heap(
        &self,
        to: &mut impl Writable,
        from_stream: &Stream,
        from: &impl Readable,
    ) -> Result<()> {
        let (mut to, from) = (ViewMut(to.bytes()), from.bytes());
        self.ensure_owns(to.0.shared())?;
        from_stream.ensure_owns(from.shared())?;
        ensure_same_length(from.len(), to.0.len())?;
        if self.ensure_owns(from_stream.shared()).is_ok() {
            return self.copy(&mut to, &from);
        }
        let mut uploads = VecDeque::new();
        for start in (0..from.len()).step_by(CHUNK as usize) {
            let chunk = start..from.len().min(start + CHUNK);
            let reusable = if uploads.len() == 2 { uploads.pop_front() } else { None };
            uploads.push_back(self.relay(
                to.view_mut(chunk.clone())?,
                from_stream,
                from.view(chunk)?,
                reusable,
            )?);
        }
        Ok(())
    }

    fn relay(
        &self,
        mut to: ViewMut<'_>,
        from_stream: &Stream,
        from: View<'_>,
        earlier: Option<Ticket>,
    ) -> Result<Ticket> {
        let staging = match earlier.map(Ticket::wait).transpose()? {
            Some(staging) if staging.len() as u64 == from.len() => staging,
            _ => self.heap().pinned(from.len())?,
        };
        let staging = from_stream.download(&from, staging)?.wait()?;
        Ok(self.upload(&mut to, staging)?)
    }
}
