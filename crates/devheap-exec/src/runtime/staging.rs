//! Pinned memory for the host's copies of tensors.

use std::collections::{BTreeMap, VecDeque};

use devheap_alloc::{Heap, Result, Ticket};

/// Blocks whose contents are no longer needed, by length.
///
/// The heap's pool can reuse a block only once the host has seen its last copy end, and the host runs whole steps
/// ahead. A ticket can be reused at once, behind that copy. So there are never more blocks of a length than tensors of
/// that length have been on the host together, and one more for each that the host sets in a step.
#[derive(Debug, Default)]
pub(super) struct Staging(BTreeMap<u64, Spares>);

#[derive(Debug, Default)]
struct Spares {
    /// Oldest first, since their copies are the likeliest to have ended.
    tickets: VecDeque<Ticket>,
    was_used: bool,
    /// How many the host has asked for in this step.
    host_takes: usize,
    /// How many were made so that the host need not wait.
    extras: usize,
}

impl Staging {
    pub fn take(&mut self, heap: &Heap, len: u64) -> Result<Ticket> {
        let spares = self.0.entry(len).or_default();
        spares.was_used = true;
        if let Some(ticket) = spares.tickets.pop_front() {
            return Ok(ticket);
        }
        let pinned = heap.pinned(len).or_else(|_| {
            self.clear();
            heap.pinned(len)
        });
        pinned.map(Ticket::from)
    }

    /// Memory that the host is about to wait for and fill. Two blocks take turns, so that filling the next step's input
    /// does not wait for the step that has just been dispatched.
    pub fn take_for_host(&mut self, heap: &Heap, len: u64) -> Result<Ticket> {
        let spares = self.0.entry(len).or_default();
        spares.host_takes += 1;
        let is_busy = spares.tickets.front().is_some_and(|oldest| !oldest.is_done().unwrap_or(false));
        if is_busy
            && spares.extras < spares.host_takes
            && let Ok(pinned) = heap.pinned(len)
        {
            (spares.extras, spares.was_used) = (spares.extras + 1, true);
            return Ok(pinned.into());
        }
        self.take(heap, len)
    }

    pub fn put(&mut self, ticket: Ticket) {
        let spares = self.0.entry(ticket.len()).or_default();
        spares.was_used = true;
        spares.tickets.push_back(ticket);
    }

    /// Gives the heap back the lengths that a whole step had no use for, as their copies end. Until then the heap could
    /// not reuse them, and a later step can.
    pub fn end_step(&mut self) {
        self.0.retain(|_, spares| {
            if std::mem::take(&mut spares.was_used) {
                return true;
            }
            spares.tickets.retain(|ticket| matches!(ticket.is_done(), Ok(false)));
            !spares.tickets.is_empty()
        });
        self.0.values_mut().for_each(|spares| spares.host_takes = 0);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
