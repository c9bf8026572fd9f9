//! Serving with continuous batching. What stays behind among a prompt's activations: the request's keys
//! and values for each layer and its sampling state, until it ends many turns later.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::model::{Batch, F32, I64, Model, draw_length};
use super::recorder::{Recorder, Tensor};

/// Tokens by which a request's cache grows when it is full.
const CACHE_GROWTH: u64 = 16;
/// Query heads that share one head of keys and values.
const HEADS_PER_GROUP: u64 = 4;

pub struct Serve {
    pub model: Model,
    pub prompts: RangeInclusive<u64>,
    pub replies: RangeInclusive<u64>,
    pub concurrent_requests: usize,
    /// Each turn may admit a request, and then decodes one token for all of them.
    pub turns: u64,
}

struct Request<'r> {
    length: u64,
    final_length: u64,
    cache_per_layer: Vec<Tensor<'r>>,
    _sampling_state: Vec<Tensor<'r>>,
}

impl Serve {
    pub fn record(&self, r: &Recorder, rng: &mut Rng) {
        let _weights = self.model.load(r);
        let mut requests = Vec::new();
        let mut metrics = Vec::new();
        for _ in 0..self.turns {
            if requests.is_empty() || (requests.len() < self.concurrent_requests && rng.bool()) {
                requests.push(self.prefill(r, rng, &mut metrics));
            }
            self.decode(r, &mut requests);
            requests.retain(|request| request.length < request.final_length);
            r.end_step();
        }
    }

    /// The size of one layer's keys and values, with room for at least one more token.
    fn cache_bytes(&self, length: u64) -> u64 {
        let tokens = (length + 1).next_multiple_of(CACHE_GROWTH);
        2 * tokens * self.model.width / HEADS_PER_GROUP * self.model.element
    }

    fn prefill<'r>(&self, r: &'r Recorder, rng: &mut Rng, metrics: &mut Vec<Tensor<'r>>) -> Request<'r> {
        let model = &self.model;
        let length = draw_length(rng, &self.prompts);
        let final_length = length + draw_length(rng, &self.replies);
        let batch = Batch { sequences: 1, length };
        let mut cache_per_layer = Vec::new();
        let mut hidden = r.tensor(model.hidden_bytes(batch));
        for _ in 0..model.layers {
            hidden = model.infer_layer(r, batch, || cache_per_layer.push(r.tensor(self.cache_bytes(length))));
        }
        let _logits = r.tensor(length * model.vocabulary * F32);
        drop(hidden);
        let (token_counts, tokens, prompt_log_probabilities) =
            (model.vocabulary * F32, final_length * I64, length * F32);
        let _sampling_state = r.tensors([token_counts, tokens, prompt_log_probabilities]);
        metrics.push(r.tensor(F32));
        Request { length, final_length, cache_per_layer, _sampling_state }
    }

    fn decode<'r>(&self, r: &'r Recorder, requests: &mut [Request<'r>]) {
        let model = &self.model;
        let batch = Batch { sequences: requests.len() as u64, length: 1 };
        requests.iter_mut().for_each(|request| request.length += 1);
        let mut hidden = r.tensor(model.hidden_bytes(batch));
        for layer in 0..model.layers as usize {
            hidden = model.infer_layer(r, batch, || {
                for request in requests.iter_mut().filter(|request| request.length % CACHE_GROWTH == 0) {
                    request.cache_per_layer[layer] = r.tensor(self.cache_bytes(request.length));
                }
            });
        }
        let _logits_and_probabilities = r.tensors([batch.sequences * model.vocabulary * F32; 2]);
        drop(hidden);
    }
}
