//! An engine with a training loop and no graph trains in half its peak memory, with the same results. Then a small
//! graph runs in less memory than its weights take.

#![forbid(unsafe_code)]

mod graph;
mod kernels;
mod training;

use devheap::exec::{BoxError, Options};

fn main() -> Result<(), BoxError> {
    let whole = training::train(Options::new())?;
    assert!(whole.losses[training::STEPS - 1] < whole.losses[0] / 2.0, "it learns: {:?}", whole.losses);

    let budget = whole.stats.peak_resident_bytes / 2;
    let half = training::train(Options::new().budget(budget))?;
    assert_eq!(half.losses, whole.losses);
    assert!(half.weights == whole.weights);
    assert!(half.stats.peak_resident_bytes <= budget);
    assert!(half.stats.plans > 0 && half.stats.downloaded_bytes > whole.stats.downloaded_bytes);
    println!("trained in {budget} bytes: loss {} to {}", half.losses[0], half.losses[training::STEPS - 1]);

    graph::run()
}
