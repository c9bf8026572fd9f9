//! Synthetic traces of transformers whose sequence lengths vary.
//!
//! In each, small long-lived blocks are born between large short-lived ones. When the large ones die the
//! small ones split the hole that they leave, and the next, longer batch no longer fits in it. The traces
//! are modelled on how an eager framework allocates; none was recorded.

mod embed;
mod finetune;
mod model;
mod recorder;
mod serve;

use anyhow::Result;
use devheap_trace::Trace;
use fastrand::Rng;

use self::{embed::Embed, finetune::Finetune, model::Model, recorder::Recorder, serve::Serve};

const TINY: Model =
    Model { layers: 6, width: 384, heads: 6, vocabulary: 8192, element: 4, fused_attention: false };
const BASE: Model =
    Model { layers: 12, width: 768, heads: 12, vocabulary: 30_522, element: 2, fused_attention: false };
const LARGE: Model =
    Model { layers: 24, width: 1024, heads: 16, vocabulary: 50_257, element: 2, fused_attention: false };
const HUGE: Model =
    Model { layers: 22, width: 2048, heads: 32, vocabulary: 32_000, element: 2, fused_attention: true };

enum Job {
    Finetune(Finetune),
    Embed(Embed),
    Serve(Serve),
}

#[rustfmt::skip]
fn jobs() -> [(&'static str, Job); 10] {
    let finetune = |model, sequences, lengths, steps| Finetune {
        model, sequences, lengths, steps, curriculum: false, adapter_rank: None, micro_batches: 1,
    };
    [
        ("finetune-small", Job::Finetune(finetune(TINY, 8, 16..=256, 80))),
        ("finetune-large", Job::Finetune(Finetune { micro_batches: 2, ..finetune(LARGE, 8, 32..=768, 20) })),
        ("curriculum-small", Job::Finetune(Finetune { curriculum: true, ..finetune(TINY, 4, 32..=384, 80) })),
        ("curriculum-large", Job::Finetune(Finetune { curriculum: true, ..finetune(BASE, 16, 64..=768, 50) })),
        ("adapters-small", Job::Finetune(Finetune { adapter_rank: Some(8), micro_batches: 2, ..finetune(BASE, 4, 32..=512, 25) })),
        ("adapters-large", Job::Finetune(Finetune { adapter_rank: Some(16), micro_batches: 4, ..finetune(HUGE, 4, 64..=4096, 10) })),
        ("embed-small", Job::Embed(Embed { model: BASE, sequences: 4..=32, lengths: 16..=512, cached_results: 128, batches: 300 })),
        ("embed-large", Job::Embed(Embed { model: LARGE, sequences: 8..=64, lengths: 32..=1024, cached_results: 128, batches: 200 })),
        ("serve-small", Job::Serve(Serve { model: BASE, prompts: 16..=2048, replies: 8..=128, concurrent_requests: 16, turns: 300 })),
        ("serve-large", Job::Serve(Serve { model: HUGE, prompts: 32..=8192, replies: 8..=192, concurrent_requests: 32, turns: 200 })),
    ]
}

impl Job {
    fn trace(&self, rng: &mut Rng) -> Result<Trace> {
        let recorder = Recorder::default();
        match self {
            Self::Finetune(job) => job.record(&recorder, rng),
            Self::Embed(job) => job.record(&recorder, rng),
            Self::Serve(job) => job.record(&recorder, rng),
        }
        Ok(recorder.finish()?)
    }
}

/// Every trace, with its name.
pub fn traces(rng: &mut Rng) -> Result<Vec<(String, Trace)>> {
    jobs().into_iter().map(|(name, job)| Ok((name.into(), job.trace(&mut rng.fork())?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seed_alone_decides_each_trace() -> Result<()> {
        for (name, job) in jobs() {
            let [first, again, other] = [1, 1, 2].map(|seed| job.trace(&mut Rng::with_seed(seed)));
            let first = first?;
            assert!(first.rows() == again?.rows(), "{name} differs under one seed");
            assert!(first.rows() != other?.rows(), "{name} ignores its seed");
        }
        Ok(())
    }
}
