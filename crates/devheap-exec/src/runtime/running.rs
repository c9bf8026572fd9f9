//! One op's hold on its tensors.

use std::cell::Cell;

use devheap_alloc::{Buffer, Error as HeapError, Job, Stream, Timestamp, Use, View, ViewMut};
use devheap_backend::Span;
use smallvec::SmallVec;

use super::Runtime;
use super::memory::Memory;
use super::store::{Device, Slot, Store};
use crate::error::declared;
use crate::{ActivityKind, Error, Result};

/// What an op is and uses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Uses<'a> {
    pub index: usize,
    pub name: &'a str,
    pub reads: &'a [Slot],
    pub writes: &'a [Slot],
}

/// An op whose tensors are resident, and whose stream has waited for all that conflicts with it. Queue its work with
/// [`submit`](Self::submit), or on [that stream](Self::stream) with views of its tensors.
///
/// Dropping it is the hook after the op: the work is then protected, and the tensors may move again.
#[derive(Debug)]
#[must_use = "the op ends when this is dropped"]
pub struct RunningOp<'a> {
    runtime: &'a Runtime,
    stream: &'a Stream,
    index: usize,
    shape_only_lens: &'a [u64],
    lists: Lists,
    read_count: usize,
    stage: Stage,
    /// Whether a view has been given out, through which any stream may have used a tensor.
    has_lent: Cell<bool>,
    started: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Preparing,
    Begun,
    /// Work may be queued that the heap does not know of. Only a panic or a failure leaves an op here.
    Submitting,
    Submitted,
}

/// Each op takes these over from the last, so that none allocates.
#[derive(Debug, Default)]
pub(super) struct Lists {
    /// Each tensor once.
    held: Vec<Held>,
    /// For each declared read and then each write, its place in `held` and its bytes.
    places: Vec<usize>,
    spans: Vec<Span>,
    /// The tensors that are about to get memory from the heap.
    absent: Vec<(Slot, u64)>,
    buffers: Vec<Buffer>,
}

#[derive(Debug)]
struct Held {
    slot: Slot,
    is_written: bool,
    memory: Memory,
}

impl<'a> RunningOp<'a> {
    /// The stream to queue the work on.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// As [`Stream::submit`], with the op's reads and writes in order: `queue` launches kernels through the job, and
    /// keeps none of its addresses. A write holds its tensor's contents, if that has any.
    #[allow(unsafe_code)]
    pub fn submit<R>(&mut self, queue: impl FnOnce(&Job<'_>) -> R) -> Result<R> {
        // Even with nothing new to order, work that may block needs a tick of its own.
        if self.has_lent.get() { self.declare() } else { self.stream.declare(&[]) }?;
        self.stage = Stage::Submitting;
        let (reads, writes) = self.lists.spans.split_at(self.read_count);
        // SAFETY: this memory has been declared since it was last lent. The op owns it, and lends it to no one
        // until it has declared it again.
        let result = queue(&unsafe { Job::new(self.stream, reads, writes) });
        self.declare()?;
        self.stage = Stage::Submitted;
        Ok(result)
    }

    /// The length of each shape-only input, in order.
    pub fn shape_only_lens(&self) -> &[u64] {
        self.shape_only_lens
    }

    /// One declared read, for copies. Launch kernels through [`Self::submit`]: other streams do not know of work
    /// on a view's address until the op ends.
    pub fn read(&self, index: usize) -> Result<View<'_>> {
        self.lend()?;
        Ok(self.lists.held[self.place_of_read(index)?].memory.view()?)
    }

    /// As [`Self::read`], one declared write, for fills and copies.
    pub fn write(&mut self, index: usize) -> Result<ViewMut<'_>> {
        self.lend()?;
        let place = self.place_of_write(index)?;
        Ok(self.lists.held[place].memory.view_mut()?)
    }

    /// Queues a copy from a declared read to a declared write of the same length, unless they share their memory.
    pub fn copy(&mut self, write: usize, read: usize) -> Result<()> {
        let places = [self.place_of_write(write)?, self.place_of_read(read)?];
        let Ok([to, from]) = self.lists.held.get_disjoint_mut(places) else { return Ok(()) };
        Ok(self.stream.copy(&mut to.memory.view_mut()?, &from.memory.view()?)?)
    }

    fn lend(&self) -> Result<()> {
        if self.stage == Stage::Submitting {
            return Err(Error::invalid("the op's last submit did not finish"));
        }
        self.has_lent.set(true);
        Ok(())
    }

    fn place_of_read(&self, index: usize) -> Result<usize> {
        declared(&self.lists.places[..self.read_count], "read", index)
    }

    fn place_of_write(&self, index: usize) -> Result<usize> {
        declared(&self.lists.places[self.read_count..], "write", index)
    }

    /// Declares the op's uses to the heap: before its work to order it, and after to protect it.
    fn declare(&mut self) -> devheap_alloc::Result<()> {
        let mut uses = SmallVec::<[Use<'_>; 8]>::new();
        self.lists.held.iter_mut().for_each(|held| uses.push(held.memory.used(held.is_written)));
        self.stream.declare(&uses)
    }

    /// Takes hold of those of the tensors that are resident, and says whether all are.
    fn hold(&mut self, store: &mut Store, uses: Uses<'_>) -> Result<bool> {
        let mut has_all = true;
        for &slot in uses.reads.iter().chain(uses.writes) {
            let entry = &store.entries[slot];
            if !entry.is_on_device && entry.host.is_some() {
                store.upload(slot)?;
            }
            let device = &mut store.entries[slot].device;
            match device {
                Device::Absent => has_all = false,
                Device::Lent(_) => {}
                Device::Resident(_) => {
                    if let Device::Resident(memory) =
                        std::mem::replace(device, Device::Lent(self.lists.held.len()))
                    {
                        self.lists.held.push(Held { slot, is_written: false, memory });
                    }
                }
            }
        }
        Ok(has_all)
    }

    fn begin(&mut self, store: &mut Store, uses: Uses<'_>) -> Result<()> {
        for (at, &slot) in uses.reads.iter().chain(uses.writes).enumerate() {
            let Device::Lent(place) = store.entries[slot].device else { unreachable!("all are held") };
            self.lists.held[place].is_written |= at >= self.read_count;
            self.lists.places.push(place);
            self.lists.spans.push(self.lists.held[place].memory.span());
        }
        self.declare()?;
        for &slot in uses.writes {
            store.entries[slot].is_on_device = true;
            store.drop_host_copy(slot);
        }
        (self.stage, self.started) = (Stage::Begun, store.profiler.start(self.stream));
        Ok(())
    }
}

