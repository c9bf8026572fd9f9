//! Trains a small network twice: with no budget, and in half the memory that this took. The losses are bit-identical.
//!
//! The device is the host backend, whose streams are threads, so the copies really race with the arithmetic.

mod kernels;

use devheap::Heap;
use devheap::exec::{BoxError, Graph, Op, Options, Stats, Tensor, TensorId};
use devheap::host::HostDevice;

use self::kernels::{BATCH, Kernel, WIDTH};

const LAYERS: usize = 8;
const STEPS: usize = 30;
const ACTIVATION_BYTES: u64 = (BATCH * WIDTH * size_of::<f32>()) as u64;
const WEIGHT_BYTES: u64 = (WIDTH * WIDTH * size_of::<f32>()) as u64;

fn main() -> Result<(), BoxError> {
    let (losses, whole) = train(Options::new())?;
    let budget = whole.peak_resident_bytes / 2;
    let (losses_in_half, half) = train(Options::new().budget(budget))?;

    for (name, losses, stats) in [("no budget", &losses, whole), ("half", &losses_in_half, half)] {
        println!(
            "{name:>9}: loss {:.6} to {:.6}, at most {} bytes resident, {} bytes copied to the host",
            losses[0],
            losses[STEPS - 1],
            stats.peak_resident_bytes,
            stats.downloaded_bytes,
        );
    }
    assert!(losses[STEPS - 1] < losses[0] / 2.0, "the network learns");
    assert!(half.peak_resident_bytes <= budget);
    assert_eq!(losses.map(f32::to_bits), losses_in_half.map(f32::to_bits));
    Ok(())
}

/// The tensors that the host sets and gets.
struct Network {
    inputs: TensorId,
    targets: TensorId,
    weights: Vec<TensorId>,
    loss: TensorId,
}

fn describe_step(graph: &mut Graph<'_>) -> Network {
    let [inputs, targets] = [(); 2].map(|()| graph.tensor(Tensor::input(ACTIVATION_BYTES)));
    let weights: Vec<_> = (0..LAYERS).map(|_| graph.tensor(Tensor::persistent(WEIGHT_BYTES))).collect();
    let loss = graph.tensor(Tensor::output(size_of::<f32>() as u64));
    let activation = || Tensor::temporary(ACTIVATION_BYTES);
    let op = |name, kernel: Kernel| Op::device(name, move |op| kernels::launch(op, kernel));

    let mut activations = vec![inputs];
    for (layer, &weight) in weights.iter().enumerate() {
        let output = graph.tensor(activation());
        graph.push(op("forward", kernels::forward).reads([activations[layer], weight]).writes([output]));
        activations.push(output);
    }
    let mut gradient = graph.tensor(activation());
    graph.push(op("loss", kernels::loss).reads([activations[LAYERS], targets]).writes([loss, gradient]));
    for (layer, &weight) in weights.iter().enumerate().rev() {
        let (earlier, change) = (graph.tensor(activation()), graph.tensor(Tensor::temporary(WEIGHT_BYTES)));
        let reads = [activations[layer], activations[layer + 1], weight, gradient];
        graph.push(op("backward", kernels::backward).reads(reads).writes([earlier, change]));
        graph.push(op("descend", kernels::descend).reads([change]).writes([weight]));
        gradient = earlier;
    }
    Network { inputs, targets, weights, loss }
}

/// Teaches the network to negate and halve its input, and returns each step's loss.
fn train(options: Options) -> Result<([f32; STEPS], Stats), BoxError> {
    let heap = Heap::builder(HostDevice::new()?).build()?;
    let mut graph = Graph::new();
    let network = describe_step(&mut graph);
    let mut executor = graph.build(&heap, options)?;

    let mut rng = fastrand::Rng::with_seed(1);
    let mut noise = |len: usize| Vec::from_iter((0..len).map(|_| rng.f32() - 0.5));
    for &weight in &network.weights {
        let mut values = Vec::from_iter(noise(WIDTH * WIDTH).iter().map(|value| value / 16.0));
        values.iter_mut().step_by(WIDTH + 1).for_each(|diagonal| *diagonal += 1.0);
        executor.set(weight, bytemuck::cast_slice(&values))?;
    }
    let mut losses = [0.0; STEPS];
    for loss in &mut losses {
        let inputs = noise(BATCH * WIDTH);
        let targets = Vec::from_iter(inputs.iter().map(|input| input / -2.0));
        executor.set(network.inputs, bytemuck::cast_slice(&inputs))?;
        executor.set(network.targets, bytemuck::cast_slice(&targets))?;
        executor.run()?;
        *loss = bytemuck::pod_read_unaligned(&executor.get(network.loss)?);
    }
    Ok((losses, executor.stats()))
}
