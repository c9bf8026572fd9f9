//! Which writes take over the memory of a read.

use super::op::OpSpec;
use crate::Tensor;
use crate::runtime::StorageId;
use crate::tensor::Kind;

/// Returns each tensor's storage. An in-place write shares the storage of its read, where that is safe.
pub(super) fn share_in_place(storage: &mut [Tensor], specs: &[&OpSpec]) -> Vec<StorageId> {
    let mut lives = vec![(usize::MAX, 0); storage.len()];
    for (position, spec) in specs.iter().enumerate() {
        for id in spec.reads.iter().chain(&spec.writes) {
            lives[id.index()] = (lives[id.index()].0.min(position), position);
        }
    }
    let (mut storage_ids, mut is_taken): (Vec<_>, _) =
        ((0..storage.len()).collect(), vec![false; storage.len()]);
    for (position, spec) in specs.iter().enumerate() {
        for &(read, write) in &spec.in_place {
            let (from, to) = (storage[read.index()].clone(), storage[write.index()].clone());
            let is_last_use = from.kind == Kind::Temporary
                && lives[read.index()].1 == position
                && !spec.writes.contains(&read);
            let is_new =
                matches!(to.kind, Kind::Temporary | Kind::Output) && lives[write.index()].0 == position;
            let is_unshared = !is_taken[read.index()] && storage_ids[write.index()] == write.index();
            if is_last_use && is_new && is_unshared && from.len == to.len && from.is_on_host == to.is_on_host
            {
                let storage_id = storage_ids[read.index()];
                (storage_ids[write.index()], is_taken[read.index()]) = (storage_id, true);
                storage[storage_id].kind = to.kind;
                storage[storage_id].offload |= to.offload;
            }
        }
    }
    storage_ids
}
