//! Offsets for buffers whose lifetimes are known.
//!
//! ```
//! # use devheap_plan as devheap;
//! use devheap::pack::{Buffer, Options, Problem, pack};
//!
//! let problem = Problem::new(vec![Buffer::new(0..2, 300), Buffer::new(1..4, 200), Buffer::new(2..5, 300)])?;
//! let packing = pack(&problem, &Options::new());
//! assert_eq!((packing.height, packing.is_optimal()), (500, true));
//! # Ok::<(), devheap_plan::pack::InvalidProblem>(())
//! ```

mod buffer;
mod exact;
mod greedy;
mod large;
mod meter;
mod options;
mod problem;
mod solve;

pub use buffer::{Buffer, Fault, InvalidProblem};
pub use options::Options;
pub use problem::Problem;
pub use solve::{Packing, pack};
