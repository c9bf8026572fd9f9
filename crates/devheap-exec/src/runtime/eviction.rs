//! Taking tensors off the device, and choosing which when there is no plan.

use std::collections::VecDeque;

use super::memory::Memory;
use super::store::{StorageId, Store};
use crate::Result;

impl Store {
    /// Takes a resident tensor off the device, and keeps its contents.
    pub(super) fn evict(&mut self, storage_id: StorageId) -> Result<()> {
        if self.entries[storage_id].memory().is_some() {
            self.download(storage_id)?;
            self.free_device_memory(storage_id);
        }
        Ok(())
    }

    /// Evicts the least recently used tensors until at most `bytes` are resident, or a running op holds all that
    /// remain. A tensor that fails to leave is skipped, and its error is returned only if the target is missed.
    pub(super) fn shrink_to(&mut self, bytes: u64) -> Result<()> {
        let (mut failed, mut outcome) = (Vec::new(), Ok(()));
        while self.stats.resident_bytes > bytes
            && let Some((last_use, storage_id)) = self.lru().pop_front()
        {
            if self.entries.get(storage_id).is_some_and(|entry| entry.last_use == last_use)
                && let Err(error) = self.evict(storage_id)
            {
                failed.push((last_use, storage_id));
                outcome = Err(error);
            }
        }
        failed.into_iter().rev().for_each(|it| self.lru().push_front(it));
        if self.stats.resident_bytes > bytes { outcome } else { Ok(()) }
    }

    pub(super) fn evict_unless(&mut self, may_remain: impl Fn(StorageId, &Memory) -> bool) -> Result<()> {
        let residents =
            self.entries.iter().filter_map(|(storage_id, entry)| Some((storage_id, entry.memory()?)));
        let leaving: Vec<_> = residents
            .filter(|&(storage_id, memory)| !may_remain(storage_id, memory))
            .map(|it| it.0)
            .collect();
        leaving.into_iter().try_for_each(|storage_id| self.evict(storage_id))
    }

    fn lru(&mut self) -> &mut VecDeque<(u64, StorageId)> {
        self.lru.get_or_insert_with(|| {
            let residents = self.entries.iter().filter(|(_, entry)| entry.memory().is_some());
            let mut queue: Vec<_> =
                residents.map(|(storage_id, entry)| (entry.last_use, storage_id)).collect();
            queue.sort_unstable();
            queue.into()
        })
    }
}