impl Drop for RunningOp<'_> {
    fn drop(&mut self) {
        let may_have_unknown_work = match self.stage {
            Stage::Preparing => false,
            Stage::Begun | Stage::Submitting => true,
            Stage::Submitted => self.has_lent.get(),
        };
        let is_protected =
            !may_have_unknown_work || self.declare().or_else(|_| self.stream.synchronize()).is_ok();
        let store = &mut self.runtime.lock().store;
        let tensors =
            self.lists.held.iter().map(|held| (store.entries[held.slot].id, held.memory.span().len));
        store.profiler.end(self.stream, self.started.take(), ActivityKind::Op(self.index), tensors);
        store.is_lending = false;
        for Held { slot, memory, .. } in self.lists.held.drain(..) {
            if is_protected {
                store.put_back(slot, memory);
            } else {
                std::mem::forget(memory);
                store.vacate(slot);
            }
        }
        self.lists.places.clear();
        self.lists.spans.clear();
        std::mem::swap(&mut store.op_lists, &mut self.lists);
    }
}

impl Runtime {
    /// Makes the op's tensors resident: where the plan says if `planned` is its place there, or else on demand.
    pub fn begin_op<'a>(
        &'a self,
        stream: &'a Stream,
        uses: Uses<'_>,
        shape_only_lens: &'a [u64],
        planned: Option<usize>,
    ) -> Result<RunningOp<'a>> {
        match self.try_op(stream, uses, shape_only_lens, planned) {
            Err(Error::Heap(HeapError::OutOfMemory(_))) => {
                // The op's own tensors may be what splits the free memory.
                self.lock().store.evict_unless(|_, _| false)?;
                self.try_op(stream, uses, shape_only_lens, None)
            }
            outcome => outcome,
        }
    }

    fn try_op<'a>(
        &'a self,
        stream: &'a Stream,
        uses: Uses<'_>,
        shape_only_lens: &'a [u64],
        planned: Option<usize>,
    ) -> Result<RunningOp<'a>> {
        let mut op = RunningOp {
            runtime: self,
            stream,
            index: uses.index,
            shape_only_lens,
            lists: Lists::default(),
            read_count: uses.reads.len(),
            stage: Stage::Preparing,
            has_lent: Cell::new(false),
            started: None,
        };
        // Declared after the op, whose drop takes the lock.
        let mut state = self.lock_between_ops();
        std::mem::swap(&mut state.store.op_lists, &mut op.lists);
        uses.reads.iter().try_for_each(|&slot| state.store.ensure_contents(slot))?;
        state.advance(planned)?;
        state.store.is_lending = true;
        if !op.hold(&mut state.store, uses)? {
            state.leave_plan();
            let Lists { held, absent, buffers, .. } = &mut op.lists;
            let held_bytes = held.iter().map(|held| state.store.padded_len(held.slot)).sum();
            state.make_room(uses, held_bytes, absent)?;
            state.is_allocating = true;
            // The heap may call on any reclaimer, and this runtime is one.
            drop(state);
            let allocated =
                absent.iter().try_for_each(|&(_, len)| stream.alloc(len).map(|it| buffers.push(it)));
            let allocated = allocated.inspect_err(|_| buffers.clear());
            state = self.lock();
            state.is_allocating = false;
            allocated?;
            for (&(slot, _), buffer) in absent.iter().zip(buffers.drain(..)) {
                state.store.admit(slot, Memory::on_demand(buffer));
            }
            op.hold(&mut state.store, uses)?;
        }
        op.begin(&mut state.store, uses)?;
        drop(state);
        Ok(op)
    }
}
