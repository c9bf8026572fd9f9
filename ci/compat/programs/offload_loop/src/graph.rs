//! The same layers as a graph, for inference.

use bytemuck::cast_slice;
use devheap::exec::{ActivityKind, BoxError, Error, Graph, Op, Options, Tensor, TensorId};

use crate::kernels::{self, WIDTH, bytes_of, floats};

const LAYERS: usize = 8;

struct Network {
    graph: Graph<'static>,
    input: TensorId,
    weights: [TensorId; LAYERS],
    output: TensorId,
}

fn network() -> Network {
    let (mut graph, row) = (Graph::new(), bytes_of(WIDTH));
    let input = graph.tensor(Tensor::input(row));
    let weights = [(); LAYERS].map(|()| graph.tensor(Tensor::persistent(row)));
    let mut x = input;
    for (layer, weights) in weights.into_iter().enumerate() {
        let y = graph.tensor(if layer + 1 < LAYERS { Tensor::temporary(row) } else { Tensor::output(row) });
        let forward = Op::device(format!("layer {layer}"), |op| Ok(kernels::launch(op, kernels::forward)?));
        graph.push(forward.reads([x, weights]).writes([y]).in_place(x, y));
        x = y;
    }
    Network { graph, input, weights, output: x }
}

pub fn run() -> Result<(), BoxError> {
    let heap = devheap::open("host")?;
    let budget = match network().graph.build(&heap, Options::new().budget(1)) {
        Err(Error::BudgetTooSmall { smallest_budget_bytes, .. }) => smallest_budget_bytes,
        other => panic!("one byte is not refused as too small: {other:?}"),
    };
    assert!(budget < bytes_of(LAYERS * WIDTH));

    let Network { graph, input, weights, output } = network();
    let mut executor = graph.build(&heap, Options::new().budget(budget))?;
    let values = |layer: usize| [0.1 * layer as f32 - 0.3; WIDTH];
    for (layer, weights) in weights.into_iter().enumerate() {
        executor.set(weights, cast_slice(&values(layer)))?;
    }
    executor.start_profile()?;
    for step in 0..3 {
        let mut expected = Vec::from_iter((0..WIDTH).map(|at| ((at + step) as f32).cos()));
        executor.set(input, cast_slice(&expected))?;
        executor.run()?;
        for layer in 0..LAYERS {
            kernels::forward(&[&expected.clone(), &values(layer)], &mut [&mut expected]);
        }
        assert_eq!(floats(&executor.get(output)?), expected);
    }
    let profile = executor.finish_profile()?;
    assert_eq!(
        profile.iter().filter(|activity| matches!(activity.kind, ActivityKind::Op(_))).count(),
        3 * LAYERS
    );
    assert!(executor.stats().peak_resident_bytes <= budget);
    println!("ran a graph in {budget} bytes");
    Ok(())
}
