//! The checks. A new one is a function and an entry in [`CHECKS`].

mod command;
mod conformance;
mod cuda_pool;
mod mapping;
mod offload;
mod pytorch;
mod replay;
mod speed;

use std::path::Path;

use anyhow::Result;
use devheap::DeviceName;

use crate::finding::Finding;

pub struct Check {
    pub name: &'static str,
    /// A paragraph of Markdown that says what the details mean.
    pub method: &'static str,
    /// It has a process to itself. An error, a panic or a crash is a failure of this check alone.
    pub run: fn(Subject) -> Result<Finding>,
}

/// The device to check.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub name: DeviceName,
    pub quick: bool,
    /// The interpreter that may have PyTorch.
    pub python: &'a Path,
}

pub const CHECKS: &[Check] = &[
    Check {
        name: "conformance",
        method: "The suite that every backend must pass, each promise on a freshly opened device. Those that did not pass:",
        run: conformance::run,
    },
    Check {
        name: "replay",
        method: "`devheap replay --verify` of a trace on three streams: every block is filled, then read back on each stream that uses it.",
        run: replay::run,
    },
    Check {
        name: "offload",
        method: "`devheap run --verify` of a training step in half its memory: every op checks every byte that it reads.",
        run: offload::run,
    },
    Check {
        name: "speed",
        method: "Wall-clock time for each allocation or free of one trace on one stream, with no kernels: the median of warm repeats.",
        run: speed::run,
    },
    Check {
        name: "mapping",
        method: "Wall-clock time of the backend's calls on an idle device: the median of several rounds. Mapping includes granting access.",
        run: mapping::run,
    },
    Check {
        name: "pytorch",
        method: "A small transformer trained with deterministic algorithms under PyTorch's default allocator, its expandable mode and `devheap.torch.install()`, in processes that take turns. A run's step time is its median after warm-up.",
        run: pytorch::run,
    },
];

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
