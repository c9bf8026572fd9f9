//! The timing model.

use std::time::Duration;

use super::owners::Owners;
use super::problem::Problem;
use super::{Action, Placement};

/// This many steps are simulated as a warm-up, and as many again are timed.
const STEPS: u32 = 2;

/// The time of a steady step.
pub(super) fn estimate(problem: &Problem, start: &[Placement], actions: &[Action]) -> Duration {
    let mut timeline = Timeline {
        problem,
        clocks: [0.0; 3],
        owners: Owners::default(),
        allocations: Vec::new(),
        latest: vec![0; problem.sizes.len()],
        on_host: vec![0.0; problem.sizes.len()],
    };
    start.iter().for_each(|&placement| timeline.apply(Action::Place(placement)));
    let mut simulate = || {
        (0..STEPS).flat_map(|_| actions).for_each(|&action| timeline.apply(action));
        timeline.clocks[COMPUTE]
    };
    let warm = simulate();
    Duration::try_from_secs_f64((simulate() - warm) / f64::from(STEPS)).unwrap_or(Duration::MAX)
}

const COMPUTE: usize = 0;
const UPLOADS: usize = 1;
const DOWNLOADS: usize = 2;

struct Timeline<'a> {
    problem: &'a Problem<'a>,
    /// When each stream's last work ends.
    clocks: [f64; 3],
    owners: Owners<usize>,
    allocations: Vec<Allocation>,
    /// Each tensor's latest allocation.
    latest: Vec<usize>,
    /// When each tensor's last download ends.
    on_host: Vec<f64>,
}

/// One placement of a tensor, until it is evicted.
struct Allocation {
    /// When the former owners are done, and then the upload.
    ready: f64,
    /// When its own last op or copy ends.
    done: f64,
}

impl Timeline<'_> {
    fn apply(&mut self, action: Action) {
        let problem = self.problem;
        match action {
            Action::Place(Placement { tensor, offset }) => {
                let mut ready = 0f64;
                self.latest[tensor] = self.allocations.len();
                let bytes = offset..offset + problem.sizes[tensor];
                self.owners.replace(bytes, self.allocations.len(), |former| {
                    ready = ready.max(self.allocations[former].done)
                });
                self.allocations.push(Allocation { ready, done: ready });
            }
            Action::Upload(tensor) => {
                let end =
                    self.queue(UPLOADS, &[tensor], self.on_host[tensor], problem.upload_seconds(tensor));
                self.allocations[self.latest[tensor]].ready = end;
            }
            Action::Download(tensor) => {
                self.on_host[tensor] =
                    self.queue(DOWNLOADS, &[tensor], 0.0, problem.download_seconds(tensor));
            }
            Action::Evict(_) => {}
            Action::Run(op) => {
                let saved = problem.step.ops[op]
                    .writes
                    .iter()
                    .map(|&tensor| self.on_host[tensor])
                    .fold(0.0, f64::max);
                self.queue(COMPUTE, &problem.operands[op], saved, problem.op_seconds(op));
            }
        }
    }

    /// Queues work on some tensors, to start no earlier than `after`, and returns when it ends.
    fn queue(&mut self, stream: usize, tensors: &[usize], after: f64, seconds: f64) -> f64 {
        let stream = if self.problem.limits.copies_overlap { stream } else { COMPUTE };
        let allocations = tensors.iter().map(|&tensor| self.latest[tensor]);
        let queued = after.max(self.clocks[stream]).max(self.clocks[COMPUTE]);
        let end =
            allocations.clone().map(|allocation| self.allocations[allocation].ready).fold(queued, f64::max)
                + seconds;
        allocations.for_each(|allocation| {
            self.allocations[allocation].done = self.allocations[allocation].done.max(end)
        });
        self.clocks[stream] = end;
        end
    }
}
