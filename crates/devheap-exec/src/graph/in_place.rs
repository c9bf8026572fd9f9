//! Which writes take over the memory of a read.

use super::op::Outline;
use crate::Tensor;
use crate::runtime::Slot;
use crate::tensor::Kind;

/// Gives each tensor its slot: that of the tensor which it is written over, where that is safe.
pub(super) fn share_in_place(storage: &mut [Tensor], outlines: &[&Outline]) -> Vec<Slot> {
    let mut lives = vec![(usize::MAX, 0); storage.len()];
    for (place, outline) in outlines.iter().enumerate() {
        for id in outline.reads.iter().chain(&outline.writes) {
            lives[id.index()] = (lives[id.index()].0.min(place), place);
        }
    }
    let (mut slots, mut is_taken): (Vec<_>, _) = ((0..storage.len()).collect(), vec![false; storage.len()]);
    for (place, outline) in outlines.iter().enumerate() {
        for &(read, write) in &outline.in_place {
            let (from, to) = (storage[read.index()].clone(), storage[write.index()].clone());
            let is_spent = from.kind == Kind::Temporary
                && lives[read.index()].1 == place
                && !outline.writes.contains(&read);
            let is_new = matches!(to.kind, Kind::Temporary | Kind::Output) && lives[write.index()].0 == place;
            let is_unshared = !is_taken[read.index()] && slots[write.index()] == write.index();
            if is_spent && is_new && is_unshared && from.len == to.len && from.is_on_host == to.is_on_host {
                let slot = slots[read.index()];
                (slots[write.index()], is_taken[read.index()]) = (slot, true);
                storage[slot].kind = to.kind;
                storage[slot].offload |= to.offload;
            }
        }
    }
    slots
}
