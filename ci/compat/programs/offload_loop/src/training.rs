//! A loop that tells the scheduler about each op as it comes.

use bytemuck::cast_slice;
use devheap::exec::{BoxError, Options, Scheduler, Stats, Tensor};

use crate::kernels::{self, BATCH, Kernel, WIDTH, bytes_of, floats};

pub const STEPS: usize = 20;
const LAYERS: u64 = 10;

const TARGETS: u64 = 0;
const LOSS: u64 = 1;
const GRADIENT: u64 = 2;

fn weights(layer: u64) -> u64 {
    100 + layer
}

/// What a layer takes in.
fn activation(layer: u64) -> u64 {
    200 + layer
}

pub struct Trained {
    pub losses: Vec<f32>,
    pub weights: Vec<Vec<u8>>,
    pub stats: Stats,
}

/// Teaches the network to double its input.
pub fn train(options: Options) -> Result<Trained, BoxError> {
    let mut scheduler = Scheduler::new(&devheap::open("host")?, options)?;
    let batch = bytes_of(BATCH * WIDTH);
    scheduler.declare(activation(0), Tensor::input(batch))?;
    scheduler.declare(TARGETS, Tensor::input(batch))?;
    scheduler.declare(LOSS, Tensor::output(bytes_of(1)))?;
    scheduler.declare(GRADIENT, Tensor::temporary(batch))?;
    for layer in 0..LAYERS {
        scheduler.declare(activation(layer + 1), Tensor::temporary(batch))?;
        scheduler.declare(weights(layer), Tensor::persistent(bytes_of(WIDTH)).name("weights"))?;
        scheduler.set(weights(layer), cast_slice(&[0f32; WIDTH]))?;
    }
    let losses = (0..STEPS).map(|number| step(&mut scheduler, number)).collect::<Result<_, _>>()?;
    let weights = (0..LAYERS).map(|layer| scheduler.get(weights(layer))).collect::<Result<_, _>>()?;
    Ok(Trained { losses, weights, stats: scheduler.stats() })
}

fn step(scheduler: &mut Scheduler, number: usize) -> Result<f32, BoxError> {
    let inputs = Vec::from_iter((0..BATCH * WIDTH).map(|at| ((at * (number + 1)) as f32).sin()));
    scheduler.set(activation(0), cast_slice(&inputs))?;
    scheduler.set(TARGETS, cast_slice(&Vec::from_iter(inputs.iter().map(|input| 2.0 * input))))?;

    for layer in 0..LAYERS {
        let reads = [activation(layer), weights(layer)];
        run(scheduler, "forward", kernels::forward, &reads, &[activation(layer + 1)])?;
    }
    run(scheduler, "loss", kernels::loss, &[activation(LAYERS), TARGETS], &[LOSS, GRADIENT])?;
    scheduler.release(TARGETS)?;
    for layer in (0..LAYERS).rev() {
        scheduler.release(activation(layer + 1))?;
        run(scheduler, "backward", kernels::backward, &[activation(layer)], &[GRADIENT, weights(layer)])?;
    }
    let loss = floats(&scheduler.get(LOSS)?)[0];
    scheduler.end_step()?;
    Ok(loss)
}

fn run(
    scheduler: &mut Scheduler,
    name: &str,
    kernel: Kernel,
    reads: &[u64],
    writes: &[u64],
) -> Result<(), BoxError> {
    let mut op = scheduler.before(name, reads, writes)?;
    Ok(kernels::launch(&mut op, kernel)?)
}
