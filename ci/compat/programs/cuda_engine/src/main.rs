//! An engine that already has a cudarc context and streams, and takes its memory from devheap.

use anyhow::{Result, bail, ensure};
use cudarc::driver::{CudaContext, CudaFunction, LaunchConfig, PushKernelArg};
use devheap::cuda::{CudaDevice, CudaHeapExt, CudaJobExt};
use devheap::{Buffer, Cause, Error, Heap, Stream, StreamOptions};

const BUDGET: u64 = 16 << 20;
const COUNT: u32 = 1 << 16;
const BYTES: u64 = COUNT as u64 * 4;

fn main() -> Result<()> {
    let context = CudaContext::new(0)?;
    let (own_compute, own_copy) = (context.new_stream()?, context.new_stream()?);
    let kernel = context.load_module(include_str!("add_one.ptx").into())?.load_function("add_one")?;

    let heap = Heap::builder(CudaDevice::adopt(&context)?).budget(BUDGET).build()?;
    let compute = heap.adopt_cuda_stream(&own_compute, StreamOptions::new())?;
    let copy = heap.adopt_cuda_stream(&own_copy, StreamOptions::new())?;

    step(&heap, &compute, &copy, &kernel)?;
    run_out_of_memory(&compute)?;
    step(&heap, &compute, &copy, &kernel)?;

    drop((compute, copy));
    ensure!(heap.stats().live_bytes == 0, "a buffer outlived its step");
    drop(heap);

    // The context and the streams are still the engine's.
    for stream in [own_compute, own_copy] {
        let numbers = stream.clone_htod(&[1u32, 2, 3])?;
        ensure!(stream.clone_dtoh(&numbers)? == [1, 2, 3]);
    }
    Ok(())
}

/// Uploads on one stream, computes on the other, and downloads on the first.
fn step(heap: &Heap, compute: &Stream, copy: &Stream, kernel: &CudaFunction) -> Result<()> {
    let numbers: Vec<f32> = (0..COUNT).map(|number| number as f32).collect();
    let mut staging = heap.pinned(BYTES)?;
    staging.copy_from_slice(bytemuck::cast_slice(&numbers));
    let mut input = copy.alloc(BYTES)?;
    copy.upload(&mut input, staging)?;

    let mut output = compute.alloc(BYTES)?;
    add_one(compute, kernel, &input, &mut output)?;
    drop(input);

    let bytes = copy.download(&output, heap.pinned(BYTES)?)?.wait()?;
    let sums: &[f32] = bytemuck::cast_slice(&bytes);
    ensure!(sums.iter().copied().eq(numbers.iter().map(|number| number + 1.0)), "the sums are wrong");
    Ok(())
}

fn add_one(stream: &Stream, kernel: &CudaFunction, input: &Buffer, output: &mut Buffer) -> Result<()> {
    stream.submit(&[input], &mut [output], |job| {
        // SAFETY: the views are used only on the job's stream, which is not being captured.
        let (input, mut output) = unsafe { (job.cuda_read::<f32>(0)?, job.cuda_write::<f32>(0)?) };
        let mut launch = job.cuda_stream()?.launch_builder(kernel);
        launch.arg(&mut output).arg(&input).arg(&COUNT);
        // SAFETY: these are the kernel's arguments, and both buffers hold `COUNT` numbers.
        unsafe { launch.launch(LaunchConfig::for_num_elems(COUNT)) }?;
        Ok(())
    })?
}

fn run_out_of_memory(stream: &Stream) -> Result<()> {
    let cache = stream.alloc(BUDGET / 4 * 3)?;
    match stream.alloc(BUDGET / 2) {
        Err(Error::OutOfMemory(report)) => ensure!(report.cause == Cause::Full, "{report}"),
        other => bail!("expected to run out of memory, not {other:?}"),
    }
    drop(cache);
    stream.alloc(BUDGET / 2)?;
    Ok(())
}
