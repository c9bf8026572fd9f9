//! Starts from the greedy packing, and runs workers that close the gap between the best packing and the best bound.

mod incumbent;
mod probe;
mod worker;

use std::thread;

use self::incumbent::Incumbent;
use self::worker::Worker;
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
pub fn pack(problem: &Problem, options: &Options) -> Packing {
    let stop = || options.stop.as_ref().is_some_and(|stop| stop());
    let incumbent = Incumbent::new(problem, options, greedy::largest_first(problem, &stop));
    if options.effort > 0 && !incumbent.is_over() {
        let work = |seed| Worker::new(&incumbent, seed).work();
        thread::scope(|scope| {
            for seed in 1..options.threads as u64 {
                // Fewer threads give an answer too.
                if thread::Builder::new().spawn_scoped(scope, move || work(seed)).is_err() {
                    break;
                }
            }
            work(0);
        });
    }
    incumbent.into_best()
}
