//! The tensors that a transformer makes, in the order in which an eager framework makes them.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::recorder::{Recorder, Tensor};

/// Bytes in a statistic, a loss or a logit, which stay in single precision.
pub const F32: u64 = 4;
/// Bytes in a token id.
pub const I64: u64 = 8;

/// The shape of a transformer.
#[derive(Clone, Copy)]
pub struct Model {
    pub layers: u64,
    pub width: u64,
    pub heads: u64,
    pub vocabulary: u64,
    /// Bytes in a weight or an activation.
    pub element: u64,
    /// Fused attention never holds its scores, which grow with the square of the length.
    pub fused_attention: bool,
}

/// Sequences padded to one length.
#[derive(Clone, Copy)]
pub struct Batch {
    pub sequences: u64,
    pub length: u64,
}

impl Batch {
    pub fn tokens(self) -> u64 {
        self.sequences * self.length
    }
}

/// Draws a length as text has them: mostly short, with a long tail.
pub fn draw_length(rng: &mut Rng, range: &RangeInclusive<u64>) -> u64 {
    let skewed = rng.f64() * rng.f64();
    range.start() + (skewed * (range.end() - range.start()) as f64) as u64
}

/// A layer's result, and what its backward pass needs.
pub struct Forward<'r> {
    pub output: Tensor<'r>,
    pub saved: Vec<Tensor<'r>>,
}

impl Model {
    /// The sizes of one layer's parameters: two norms and four projections, each with a bias.
    pub fn layer_parameters(&self) -> Vec<u64> {
        let w = self.width;
        let elements = [w, w, 3 * w * w, 3 * w, w * w, w, w, w, 4 * w * w, 4 * w, 4 * w * w, w];
        elements.map(|count| count * self.element).into()
    }

    pub fn embedding_bytes(&self) -> u64 {
        self.vocabulary * self.width * self.element
    }

    pub fn load<'r>(&self, recorder: &'r Recorder) -> Vec<Tensor<'r>> {
        let layers = (0..self.layers).flat_map(|_| self.layer_parameters());
        recorder.tensors([self.embedding_bytes()].into_iter().chain(layers))
    }

    /// The size of the activations that pass between layers.
    pub fn hidden_bytes(&self, batch: Batch) -> u64 {
        batch.tokens() * self.width * self.element
    }

    fn score_bytes(&self, batch: Batch) -> u64 {
        let rows = batch.tokens() * self.heads;
        if self.fused_attention { rows * F32 } else { rows * batch.length * self.element }
    }

    /// A layer with gradients off: each tensor dies at its last use. `at_attention` runs while the
    /// attention's tensors are live, which is when caches are filled.
    pub fn infer_layer<'r>(&self, r: &'r Recorder, batch: Batch, at_attention: impl FnOnce()) -> Tensor<'r> {
        let hidden = self.hidden_bytes(batch);
        let attended = {
            let _normed = r.tensor(hidden);
            let _query_key_value = r.tensor(3 * hidden);
            let scores = r.tensor(self.score_bytes(batch));
            at_attention();
            let _weights = r.tensor(self.score_bytes(batch));
            drop(scores);
            let _context = r.tensor(hidden);
            r.tensor(hidden)
        };
        let normed = r.tensor(hidden);
        let expanded = r.tensor(4 * hidden);
        drop(normed);
        let _activated = r.tensor(4 * hidden);
        drop(expanded);
        let output = r.tensor(hidden);
        drop(attended);
        output
    }

    /// A layer with gradients on.
    pub fn train_layer<'r>(&self, r: &'r Recorder, batch: Batch) -> Forward<'r> {
        let (hidden, statistic) = (self.hidden_bytes(batch), batch.tokens() * F32);
        let mut saved = r.tensors([hidden, statistic, statistic, 3 * hidden]);
        let scores = r.tensor(self.score_bytes(batch));
        saved.push(r.tensor(self.score_bytes(batch)));
        drop(scores);
        saved.push(r.tensor(hidden));
        let projected = r.tensor(hidden);
        let dropout_mask = hidden / self.element;
        saved.extend(r.tensors([dropout_mask, hidden]));
        drop(projected);
        saved.extend(r.tensors([hidden, statistic, statistic, 4 * hidden, 4 * hidden]));
        let _contracted = r.tensor(hidden);
        Forward { output: r.tensor(hidden), saved }
    }

    /// A layer's backward pass. Returns the gradients of its input and of the `trained` parameters, which
    /// are born among the temporaries while the saved tensors die in reverse.
    pub fn backward_layer<'r>(
        &self,
        r: &'r Recorder,
        batch: Batch,
        mut saved: Vec<Tensor<'r>>,
        trained: &[u64],
    ) -> (Tensor<'r>, Vec<Tensor<'r>>) {
        let (hidden, scores) = (self.hidden_bytes(batch), self.score_bytes(batch));
        let stages = [4 * hidden, 4 * hidden, hidden, hidden, scores, scores, 3 * hidden, hidden];
        let saved_per_stage = saved.len().div_ceil(stages.len());
        let mut parameters = trained.rchunks(trained.len().div_ceil(stages.len()));
        let mut gradients = Vec::new();
        let mut flowing = r.tensor(hidden);
        for bytes in stages {
            let next = r.tensor(bytes);
            gradients.extend(r.tensors(parameters.next().into_iter().flatten().copied()));
            saved.truncate(saved.len().saturating_sub(saved_per_stage));
            flowing = next;
        }
        (flowing, gradients)
    }
}
