//! Queueing work with its reads and writes declared, so that the heap orders and protects them.

use devheap_backend::{DeviceBackend, RegionHandle, Span, StreamHandle};
use smallvec::SmallVec;

use crate::state::Access;
use crate::view::Owner;
use crate::{Readable, Result, Stream, View, Writable};

/// Where the bytes of an empty buffer are.
const NOWHERE: Span = Span { region: RegionHandle(0), offset: 0, address: 0, len: 0 };

/// What the closure of [`Stream::submit`] needs to queue its work.
#[derive(Debug)]
pub struct Job<'a> {
    stream: &'a Stream,
    reads: &'a [Span],
    writes: &'a [Span],
}

impl<'a> Job<'a> {
    /// A job for code that declares its work in two steps: one `submit` before the work is queued, to order it, and
    /// one after, to protect it. The job itself does neither.
    ///
    /// # Safety
    ///
    /// The spans are those that the first `submit` on `stream` declared. Their owners stay borrowed in the same way
    /// until the second has returned, or else are never dropped.
    #[allow(unsafe_code)]
    pub unsafe fn new(stream: &'a Stream, reads: &'a [Span], writes: &'a [Span]) -> Self {
        Self { stream, reads, writes }
    }

    /// The stream to queue the work on.
    pub fn stream(&self) -> StreamHandle {
        self.stream.handle()
    }

    /// The device, if it is of this type.
    pub fn backend_as<B: DeviceBackend>(&self) -> Option<&B> {
        self.stream.shared().driver.backend_as()
    }

    /// The bytes of each declared read, in order.
    pub fn reads(&self) -> &[Span] {
        self.reads
    }

    /// The bytes of each declared write, in order.
    pub fn writes(&self) -> &[Span] {
        self.writes
    }

    /// The bytes of one declared read.
    ///
    /// # Panics
    ///
    /// Like indexing a slice, if there is no such read.
    pub fn read(&self, index: usize) -> Span {
        self.reads[index]
    }

    /// The bytes of one declared write.
    ///
    /// # Panics
    ///
    /// Like indexing a slice, if there is no such write.
    pub fn write(&self, index: usize) -> Span {
        self.writes[index]
    }
}

impl Stream {
    /// Runs `queue`, which queues work on this stream that reads and writes the given bytes.
    ///
    /// First the stream is made to wait, on the device, for other streams' conflicting uses of these
    /// buffers. Afterwards the buffers are protected until the work has ended, even if `queue` panics. No
    /// lock is held while it runs, so it may allocate. Declare a buffer that is updated in place as a write.
    pub fn submit<R>(
        &self,
        reads: &[&dyn Readable],
        writes: &mut [&mut dyn Writable],
        queue: impl FnOnce(&Job<'_>) -> R,
    ) -> Result<R> {
        let uses: SmallVec<[_; 8]> = (reads.iter().map(|read| (read.bytes(), Access::Read)))
            .chain(writes.iter().map(|write| (write.bytes(), Access::Write)))
            .collect();
        let spans = self.order(&uses)?;
        let _note_uses = NoteUses { stream: self, uses: &uses };
        let (reads, writes) = spans.split_at(reads.len());
        Ok(queue(&Job { stream: self, reads, writes }))
    }

    fn order(&self, uses: &[(View<'_>, Access)]) -> Result<SmallVec<[Span; 8]>> {
        self.shared().driver.ensure_alive()?;
        uses.iter().try_for_each(|(view, _)| self.ensure_owns(view.shared()))?;
        let mut state = self.shared().lock()?;
        let spans = uses.iter().map(|(view, access)| {
            let whole = match view.owner {
                Owner::Buffer(buffer) => {
                    let Some(lease) = buffer.lease() else { return Ok(NOWHERE) };
                    state.order_use(lease, self.slot(), *access)?;
                    state.span(lease, buffer.len())
                }
                Owner::Part(part) => {
                    let Some(key) = part.key else { return Ok(NOWHERE) };
                    state.ensure_not_captured(self.slot(), "work on a part of a workspace")?;
                    state.order_real_use(key.uses, self.slot(), *access)?;
                    part.span
                }
            };
            Ok(whole.part(view.offset, view.len()))
        });
        let spans = spans.collect();
        // The work may block, and must not end up under the marker of what was freed before it.
        if state.timelines[self.slot()].options.may_block {
            state.timelines[self.slot()].close();
        }
        spans
    }
}

/// Gives the uses their tick once the work is queued. Any earlier, another thread's marker could close
/// that tick ahead of the work.
struct NoteUses<'a> {
    stream: &'a Stream,
    uses: &'a [(View<'a>, Access)],
}

impl Drop for NoteUses<'_> {
    fn drop(&mut self) {
        let (Ok(mut state), slot) = (self.stream.shared().lock(), self.stream.slot()) else { return };
        for (view, access) in self.uses {
            match view.owner {
                Owner::Buffer(buffer) => buffer.lease().map(|lease| state.note_use(lease, slot, *access)),
                Owner::Part(part) => part.key.map(|key| state.note_real_use(key.uses, slot, *access)),
            };
        }
        // Whoever needs these results must not be tied to later work, which may be waiting for them.
        if state.timelines[slot].options.may_block {
            state.timelines[slot].close();
        }
        if state.outbox.is_due() {
            self.stream.shared().unlock_and_deliver(state);
        }
    }
}
