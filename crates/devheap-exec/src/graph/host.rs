//! Ops that run on the host.

use devheap_alloc::{Marker, Ticket};

use super::failure::guarded;
use super::op::HostWork;
use super::program::Task;
use crate::Result;
use crate::error::declared;
use crate::runtime::{Runtime, Slot};

/// What a host op's closure works on.
#[derive(Debug)]
pub struct RunningHostOp<'a> {
    task: &'a Task,
    /// Each tensor once, by slot.
    tensors: Vec<(Slot, &'a mut [u8])>,
}

impl RunningHostOp<'_> {
    /// The bytes of one declared read.
    pub fn read(&self, index: usize) -> Result<&[u8]> {
        Ok(self.tensors[self.place(&self.task.reads, "read", index)?].1)
    }

    /// The bytes of one declared write. They hold the tensor's contents if it has any, or else anything.
    pub fn write(&mut self, index: usize) -> Result<&mut [u8]> {
        let place = self.place(&self.task.writes, "write", index)?;
        Ok(self.tensors[place].1)
    }

    /// The length of each shape-only input, in order.
    pub fn shape_only_lens(&self) -> &[u64] {
        &self.task.shape_only_lens
    }

    fn place(&self, slots: &[Slot], kind: &str, index: usize) -> Result<usize> {
        let slot = declared(slots, kind, index)?;
        Ok(self.tensors.partition_point(|&(other, _)| other < slot))
    }
}

/// A host task with its tensors, which go back to the runtime on drop.
pub(super) struct HostRun<'a> {
    runtime: &'a Runtime,
    task: &'a Task,
    waits: Vec<Marker>,
    tensors: Vec<(Slot, Ticket)>,
}

impl<'a> HostRun<'a> {
    pub fn new(runtime: &'a Runtime, task: &'a Task, waits: Vec<Marker>) -> Result<Self> {
        let mut slots: Vec<_> = task.reads.iter().chain(&task.writes).copied().collect();
        slots.sort_unstable();
        slots.dedup();
        let mut run = Self { runtime, task, waits, tensors: Vec::new() };
        for slot in slots {
            let ticket = runtime.lock().store.take_host(slot)?;
            run.tensors.push((slot, ticket));
        }
        Ok(run)
    }

    pub fn run(mut self, work: &mut HostWork<'_>) -> Result<()> {
        self.waits.iter().try_for_each(Marker::wait)?;
        let tensors = self.tensors.iter_mut().map(|(slot, ticket)| Ok((*slot, ticket.wait_mut()?)));
        let mut op = RunningHostOp { task: self.task, tensors: tensors.collect::<Result<_>>()? };
        guarded(self.task, || work(&mut op))
    }
}

impl Drop for HostRun<'_> {
    fn drop(&mut self) {
        let store = &mut self.runtime.lock().store;
        self.tensors.drain(..).for_each(|(slot, ticket)| store.put_host(slot, Some(ticket)));
    }
}
