//! What the planner answers.

use std::time::Duration;

/// The host's program for one step, which can be repeated for ever.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The persistent tensors that are resident between steps, by first use. A cold start uploads them.
    pub start: Vec<Placement>,
    /// Ends by running the last op, after which the runtime drops all inputs and temporaries.
    pub actions: Vec<Action>,
    /// The highest end of any placement.
    pub height: u64,
    /// The time of a steady step under the [timing model](super#timing-model).
    pub estimate: Duration,
}

/// Where a tensor sits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The tensor's index.
    pub tensor: usize,
    /// Its first byte.
    pub offset: u64,
}

/// One thing for the host to do or to queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Gives a tensor bytes that no placed tensor has.
    Place(Placement),
    /// Fills a placed tensor from the host.
    Upload(usize),
    /// Writes a changed tensor back. After a cold start the host's copy may be current already: skip it then.
    Download(usize),
    /// Gives a tensor's bytes up.
    Evict(usize),
    /// Runs an op.
    Run(usize),
}

/// Why there is no plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// An op's own tensors do not fit.
    #[error("op {op} needs a budget of at least {needed} bytes")]
    BudgetTooSmall {
        /// The op with the largest needs.
        op: usize,
        /// The smallest budget that works.
        needed: u64,
    },
    /// A tensor is larger than [`Limits::max_range`](super::Limits::max_range).
    #[error("tensor {tensor} of op {op} is larger than the device's largest range")]
    TooLargeForRange {
        /// The first op that uses it.
        op: usize,
        /// The tensor.
        tensor: usize,
    },
    /// The step or the limits make no sense, for the reason given.
    #[error("{0}")]
    Invalid(String),
}
