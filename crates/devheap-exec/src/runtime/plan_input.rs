//! What the planner is told about a step, and the call that turns it into a plan.

use std::time::{Duration, Instant};

use devheap_plan::offload::{self, Action, Kind, Limits, PlanError};

use super::plan_cursor::PlanCursor;
use super::store::{StorageId, Store};
use crate::{Error, Result};

/// A step, in the planner's terms.
#[derive(Debug)]
pub(crate) struct PlanInput {
    pub step: offload::Step,
    /// The storage of each of the step's tensors.
    pub storage_ids: Vec<StorageId>,
    /// The name of each op.
    pub names: Vec<String>,
    /// Bytes a second, up and down.
    pub link_speeds: [f64; 2],
    /// Whether to discard a plan in which no tensor moves. The heap then places the tensors, and can lend their
    /// memory to others between uses.
    pub only_to_offload: bool,
}

/// For an op that was neither described nor measured: a launch, and one pass over its bytes at 1 TB/s.
pub(crate) fn guess_duration(lens: impl Iterator<Item = u64>) -> Duration {
    Duration::from_nanos(3000 + lens.fold(0, u64::saturating_add) / 1000)
}

impl PlanInput {
    /// `None` if the step needs no plan.
    pub(super) fn plan(&self, store: &mut Store, budget: u64) -> Result<Option<PlanCursor>> {
        let (heap, alignment) = (&store.heap, store.alignment);
        let range_len = (heap.largest_buffer() / alignment).max(1) * alignment;
        let limits = Limits {
            budget,
            alignment,
            max_range: if range_len < budget { range_len } else { u64::MAX },
            upload_bytes_per_second: self.link_speeds[0],
            download_bytes_per_second: self.link_speeds[1],
            copies_overlap: heap.backend().info().asynchronous_copies,
        };
        let started = Instant::now();
        let plan = offload::plan(&self.step, &limits);
        store.stats.planning_time += started.elapsed();
        let plan = plan.map_err(|error| match error {
            PlanError::BudgetTooSmall { op, needed } => Error::BudgetTooSmall {
                op: self.names[op].clone(),
                smallest_budget_bytes: needed,
                budget_bytes: budget,
            },
            PlanError::TooLargeForRange { op, tensor } => {
                let entry = &store.entries[self.storage_ids[tensor]];
                Error::TooLarge {
                    op: self.names[op].clone(),
                    tensor: entry.tensor.describe(entry.id),
                    range_bytes: range_len,
                }
            }
            other => Error::invalid(other.to_string()),
        })?;
        let stats = &mut store.stats;
        (stats.plans, stats.planned_bytes, stats.planned_step_time) =
            (stats.plans + 1, plan.height, plan.estimate);

        let is_move = |action: &Action| match *action {
            Action::Upload(tensor) => {
                self.step.tensors[tensor].kind != Kind::Input || self.step.tensors[tensor].offload
            }
            other => matches!(other, Action::Download(_)),
        };
        let is_needed = !self.only_to_offload || plan.actions.iter().any(is_move);
        let tensors = self
            .storage_ids
            .iter()
            .zip(&self.step.tensors)
            .map(|(&storage_id, tensor)| (storage_id, tensor.size))
            .collect();
        Ok(is_needed.then_some(PlanCursor { plan, tensors, range_len, workspaces: Vec::new(), next: 0 }))
    }
}
