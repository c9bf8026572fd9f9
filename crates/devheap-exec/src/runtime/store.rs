//! Where each tensor's contents are, and the moves between the device and the host.
//!
//! No move loses the last copy of a tensor's contents, even when it fails.

use std::collections::VecDeque;

use devheap_alloc::{Heap, Ticket, TransferError};
use slab::Slab;

use super::Streams;
use super::memory::Memory;
use super::profile::Profiler;
use super::running::Lists;
use super::staging::Staging;
use crate::tensor::Kind;
use crate::{ActivityKind, Error, Result, Stats, Tensor, TensorId};

/// A tensor's place in the store.
pub(crate) type Slot = usize;

#[derive(Debug)]
pub(super) struct Entry {
    pub id: TensorId,
    pub tensor: Tensor,
    pub device: Device,
    /// Whether the device has the contents.
    pub is_on_device: bool,
    /// The contents, if the host has them or a copy is bringing them.
    pub host: Option<Ticket>,
    pub last_use: u64,
}

#[derive(Debug, Default)]
pub(super) enum Device {
    #[default]
    Absent,
    Resident(Memory),
    /// An op holds the memory, at this index.
    Lent(usize),
}

impl Entry {
    pub fn has_contents(&self) -> bool {
        self.is_on_device || self.host.is_some()
    }

    pub fn memory(&self) -> Option<&Memory> {
        match &self.device {
            Device::Resident(memory) => Some(memory),
            _ => None,
        }
    }

    pub fn no_contents(&self) -> Error {
        Error::NoContents { tensor: self.tensor.describe(self.id) }
    }
}

#[derive(Debug)]
pub(crate) struct Store {
    pub(super) heap: Heap,
    pub(super) streams: Streams,
    pub(super) entries: Slab<Entry>,
    staging: Staging,
    pub(super) profiler: Profiler,
    pub(super) alignment: u64,
    pub stats: Stats,
    /// Set while an op holds tensors.
    pub(super) is_lending: bool,
    pub(super) op_lists: Lists,
    /// Uses of resident tensors, oldest first. Only a tensor's last one counts. It is kept only from a step's first
    /// eviction on demand to its end, so that other steps do not pay for it.
    pub(super) recency: Option<VecDeque<(u64, Slot)>>,
    uses: u64,
}

impl Store {
    pub(super) fn new(heap: &Heap, streams: Streams) -> Self {
        Self {
            heap: heap.clone(),
            streams,
            entries: Slab::new(),
            staging: Staging::default(),
            profiler: Profiler::default(),
            alignment: heap.backend().info().alignment.max(256),
            stats: Stats::default(),
            is_lending: false,
            op_lists: Lists::default(),
            recency: None,
            uses: 0,
        }
    }

    pub fn add(&mut self, id: TensorId, tensor: Tensor) -> Slot {
        let device = Device::Absent;
        self.entries.insert(Entry { id, tensor, device, is_on_device: false, host: None, last_use: 0 })
    }

    /// Describes a tensor anew. Its contents go, unless only its name or its mark has changed.
    pub fn replace(&mut self, slot: Slot, tensor: Tensor) {
        let old = &self.entries[slot].tensor;
        if (old.len, old.kind) != (tensor.len, tensor.kind) {
            self.release(slot);
        }
        self.entries[slot].tensor = tensor;
    }

    pub fn remove(&mut self, slot: Slot) {
        self.release(slot);
        self.entries.remove(slot);
    }

    pub(super) fn clear(&mut self) {
        *self = Self {
            stats: Stats { resident_bytes: 0, ..self.stats },
            ..Self::new(&self.heap, self.streams.clone())
        };
    }

    pub fn ensure_contents(&self, slot: Slot) -> Result<()> {
        let entry = &self.entries[slot];
        if entry.has_contents() { Ok(()) } else { Err(entry.no_contents()) }
    }

    pub(super) fn padded_len(&self, slot: Slot) -> u64 {
        self.entries[slot].tensor.len.checked_next_multiple_of(self.alignment).unwrap_or(u64::MAX)
    }

    /// Gives an absent tensor its device memory.
    pub(super) fn admit(&mut self, slot: Slot, memory: Memory) {
        self.stats.resident_bytes += self.padded_len(slot);
        self.stats.peak_resident_bytes = self.stats.peak_resident_bytes.max(self.stats.resident_bytes);
        self.profiler.arrive(self.entries[slot].id, &memory, false);
        self.put_back(slot, memory);
    }

    /// Makes a tensor resident, as the one that was used last.
    #[inline]
    pub(super) fn put_back(&mut self, slot: Slot, memory: Memory) {
        self.uses += 1;
        let entry = &mut self.entries[slot];
        (entry.device, entry.last_use) = (Device::Resident(memory), self.uses);
        let Some(recency) = &mut self.recency else { return };
        recency.push_back((self.uses, slot));
        if recency.len() > 4 * self.entries.len() {
            recency
                .retain(|&(used, slot)| self.entries.get(slot).is_some_and(|entry| entry.last_use == used));
        }
    }

    pub(super) fn end_step(&mut self) {
        self.recency = None;
        self.staging.end_step();
    }

    /// Brings the host's contents to a resident tensor that lacks them.
    pub(super) fn upload(&mut self, slot: Slot) -> Result<()> {
        let (entry, stream) = (&mut self.entries[slot], &self.streams.upload);
        let Device::Resident(memory) = &mut entry.device else { return Ok(()) };
        let mut to = memory.view_mut()?;
        let Some(from) = entry.host.take_if(|_| !entry.is_on_device) else { return Ok(()) };
        let start = self.profiler.start_copy(stream, &from, &[], &mut [&mut to]);
        keep(&mut entry.host, stream.upload(&mut to, from))?;
        self.profiler.end(stream, start, ActivityKind::Upload(entry.id), [(entry.id, entry.tensor.len)]);
        entry.is_on_device = true;
        self.stats.uploaded_bytes += entry.tensor.len;
        Ok(())
    }

