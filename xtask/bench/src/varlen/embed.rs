//! Batch inference. What stays behind among the activations: a position table for each new length, and
//! each batch's results, in a cache that evicts at random.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use fastrand::Rng;

use super::model::{Batch, F32, I64, Model, draw_length};
use super::recorder::Recorder;

pub struct Embed {
    pub model: Model,
    pub sequences: RangeInclusive<u64>,
    pub lengths: RangeInclusive<u64>,
    pub cached_results: usize,
    pub batches: u64,
}

impl Embed {
    pub fn record(&self, r: &Recorder, rng: &mut Rng) {
        let model = &self.model;
        let _weights = model.load(r);
        let mut position_tables = BTreeMap::new();
        let mut results = Vec::new();
        for _ in 0..self.batches {
            let batch =
                Batch { sequences: rng.u64(self.sequences.clone()), length: draw_length(rng, &self.lengths) };
            let table_bytes = batch.length * model.width / model.heads * F32;
            let tokens_and_mask = r.tensors([batch.tokens() * I64; 2]);
            let mut hidden = r.tensor(model.hidden_bytes(batch));
            for _ in 0..model.layers {
                hidden = model.infer_layer(r, batch, || {
                    position_tables.entry(batch.length).or_insert_with(|| r.tensor(table_bytes));
                });
            }
            let masked = r.tensor(model.hidden_bytes(batch));
            results.push(r.tensor(batch.sequences * model.width * F32));
            drop((masked, hidden, tokens_and_mask));
            if results.len() > self.cached_results {
                results.swap_remove(rng.usize(..results.len()));
            }
            r.end_step();
        }
    }
}
