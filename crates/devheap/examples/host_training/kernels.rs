//! The arithmetic of square `tanh` layers, and how it is queued on the host backend.

use devheap::exec::{BoxError, RunningOp};
use devheap::host::HostJobExt;

pub const BATCH: usize = 128;
pub const WIDTH: usize = 32;
const LEARNING_RATE: f32 = 0.1;

/// Is given the op's reads and writes, in the order in which they were declared.
pub type Kernel = fn(&[&[f32]], &mut [&mut [f32]]);

/// Queues the kernel on the op's stream.
pub fn launch(op: &mut RunningOp<'_>, kernel: Kernel) -> Result<(), BoxError> {
    let on_bytes = move |reads: &[&[u8]], writes: &mut [&mut [u8]]| {
        let reads = Vec::from_iter(reads.iter().map(|bytes| bytemuck::cast_slice(bytes)));
        kernel(&reads, &mut Vec::from_iter(writes.iter_mut().map(|bytes| bytemuck::cast_slice_mut(bytes))));
    };
    Ok(op.submit(|job| job.host_launch(on_bytes))??)
}

pub fn forward(reads: &[&[f32]], writes: &mut [&mut [f32]]) {
    let ([inputs, weights], [outputs]) = (reads, writes) else { unreachable!() };
    for (input, output) in inputs.chunks(WIDTH).zip(outputs.chunks_mut(WIDTH)) {
        for (row, output) in weights.chunks(WIDTH).zip(output) {
            *output = row.iter().zip(input).map(|(weight, input)| weight * input).sum::<f32>().tanh();
        }
    }
}

/// Half the squared error of an example, on average.
pub fn loss(reads: &[&[f32]], writes: &mut [&mut [f32]]) {
    let ([outputs, targets], [[loss], gradients]) = (reads, writes) else { unreachable!() };
    *loss = 0.0;
    for ((output, target), gradient) in outputs.iter().zip(*targets).zip(gradients.iter_mut()) {
        *gradient = (output - target) / BATCH as f32;
        *loss += *gradient * (output - target) / 2.0;
    }
}

pub fn backward(reads: &[&[f32]], writes: &mut [&mut [f32]]) {
    let ([inputs, outputs, weights, of_outputs], [of_inputs, of_weights]) = (reads, writes) else {
        unreachable!()
    };
    of_inputs.fill(0.0);
    of_weights.fill(0.0);
    for (at, (output, of_output)) in outputs.iter().zip(*of_outputs).enumerate() {
        let (example, row) = (at - at % WIDTH, at % WIDTH * WIDTH);
        let slope = of_output * (1.0 - output * output);
        for column in 0..WIDTH {
            of_inputs[example + column] += slope * weights[row + column];
            of_weights[row + column] += slope * inputs[example + column];
        }
    }
}

pub fn descend(reads: &[&[f32]], writes: &mut [&mut [f32]]) {
    let ([gradients], [weights]) = (reads, writes) else { unreachable!() };
    weights.iter_mut().zip(*gradients).for_each(|(weight, gradient)| *weight -= LEARNING_RATE * gradient);
}
