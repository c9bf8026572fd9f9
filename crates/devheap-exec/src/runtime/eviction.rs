//! Taking tensors off the device, and choosing which when there is no plan.

use std::collections::VecDeque;

use super::memory::Memory;
use super::store::{Slot, Store};
use crate::Result;

impl Store {
    /// Takes a resident tensor off the device, and keeps its contents.
    pub(super) fn evict(&mut self, slot: Slot) -> Result<()> {
        if self.entries[slot].memory().is_some() {
            self.download(slot)?;
            self.vacate(slot);
        }
        Ok(())
    }

    /// Evicts the tensors that were used longest ago, until at most `bytes` are resident or only lent ones are.
    /// One that cannot leave stays, and is an error unless others made up for it.
    pub(super) fn shrink_to(&mut self, bytes: u64) -> Result<()> {
        let (mut stuck, mut outcome) = (Vec::new(), Ok(()));
        while self.stats.resident_bytes > bytes
            && let Some((used, slot)) = self.recency().pop_front()
        {
            if self.entries.get(slot).is_some_and(|entry| entry.last_use == used)
                && let Err(error) = self.evict(slot)
            {
                stuck.push((used, slot));
                outcome = Err(error);
            }
        }
        stuck.into_iter().rev().for_each(|it| self.recency().push_front(it));
        if self.stats.resident_bytes > bytes { outcome } else { Ok(()) }
    }

    pub(super) fn evict_unless(&mut self, may_stay: impl Fn(Slot, &Memory) -> bool) -> Result<()> {
        let residents = self.entries.iter().filter_map(|(slot, entry)| Some((slot, entry.memory()?)));
        let leaving: Vec<_> =
            residents.filter(|&(slot, memory)| !may_stay(slot, memory)).map(|it| it.0).collect();
        leaving.into_iter().try_for_each(|slot| self.evict(slot))
    }

    fn recency(&mut self) -> &mut VecDeque<(u64, Slot)> {
        self.recency.get_or_insert_with(|| {
            let residents = self.entries.iter().filter(|(_, entry)| entry.memory().is_some());
            let mut uses: Vec<_> = residents.map(|(slot, entry)| (entry.last_use, slot)).collect();
            uses.sort_unstable();
            uses.into()
        })
    }
}
