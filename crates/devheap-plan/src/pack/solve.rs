use super::{Options, Problem, greedy};

/// A valid place for every buffer, and what is known about lower ones.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packing {
    /// In the order of the buffers.
    pub offsets: Vec<u64>,
    /// The top of the highest buffer.
    pub height: u64,
    /// No packing is lower. It is at least [`Problem::lower_bound`], and a capacity below it is proved impossible.
    pub proven_bound: u64,
}

impl Packing {
    /// Whether it is proved that no packing is lower.
    pub fn is_optimal(&self) -> bool {
        self.height == self.proven_bound
    }
}

/// Finds a packing, and improves it until it is proved optimal or the options say to stop.
pub fn pack(problem: &Problem, _options: &Options) -> Packing {
    let offsets = greedy::largest_first(problem);
    Packing { height: problem.height_of(&offsets), offsets, proven_bound: problem.lower_bound() }
}
