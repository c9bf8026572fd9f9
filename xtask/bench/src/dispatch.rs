//! What it costs the host to dispatch an op, beyond the driver's calls.

use std::hint::black_box;
use std::sync::Arc;

use anyhow::Result;
use devheap::exec::{Graph, Op, Options, Tensor};
use devheap::{Buffer, Heap, Readable, Writable};
use devheap_trace::graph::{Kind, OpGraph};

use crate::inert::Inert;
use crate::timing::{cpu_time, warm_median_ns};

fn heap() -> Result<Heap> {
    Ok(Heap::builder(Arc::new(Inert::new())).build()?)
}

/// Nanoseconds an op through the executor, with closures that do nothing.
pub fn executor_ns(file: &OpGraph, options: Options) -> Result<f64> {
    let mut graph = Graph::new();
    let tensors = file.tensors().iter().map(|tensor| {
        graph.tensor(match tensor.kind {
            Kind::Parameter | Kind::State => Tensor::persistent(tensor.size),
            Kind::Input => Tensor::input(tensor.size),
            Kind::Temporary => Tensor::temporary(tensor.size),
            Kind::Output => Tensor::output(tensor.size),
        })
    });
    let ids: Vec<_> = tensors.collect();
    for op in file.ops() {
        let ids_of = |tensors: &[usize]| Vec::from_iter(tensors.iter().map(|&tensor| ids[tensor]));
        let nothing = Op::device(op.name.clone(), |op| Ok(op.submit(|job| _ = black_box(job))?));
        graph.push(nothing.reads(ids_of(&op.reads)).writes(ids_of(&op.writes)).duration(op.duration));
    }
    let of_kind = |wanted: fn(Kind) -> bool| {
        Vec::from_iter(
            ids.iter().zip(file.tensors()).filter(|(_, tensor)| wanted(tensor.kind)).map(|(&id, _)| id),
        )
    };

    let mut executor = graph.build(&heap()?, options)?;
    of_kind(Kind::is_persistent).into_iter().try_for_each(|id| executor.set_with(id, |_| ()))?;
    let inputs = of_kind(|kind| kind == Kind::Input);
    warm_median_ns(file.ops().len() as u64, || {
        cpu_time(|| {
            inputs.iter().try_for_each(|&id| executor.set_with(id, |_| ()))?;
            Ok(executor.run()?)
        })
    })
}

/// Nanoseconds an op for a loop that only gives each op's tensors to `Stream::submit`.
pub fn submit_ns(file: &OpGraph) -> Result<f64> {
    let stream = heap()?.stream()?;
    let buffers = file.tensors().iter().map(|tensor| stream.alloc(tensor.size));
    let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    // A write borrows its buffer exclusively, so each op writes buffers of its own and the lists can be made once.
    let written = file.ops().iter().map(|op| op.writes.iter().map(|_| stream.alloc(1)).collect());
    let mut written = written.collect::<Result<Vec<Vec<Buffer>>, _>>()?;
    let lists = file.ops().iter().zip(&mut written).map(|(op, written)| {
        let only_read = op.reads.iter().filter(|tensor| !op.writes.contains(tensor));
        let reads = Vec::from_iter(only_read.map(|&tensor| &buffers[tensor] as &dyn Readable));
        (reads, Vec::from_iter(written.iter_mut().map(|buffer| buffer as &mut dyn Writable)))
    });
    let mut lists: Vec<_> = lists.collect();
    warm_median_ns(file.ops().len() as u64, || {
        cpu_time(|| {
            for (reads, writes) in &mut lists {
                stream.submit(reads, writes, |job| _ = black_box(job))?;
            }
            Ok(())
        })
    })
}
