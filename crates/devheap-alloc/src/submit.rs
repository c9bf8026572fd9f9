//! Queueing work with its reads and writes declared, so that the heap orders and protects them.

use devheap_backend::{DeviceBackend, RegionHandle, Span, StreamHandle};
use smallvec::SmallVec;

use crate::lock::Guard;
use crate::state::{Access, State};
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
    /// A job for code that declares its work in two steps: one [`Stream::declare`] before the work is queued, to order
    /// it, and one after, to protect it. The job itself does neither.
    ///
    /// # Safety
    ///
    /// The spans are those of the first declaration on `stream`. Their owners stay borrowed in the same way
    /// until the second has returned, or else are never dropped.
    #[allow(unsafe_code)]
    #[doc(hidden)]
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
}

/// A read or a write, for [`Stream::declare`].
#[derive(Debug)]
pub struct Use<'a> {
    view: View<'a>,
    access: Access,
}

impl<'a> Use<'a> {
    /// The work reads these bytes.
    #[inline]
    pub fn read(bytes: &'a (impl Readable + ?Sized)) -> Self {
        Self { view: bytes.bytes(), access: Access::Read }
    }

    /// The work writes these bytes, and may read them.
    #[inline]
    pub fn write(bytes: &'a mut (impl Writable + ?Sized)) -> Self {
        Self { view: (*bytes).bytes(), access: Access::Write }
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
        let mut uses = SmallVec::<[Use<'_>; 8]>::new();
        reads.iter().for_each(|read| uses.push(Use::read(*read)));
        writes.iter_mut().for_each(|write| uses.push(Use::write(*write)));
        let mut spans = SmallVec::<[Span; 8]>::new();
        {
            let mut state = self.lock_for(&uses)?;
            let ordered = uses.iter().try_for_each(|used| {
                self.order(&mut state, used).map(|()| spans.push(span_of(&state, used.view)))
            });
            self.close_if_it_may_block(&mut state);
            ordered?;
        }
        let _note_uses = NoteUses { stream: self, uses: &uses };
        let (reads, writes) = spans.split_at(reads.len());
        Ok(queue(&Job { stream: self, reads, writes }))
    }

    /// A [`submit`](Self::submit) that queues nothing, for hooks that cannot wrap their work in a closure. Call it
    /// before the work is queued, to order it, and again after, to protect it.
    pub fn declare(&self, uses: &[Use<'_>]) -> Result<()> {
        let mut state = self.lock_for(uses)?;
        let ordered = uses.iter().try_for_each(|used| self.order(&mut state, used));
        if ordered.is_ok() {
            uses.iter().for_each(|used| self.note(&mut state, used));
        }
        self.end_declaration(state);
        ordered
    }

    #[inline]
    fn lock_for(&self, uses: &[Use<'_>]) -> Result<Guard<'_, State>> {
        self.shared().driver.ensure_alive()?;
        uses.iter().try_for_each(|used| self.ensure_owns(used.view.shared()))?;
        self.shared().lock()
    }

    #[inline]
    fn order(&self, state: &mut State, used: &Use<'_>) -> Result<()> {
        match used.view.owner {
            Owner::Buffer(buffer) => {
                let Some(lease) = buffer.lease() else { return Ok(()) };
                Ok(state.order_use(lease, self.slot(), used.access)?)
            }
            Owner::Part(part) => {
                let Some(key) = part.key else { return Ok(()) };
                state.ensure_not_captured(self.slot(), "work on a part of a workspace")?;
                Ok(state.order_real_use(key.uses, self.slot(), used.access)?)
            }
        }
    }

    #[inline]
    fn note(&self, state: &mut State, used: &Use<'_>) {
        match used.view.owner {
            Owner::Buffer(buffer) => {
                buffer.lease().map(|lease| state.note_use(lease, self.slot(), used.access))
            }
            Owner::Part(part) => part.key.map(|key| state.note_real_use(key.uses, self.slot(), used.access)),
        };
    }

    /// Work that may block gets a tick of its own. It must not end up under the marker of what was freed before it,
    /// and whoever needs its results must not be tied to later work, which may be waiting for them.
    fn close_if_it_may_block(&self, state: &mut State) {
        if state.timelines[self.slot()].options.blocks() {
            state.timelines[self.slot()].close();
        }
    }

    #[inline]
    fn end_declaration(&self, mut state: Guard<'_, State>) {
        self.close_if_it_may_block(&mut state);
        if state.outbox.is_due() {
            self.shared().unlock_and_deliver(state);
        }
    }
}

fn span_of(state: &State, view: View<'_>) -> Span {
    let whole = match view.owner {
        Owner::Buffer(buffer) => buffer.lease().map(|lease| state.span(lease, buffer.len())),
        Owner::Part(part) => part.key.map(|_| part.span),
    };
    whole.map_or(NOWHERE, |whole| whole.part(view.offset, view.len()))
}

/// Gives the uses their tick once the work is queued. Any earlier, another thread's marker could close
/// that tick ahead of the work.
struct NoteUses<'a> {
    stream: &'a Stream,
    uses: &'a [Use<'a>],
}

impl Drop for NoteUses<'_> {
    fn drop(&mut self) {
        let Ok(mut state) = self.stream.shared().lock() else { return };
        self.uses.iter().for_each(|used| self.stream.note(&mut state, used));
        self.stream.end_declaration(state);
    }
}
