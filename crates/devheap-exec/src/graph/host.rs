//! Ops that run on the host.

use devheap_alloc::{Marker, Ticket};

use super::failure::catch_failure;
use super::op::HostWork;
use super::program::Task;
use crate::Result;
use crate::error::declared;
use crate::runtime::{Runtime, StorageId};

/// What a host op's closure works on.
#[derive(Debug)]
pub struct RunningHostOp<'a> {
    task: &'a Task,
    /// Each tensor once, sorted by storage id.
    tensors: Vec<(StorageId, &'a mut [u8])>,
}

impl RunningHostOp<'_> {
    /// The bytes of one declared read.
    pub fn read(&self, index: usize) -> Result<&[u8]> {
        Ok(self.tensors[self.index_of(&self.task.reads, "read", index)?].1)
    }

    /// The bytes of one declared write. They hold the tensor's contents if it has any, or else anything.
    pub fn write(&mut self, index: usize) -> Result<&mut [u8]> {
        let at = self.index_of(&self.task.writes, "write", index)?;
        Ok(self.tensors[at].1)
    }

    /// The length of each shape-only input, in order.
    pub fn shape_only_lens(&self) -> &[u64] {
        &self.task.shape_only_lens
    }

    fn index_of(&self, storage_ids: &[StorageId], kind: &str, index: usize) -> Result<usize> {
        let storage_id = declared(storage_ids, kind, index)?;
        Ok(self.tensors.partition_point(|&(other, _)| other < storage_id))
    }
}

/// A host task with its tensors, which go back to the runtime on drop.
pub(super) struct HostRun<'a> {
    runtime: &'a Runtime,
    task: &'a Task,
    waits: Vec<Marker>,
    tensors: Vec<(StorageId, Ticket)>,
}

impl<'a> HostRun<'a> {
    pub fn new(runtime: &'a Runtime, task: &'a Task, waits: Vec<Marker>) -> Result<Self> {
        let mut storage_ids: Vec<_> = task.reads.iter().chain(&task.writes).copied().collect();
        storage_ids.sort_unstable();
        storage_ids.dedup();
        let mut run = Self { runtime, task, waits, tensors: Vec::new() };
        for storage_id in storage_ids {
            let ticket = runtime.lock().store.take_host(storage_id)?;
            run.tensors.push((storage_id, ticket));
        }
        Ok(run)
    }

    pub fn run(mut self, work: &mut HostWork<'_>) -> Result<()> {
        self.waits.iter().try_for_each(Marker::wait)?;
        let tensors =
            self.tensors.iter_mut().map(|(storage_id, ticket)| Ok((*storage_id, ticket.wait_mut()?)));
        let mut op = RunningHostOp { task: self.task, tensors: tensors.collect::<Result<_>>()? };
        catch_failure(self.task, || work(&mut op))
    }
}

impl Drop for HostRun<'_> {
    fn drop(&mut self) {
        let store = &mut self.runtime.lock().store;
        self.tensors.drain(..).for_each(|(storage_id, ticket)| store.put_host(storage_id, Some(ticket)));
    }
}
