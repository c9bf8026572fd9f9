//! The timing model.

use std::time::Duration;

use super::owners::Owners;
use super::problem::Problem;
use super::{Action, Placement};

/// Steps that are played before the clock starts, and then again while it runs.
const STEPS: u32 = 2;

/// The time of a steady step.
pub(super) fn estimate(problem: &Problem, start: &[Placement], actions: &[Action]) -> Duration {
    let mut device = Device {
        problem,
        clocks: [0.0; 3],
        owners: Owners::default(),
        visits: Vec::new(),
        latest: vec![0; problem.sizes.len()],
        on_host: vec![0.0; problem.sizes.len()],
    };
    start.iter().for_each(|&placement| device.apply(Action::Place(placement)));
    let mut play = || {
        (0..STEPS).flat_map(|_| actions).for_each(|&action| device.apply(action));
        device.clocks[COMPUTE]
    };
    let warm = play();
    Duration::try_from_secs_f64((play() - warm) / f64::from(STEPS)).unwrap_or(Duration::MAX)
}

const COMPUTE: usize = 0;
const UPLOADS: usize = 1;
const DOWNLOADS: usize = 2;

struct Device<'a> {
    problem: &'a Problem<'a>,
    /// When each stream's last work ends.
    clocks: [f64; 3],
    owners: Owners<usize>,
    visits: Vec<Visit>,
    /// Each tensor's latest visit.
    latest: Vec<usize>,
    /// When each tensor's last download ends.
    on_host: Vec<f64>,
}

/// A tensor's hold on some bytes.
struct Visit {
    /// When the former owners are done, and then the upload.
    ready: f64,
    /// When its own last op or copy ends.
    done: f64,
}

impl Device<'_> {
    fn apply(&mut self, action: Action) {
        let problem = self.problem;
        match action {
            Action::Place(Placement { tensor, offset }) => {
                let mut ready = 0f64;
                self.latest[tensor] = self.visits.len();
                let bytes = offset..offset + problem.sizes[tensor];
                self.owners
                    .replace(bytes, self.visits.len(), |former| ready = ready.max(self.visits[former].done));
                self.visits.push(Visit { ready, done: ready });
            }
            Action::Upload(tensor) => {
                let end =
                    self.queue(UPLOADS, &[tensor], self.on_host[tensor], problem.upload_seconds(tensor));
                self.visits[self.latest[tensor]].ready = end;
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
        let visits = tensors.iter().map(|&tensor| self.latest[tensor]);
        let queued = after.max(self.clocks[stream]).max(self.clocks[COMPUTE]);
        let end = visits.clone().map(|visit| self.visits[visit].ready).fold(queued, f64::max) + seconds;
        visits.for_each(|visit| self.visits[visit].done = self.visits[visit].done.max(end));
        self.clocks[stream] = end;
        end
    }
}
