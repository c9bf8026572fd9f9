//! Runs a step in less memory than it needs, by moving idle tensors to the host.
//!
//! # Timing model
//!
//! Ops, uploads and downloads have a stream each.

mod arrange;
mod problem;
mod types;

use std::time::Duration;

use problem::Problem;
pub use types::{Action, Kind, Limits, Op, Placement, Plan, PlanError, Step, Tensor};

/// Plans a step.
pub fn plan(step: &Step, limits: &Limits) -> Result<Plan, PlanError> {
    let problem = Problem::new(step, limits)?;
    arrange::check_budget(&problem)?;
    let (mut start, mut actions, mut height, mut seconds) = (Vec::new(), Vec::new(), 0, 0.0);
    let last = problem.ops() - 1;
    for op in 0..=last {
        let before = op.checked_sub(1).unwrap_or(last);
        for &tensor in &problem.operands[before] {
            let persistent = problem.kind(tensor) == Kind::Persistent;
            let end = problem.uses[tensor].last().copied().max(step.tensors[tensor].kept_through);
            if (persistent || end > Some(before)) && problem.writes[tensor].contains(&before) {
                actions.push(Action::Download(tensor));
                seconds += problem.download_seconds(tensor);
            }
            if persistent || op > 0 {
                actions.push(Action::Evict(tensor));
            }
        }
        let offsets = arrange::arrange(&problem, op).unwrap_or_default().offsets;
        for (&tensor, offset) in problem.operands[op].iter().zip(offsets) {
            actions.push(Action::Place(Placement { tensor, offset }));
            height = height.max(offset + problem.sizes[tensor]);
            if problem.kind(tensor) != Kind::Temporary || problem.uses[tensor][0] != op {
                actions.push(Action::Upload(tensor));
                seconds += problem.upload_seconds(tensor);
            }
            if op == last && problem.kind(tensor) == Kind::Persistent {
                start.push(Placement { tensor, offset });
            }
        }
        actions.push(Action::Run(op));
        seconds += problem.op_seconds(op);
    }
    start.sort_by_key(|it: &Placement| problem.uses[it.tensor][0]);
    Ok(Plan {
        start,
        actions,
        height,
        estimate: Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
    })
}
