//! The arithmetic of residual layers, `y = x + tanh(w * x)`, with one weight for each column.

use bytemuck::{cast_slice, cast_slice_mut};
use devheap::exec::{self, RunningOp};
use devheap::host::HostJobExt;

pub const WIDTH: usize = 64;
pub const BATCH: usize = 32;
const LEARNING_RATE: f32 = 0.1;

pub type Kernel = fn(&[&[f32]], &mut [&mut [f32]]);

pub fn bytes_of(floats: usize) -> u64 {
    (floats * size_of::<f32>()) as u64
}

pub fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.chunks(size_of::<f32>()).map(bytemuck::pod_read_unaligned).collect()
}

pub fn launch(op: &mut RunningOp<'_>, kernel: Kernel) -> exec::Result<()> {
    let on_bytes = move |reads: &[&[u8]], writes: &mut [&mut [u8]]| {
        let reads = Vec::from_iter(reads.iter().map(|bytes| cast_slice(bytes)));
        kernel(&reads, &mut Vec::from_iter(writes.iter_mut().map(|bytes| cast_slice_mut(bytes))));
    };
    Ok(op.submit(|job| job.host_launch(on_bytes))??)
}

pub fn forward(reads: &[&[f32]], writes: &mut [&mut [f32]]) {
    let ([x, weights], [y]) = (reads, writes) else { unreachable!() };
    for (at, y) in y.iter_mut().enumerate() {
        *y = x[at] + (weights[at % WIDTH] * x[at]).tanh();
    }
}

pub fn loss(reads: &[&[f32]], writes: &mut [&mut [f32]]) {
    let ([y, targets], [[loss], gradient]) = (reads, writes) else { unreachable!() };
    *loss = 0.0;
    for (at, gradient) in gradient.iter_mut().enumerate() {
        *gradient = (y[at] - targets[at]) / BATCH as f32;
        *loss += *gradient * (y[at] - targets[at]) / 2.0;
    }
}

/// Takes the gradient back through the layer, and moves the layer's weights against theirs.
pub fn backward(reads: &[&[f32]], writes: &mut [&mut [f32]]) {
    let ([x], [gradient, weights]) = (reads, writes) else { unreachable!() };
    let old = weights.to_vec();
    for (at, gradient) in gradient.iter_mut().enumerate() {
        let slope = *gradient * (1.0 - (old[at % WIDTH] * x[at]).tanh().powi(2));
        weights[at % WIDTH] -= LEARNING_RATE * slope * x[at];
        *gradient += slope * old[at % WIDTH];
    }
}
