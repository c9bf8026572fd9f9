//! A CUDA graph that allocates while it is captured, and is launched after the heap has moved on.

use anyhow::{Context, Result};
use devheap::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use devheap::cuda::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use devheap::cuda::cudarc::nvrtc::Ptx;
use devheap::cuda::{CudaHeapExt, CudaJobExt, CudaStreamExt};
use devheap::{BackendKind, Buffer, Heap, Stream};

use super::Subject;
use super::stamped::{Stamped, count_damaged};
use crate::finding::{Finding, Verdict, size};

const PTX: &str = include_str!("../../../../crates/devheap/examples/cuda_kernel/add_one.ptx");
const LAUNCHES: u32 = 3;
const BYSTANDERS: usize = 4;

pub fn run(subject: Subject) -> Result<Finding> {
    if subject.name.backend != BackendKind::Cuda {
        return Ok(Finding::new(Verdict::Skipped, "only CUDA has graphs"));
    }
    // Over a page, so that the heap grows during the capture. Every number stays exact as an `f32`.
    let count: u32 = if subject.quick { 600_001 } else { 8_000_003 };
    let bytes = u64::from(count) * size_of::<f32>() as u64;
    let heap = Heap::builder(subject.name.open()?).build()?;
    let kernel = heap.cuda_context()?.load_module(Ptx::from_src(PTX))?.load_function("add_one")?;
    let (stream, pool) = (heap.stream()?, heap.graph_pool()?);
    let (cuda_stream, mut input) = (stream.cuda_stream()?, stream.alloc(bytes)?);
    let reserved_before = heap.stats().reserved_bytes;

    // SAFETY: the driver's capture lies within this one, and `graph` outlives its launches.
    let capture = unsafe { stream.begin_capture(&pool) }?;
    // The strictest mode, and PyTorch's default.
    cuda_stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let scratch = add_one(&stream, &kernel, &input, count)?;
    let mut output = add_one(&stream, &kernel, &scratch, count)?;
    drop(scratch);
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let executable = cuda_stream.end_capture(flags)?.context("the capture made no graph")?;
    let graph = capture.end();
    let grown = heap.stats().reserved_bytes.saturating_sub(reserved_before);

    let mut faults = Vec::new();
    for launch in 1..=LAUNCHES {
        heap.trim()?;
        let bystanders = (0..BYSTANDERS).map(|number| Stamped::new(&stream, bytes, number));
        let bystanders = bystanders.collect::<Result<Vec<_>, _>>()?;
        let numbers = (0..count).map(|index| (index + 10 * launch) as f32);
        let mut pinned = heap.pinned(bytes)?;
        pinned
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(numbers.clone())
            .for_each(|(to, number)| *to = number.to_le_bytes());
        let upload = stream.upload(&mut input, pinned)?;
        graph.submit(&stream, &[&input], &mut [&mut output], |_| executable.launch())??;
        let sums = stream.download(&output, upload.wait()?)?.wait()?;

        let pairs = sums.as_chunks().0.iter().zip(numbers);
        let wrong = pairs.filter(|&(&sum, number)| f32::from_le_bytes(sum) != number + 2.0).count();
        if wrong > 0 {
            faults.push(format!("launch {launch} gave {wrong} wrong numbers"));
        }
        if count_damaged(&bystanders, &stream)? > 0 {
            faults.push(format!("another buffer lost its contents during launch {launch}"));
        }
    }
    let summary = format!("{LAUNCHES} launches gave right results, and left other buffers alone");
    Ok(Finding::unless(&faults, summary)
        .with("Numbers checked after each launch", count)
        .with("Reserved during the capture", size(grown)))
}

/// A new buffer, with one added to each of the `count` numbers that `input` holds.
fn add_one(stream: &Stream, kernel: &CudaFunction, input: &Buffer, count: u32) -> Result<Buffer> {
    let mut output = stream.alloc(input.len())?;
    stream.submit(&[input], &mut [&mut output], |job| -> Result<()> {
        let (to, from) = (job.writes()[0].address, job.reads()[0].address);
        let mut launch = job.cuda_stream()?.launch_builder(kernel);
        launch.arg(&to).arg(&from).arg(&count);
        // SAFETY: these are the kernel's parameters, and both buffers hold `count` numbers.
        unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }?;
        Ok(())
    })??;
    Ok(output)
}

#[cfg(test)]
mod tests {
    use devheap_standin::Standin;

    use super::*;
    use crate::checks::on_standin;

    #[test]
    fn a_launch_that_leaves_the_last_ones_results_fails() {
        let skip_a_launch = |driver: &Standin| driver.fail_call_to("cuGraphLaunch", 1, 0);
        on_standin(skip_a_launch, run, |finding| {
            assert_eq!(
                (finding.verdict, &*finding.summary),
                (Verdict::Failed, "launch 2 gave 600001 wrong numbers")
            );
        });
    }

    #[test]
    fn a_bystander_without_its_contents_fails() {
        let skip_a_fill = |driver: &Standin| driver.fail_call_to("cuMemsetD8Async", 3, 0);
        on_standin(skip_a_fill, run, |finding| finding.assert_is(Verdict::Failed, "during launch 1"));
    }
}
