//! The best packing and the best bound so far, which the workers share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::Packing;
use crate::pack::exact::Model;
use crate::pack::{Options, Problem};

pub(super) struct Incumbent<'a> {
    pub problem: &'a Problem,
    pub options: &'a Options,
    model: OnceLock<Option<Model>>,
    best: Mutex<Packing>,
    over: AtomicBool,
}

impl<'a> Incumbent<'a> {
    pub fn new(problem: &'a Problem, options: &'a Options, offsets: Vec<u64>) -> Self {
        let best =
            Packing { height: problem.height_of(&offsets), offsets, proven_bound: problem.lower_bound() };
        let over = AtomicBool::new(is_answered(options, &best));
        Self { problem, options, model: OnceLock::new(), best: Mutex::new(best), over }
    }

    /// `None` if the problem is too large for an exact search.
    pub fn model(&self) -> Option<&Model> {
        self.model.get_or_init(|| Model::new(self.problem)).as_ref()
    }

    pub fn best(&self) -> MutexGuard<'_, Packing> {
        self.best.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The lowest and the highest capacity that are not decided, if any is.
    pub fn open_capacities(&self) -> Option<(u64, u64)> {
        let best = self.best();
        (!best.is_optimal()).then(|| (best.proven_bound, best.height - 1))
    }

    pub fn into_best(self) -> Packing {
        self.best.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps these offsets if they are the lowest so far.
    pub fn offer(&self, offsets: Vec<u64>) {
        let (height, mut best) = (self.problem.height_of(&offsets), self.best());
        if height < best.height {
            (best.height, best.offsets) = (height, offsets);
            self.over.fetch_or(is_answered(self.options, &best), Relaxed);
        }
    }

    /// Notes that no packing is lower than this.
    pub fn prove(&self, bound: u64) {
        let mut best = self.best();
        best.proven_bound = best.proven_bound.max(bound);
        self.over.fetch_or(is_answered(self.options, &best), Relaxed);
    }

    /// Whether the question is answered, or the caller has said to stop.
    pub fn is_over(&self) -> bool {
        if !self.over.load(Relaxed) && self.options.stop.as_ref().is_some_and(|stop| stop()) {
            self.over.store(true, Relaxed);
        }
        self.over.load(Relaxed)
    }
}

fn is_answered(options: &Options, best: &Packing) -> bool {
    let is_open = |capacity| (best.proven_bound..best.height).contains(&capacity);
    best.is_optimal() || !options.capacity.is_none_or(is_open)
}