    /// Brings the device's contents to the host, if it lacks them.
    pub(super) fn download(&mut self, slot: Slot) -> Result<()> {
        let (entry, stream) = (&mut self.entries[slot], &self.streams.download);
        let (Device::Resident(memory), true, None) = (&entry.device, entry.is_on_device, &entry.host) else {
            return Ok(());
        };
        let (from, to) = (memory.view()?, self.staging.take(&self.heap, entry.tensor.len)?);
        let start = self.profiler.start_copy(stream, &to, &[&from], &mut []);
        entry.host = Some(stream.download(&from, to)?);
        self.profiler.end(stream, start, ActivityKind::Download(entry.id), [(entry.id, entry.tensor.len)]);
        self.stats.downloaded_bytes += entry.tensor.len;
        Ok(())
    }

    /// Ends the life of a tensor's contents.
    pub fn release(&mut self, slot: Slot) {
        self.vacate(slot);
        self.drop_host_copy(slot);
    }

    /// Releases a tensor that has lived to the end of its step, after all that step's work on the default stream.
    pub fn release_at_end(&mut self, slot: Slot) {
        let (entry, stream) = (&self.entries[slot], &self.streams.default);
        // These only keep the timeline as the plan has it. The heap protects the bytes either way.
        if let Some(memory @ Memory::Planned(..)) = entry.memory() {
            let start = stream.submit(&[memory.readable()], &mut [], |_| self.profiler.start(stream));
            self.profiler.touch(entry.id, start.ok().flatten());
        }
        if let Some(ticket) = entry.host.as_ref().filter(|_| self.profiler.is_on()) {
            _ = stream.wait_for_copy(ticket);
        }
        self.release(slot);
    }

    /// Releases all that lives for one step.
    pub fn release_step(&mut self) {
        let holds = |entry: &Entry| entry.host.is_some() || !matches!(entry.device, Device::Absent);
        let ended =
            self.entries.iter().filter(|(_, entry)| entry.tensor.kind != Kind::Persistent && holds(entry));
        ended
            .map(|(slot, _)| slot)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|slot| self.release_at_end(slot));
    }

    /// Writes off the tensors of an op that was forgotten instead of dropped. Their memory has leaked with it.
    pub(super) fn write_off_lent(&mut self) {
        if std::mem::take(&mut self.is_lending) {
            let lent = self.entries.iter().filter(|(_, entry)| matches!(entry.device, Device::Lent(_)));
            lent.map(|(slot, _)| slot).collect::<Vec<_>>().into_iter().for_each(|slot| self.vacate(slot));
        }
    }

    pub(super) fn drop_host_copy(&mut self, slot: Slot) {
        if let Some(stale) = self.entries[slot].host.take() {
            self.staging.put(stale);
        }
    }

    pub(super) fn vacate(&mut self, slot: Slot) {
        let entry = &mut self.entries[slot];
        entry.is_on_device = false;
        if !matches!(std::mem::take(&mut entry.device), Device::Absent) {
            self.profiler.leave(entry.id);
            self.stats.resident_bytes -= self.padded_len(slot);
        }
    }

    pub(super) fn ensure_len(&self, slot: Slot, len: u64) -> Result<()> {
        let Entry { id, tensor, .. } = &self.entries[slot];
        let mismatch =
            || format!("{} has {} bytes, and cannot be set to {len}", tensor.describe(*id), tensor.len);
        if len == tensor.len { Ok(()) } else { Err(Error::invalid(mismatch())) }
    }

    pub(super) fn new_host_memory(&mut self, slot: Slot) -> Result<Ticket> {
        Ok(self.staging.take_for_host(&self.heap, self.entries[slot].tensor.len)?)
    }

    /// The device gets the new contents when an op needs them.
    pub(super) fn set(&mut self, slot: Slot, contents: Ticket) {
        self.drop_host_copy(slot);
        let entry = &mut self.entries[slot];
        (entry.host, entry.is_on_device) = (Some(contents), false);
    }

    /// Takes a host tensor's memory, or new memory if it has no contents. [`Self::put_host`] gives it back.
    pub fn take_host(&mut self, slot: Slot) -> Result<Ticket> {
        let Entry { host, tensor, .. } = &mut self.entries[slot];
        Ok(host.take().map_or_else(|| self.staging.take(&self.heap, tensor.len), Ok)?)
    }

    pub fn put_host(&mut self, slot: Slot, ticket: Option<Ticket>) {
        self.entries[slot].host = ticket;
    }

    pub(super) fn start_profile(&mut self, profiler: Profiler) {
        self.profiler = profiler;
        for (_, entry) in &self.entries {
            entry.memory().into_iter().for_each(|memory| self.profiler.arrive(entry.id, memory, true));
        }
    }
}

/// Keeps the host side of a copy, whether or not the copy could be queued.
pub(crate) fn keep(host: &mut Option<Ticket>, copy: Result<Ticket, TransferError>) -> Result<()> {
    match copy {
        Ok(ticket) => *host = Some(ticket),
        Err(TransferError { error, host: kept, .. }) => {
            *host = kept.map(|ticket| *ticket);
            return Err(error.into());
        }
    }
    Ok(())
}
