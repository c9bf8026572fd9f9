//! Fine-tuning. What stays behind among the activations: every loss and metric, the gradients across
//! micro-batches, and the optimizer's state, which the first update creates.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::model::{Batch, F32, Forward, I64, Model, draw_length};
use super::recorder::{Recorder, Tensor};

pub struct Finetune {
    pub model: Model,
    pub sequences: u64,
    pub lengths: RangeInclusive<u64>,
    /// Lengths rise over the run, so no earlier hole fits the next step's activations.
    pub curriculum: bool,
    /// Train adapters of this rank instead of the weights, and recompute each layer in the backward pass.
    pub adapter_rank: Option<u64>,
    pub micro_batches: u64,
    pub steps: u64,
}

impl Finetune {
    pub fn record(&self, r: &Recorder, rng: &mut Rng) {
        let _weights = self.model.load(r);
        let _adapters = self.adapter_rank.map(|_| r.tensors(self.trained()));
        let mut optimizer_state = None;
        let mut log = Vec::new();
        for step in 0..self.steps {
            let mut accumulated = None;
            for _ in 0..self.micro_batches {
                let batch = Batch { sequences: self.sequences, length: self.length_at(step, rng) };
                let gradients = self.forward_and_backward(r, batch, &mut log);
                accumulated.get_or_insert(gradients);
            }
            let gradient_norms = r.tensors(self.trained().map(|_| F32));
            log.push(r.tensor(F32));
            drop(gradient_norms);
            optimizer_state.get_or_insert_with(|| r.tensors(self.trained().flat_map(|b| [F32, b, b])));
            for bytes in self.trained() {
                drop(r.tensors([bytes, bytes]));
            }
            drop(accumulated);
            r.end_step();
        }
    }

    fn length_at(&self, step: u64, rng: &mut Rng) -> u64 {
        if self.curriculum {
            let (shortest, longest) = (*self.lengths.start(), *self.lengths.end());
            let limit = shortest + (longest - shortest) * (step + 1) / self.steps;
            rng.u64(limit * 9 / 10..=limit)
        } else {
            // A batch is padded to its longest sequence.
            (0..self.sequences).map(|_| draw_length(rng, &self.lengths)).fold(1, u64::max)
        }
    }

    fn trained_per_layer(&self) -> Vec<u64> {
        match self.adapter_rank {
            Some(rank) => vec![rank * self.model.width * F32; 8],
            None => self.model.layer_parameters(),
        }
    }

    fn trained_embedding(&self) -> Option<u64> {
        self.adapter_rank.is_none().then(|| self.model.embedding_bytes())
    }

    fn trained(&self) -> impl Iterator<Item = u64> {
        let layers = (0..self.model.layers).flat_map(|_| self.trained_per_layer());
        self.trained_embedding().into_iter().chain(layers)
    }

    /// Returns the parameters' gradients.
    fn forward_and_backward<'r>(
        &self,
        r: &'r Recorder,
        batch: Batch,
        log: &mut Vec<Tensor<'r>>,
    ) -> Vec<Tensor<'r>> {
        let model = &self.model;
        let recompute = self.adapter_rank.is_some();
        let _tokens_and_labels = r.tensors([batch.tokens() * I64; 2]);
        let _embedded = r.tensor(model.hidden_bytes(batch));
        let forward_layer = |_| match recompute {
            true => Forward { output: model.infer_layer(r, batch, || ()), saved: Vec::new() },
            false => model.train_layer(r, batch),
        };
        let layers: Vec<_> = (0..model.layers).map(forward_layer).collect();

        let logit_bytes = batch.tokens() * model.vocabulary * F32;
        let logits = r.tensor(logit_bytes);
        let log_probabilities = r.tensor(logit_bytes);
        let (loss, accuracy, predictions) = (F32, F32, batch.tokens() * I64);
        log.extend(r.tensors([loss, accuracy, predictions]));
        drop(logits);
        let logit_gradient = r.tensor(logit_bytes);
        drop(log_probabilities);
        let mut flowing = r.tensor(model.hidden_bytes(batch));
        let mut gradients = r.tensors(self.trained_embedding());
        drop(logit_gradient);

        for Forward { output, saved } in layers.into_iter().rev() {
            drop(output);
            let saved = if recompute { model.train_layer(r, batch).saved } else { saved };
            let (of_input, of_parameters) = model.backward_layer(r, batch, saved, &self.trained_per_layer());
            gradients.extend(of_parameters);
            flowing = of_input;
        }
        drop(flowing);
        gradients
    }
}
