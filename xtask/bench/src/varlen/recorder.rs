//! Turns ordinary Rust lifetimes into a trace: making a [`Tensor`] allocates, and dropping it frees.

use std::cell::{Cell, RefCell};

use devheap_trace::{Event, InvalidEvent, Trace};

/// The events of one trace, all on the default stream.
#[derive(Default)]
pub struct Recorder {
    events: RefCell<Vec<Event>>,
    next_id: Cell<u64>,
}

impl Recorder {
    pub fn tensor(&self, bytes: u64) -> Tensor<'_> {
        let id = self.next_id.replace(self.next_id.get() + 1);
        self.events.borrow_mut().push(Event::Alloc { id, size: bytes, stream: 0 });
        Tensor { recorder: self, id }
    }

    pub fn tensors(&self, sizes: impl IntoIterator<Item = u64>) -> Vec<Tensor<'_>> {
        sizes.into_iter().map(|bytes| self.tensor(bytes)).collect()
    }

    pub fn end_step(&self) {
        self.events.borrow_mut().push(Event::Step);
    }

    pub fn finish(self) -> Result<Trace, InvalidEvent> {
        Trace::from_events(self.events.into_inner())
    }
}

/// A live block.
pub struct Tensor<'r> {
    recorder: &'r Recorder,
    id: u64,
}

impl Drop for Tensor<'_> {
    fn drop(&mut self) {
        self.recorder.events.borrow_mut().push(Event::Free { id: self.id });
    }
}
