//! Uploads numbers on one stream, adds one to each with a cudarc kernel on another, and checks the result.
//!
//! `cargo run -p devheap --features cuda --example cuda_kernel`

use std::error::Error;

use devheap::Heap;
use devheap::cuda::cudarc::driver::{LaunchConfig, PushKernelArg};
use devheap::cuda::cudarc::nvrtc::Ptx;
use devheap::cuda::{CudaDevice, CudaHeapExt, CudaJobExt};

/// More than a page of them, and no multiple of the block size.
const COUNT: u32 = 1_000_003;

/// Runs the example on the first device.
pub fn main() -> Result<(), Box<dyn Error>> {
    let heap = Heap::builder(CudaDevice::open(0)?).build()?;
    let (compute, copy) = (heap.stream()?, heap.stream()?);
    let module = heap.cuda_context()?.load_module(Ptx::from_src(include_str!("add_one.ptx")))?;
    let add_one = module.load_function("add_one")?;

    let numbers: Vec<f32> = (0..COUNT).map(|number| number as f32).collect();
    let bytes = size_of_val(&numbers[..]) as u64;
    let mut staging = heap.pinned(bytes)?;
    staging.copy_from_slice(bytemuck::cast_slice(&numbers));
    let mut input = copy.alloc(bytes)?;
    let upload = copy.upload(&mut input, staging)?;

    // The launch waits for the upload, on the device.
    let mut output = compute.alloc(bytes)?;
    compute.submit(&[&input], &mut [&mut output], |job| -> Result<(), Box<dyn Error>> {
        // SAFETY: the views are used only on the job's stream, which is not being captured.
        let (input, mut output) = unsafe { (job.cuda_read::<f32>(0)?, job.cuda_write::<f32>(0)?) };
        let mut launch = job.cuda_stream()?.launch_builder(&add_one);
        launch.arg(&mut output).arg(&input).arg(&COUNT);
        // SAFETY: these are the kernel's parameters, and both views have `COUNT` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(COUNT)) }?;
        Ok(())
    })??;
    // This returns at once, and the bytes are reused only after the kernel.
    drop(input);

    let result = copy.download(&output, upload.wait()?)?.wait()?;
    let sums: &[f32] = bytemuck::cast_slice(&result);
    if let Some((number, sum)) = numbers.iter().zip(sums).find(|&(&number, &sum)| sum != number + 1.0) {
        return Err(format!("{number} plus one came back as {sum}").into());
    }
    println!("added one to {} numbers on {}", sums.len(), heap.backend().info().name);
    Ok(())
}
