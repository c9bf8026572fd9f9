//! Pinned memory for the host's copies of tensors.

use std::collections::{BTreeMap, VecDeque};

use devheap_alloc::{Heap, Result, Ticket};

/// A cache of pinned blocks whose contents are no longer needed.
///
/// The heap's pinned pool reuses a block only after the host has seen its last copy end, and the host runs whole
/// steps ahead of the device. This cache holds tickets instead, which can be reused at once because the next copy
/// is ordered after the last. For each length, a repeating step then needs one block for each tensor that is on the
/// host at the same time, plus one for each tensor that the host sets.
///
/// When shapes vary, a length that goes unused for a whole step is retired. Its blocks then serve any length in the
/// same size class, which is all lengths that round up to the same power of two. If every retired block in a class
/// is too short, the new block gets the class's full size, so it will fit any later request. A class therefore
/// holds at most four steps' worth of blocks however far ahead the host is, and the host never has to wait to keep
/// that bound.
#[derive(Debug, Default)]
pub(super) struct Staging {
    /// By length.
    spares: BTreeMap<u64, Spares>,
    /// By capacity, oldest first. No queue is empty.
    retired: BTreeMap<u64, VecDeque<Ticket>>,
}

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
        let spares = self.spares.entry(len).or_default();
        spares.was_used = true;
        if let Some(ticket) = spares.tickets.pop_front().or_else(|| self.take_from_class(heap, len)) {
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
        let spares = self.spares.entry(len).or_default();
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
        let spares = self.spares.entry(ticket.len()).or_default();
        spares.was_used = true;
        spares.tickets.push_back(ticket);
    }

    /// Retires the lengths that a whole step had no use for, and gives the heap back the retired blocks that it can reuse.
    pub fn end_step(&mut self) {
        self.spares.retain(|_, spares| {
            spares.host_takes = 0;
            let was_used = std::mem::take(&mut spares.was_used);
            if !was_used {
                for ticket in spares.tickets.drain(..) {
                    self.retired.entry(ticket.capacity()).or_default().push_back(ticket);
                }
            }
            was_used
        });
        self.retired.retain(|&capacity, tickets| {
            tickets.retain(|ticket| capacity > 0 && matches!(ticket.is_done(), Ok(false)));
            !tickets.is_empty()
        });
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// A retired block of the length's class, or a full-size one if those are too short. `None` if the class has none.
    fn take_from_class(&mut self, heap: &Heap, len: u64) -> Option<Ticket> {
        let full_size = len.checked_next_power_of_two().filter(|_| len > 0)?;
        let mut ticket = match self.retired.range_mut(len..=full_size).next() {
            Some((&capacity, tickets)) => {
                let oldest = tickets.pop_front()?;
                if tickets.is_empty() {
                    self.retired.remove(&capacity);
                }
                oldest
            }
            None => {
                self.retired.range(full_size / 2 + 1..len).next()?;
                heap.pinned(full_size).ok()?.into()
            }
        };
        ticket.set_len(len);
        Some(ticket)
    }
}
