use devheap::Heap;
use devheap::cuda::cudarc::driver::{
    CudaFunction, DeviceSlice, DriverError, LaunchConfig, PushKernelArg, sys,
};
use devheap::cuda::cudarc::nvrtc::Ptx;
use devheap::cuda::{CudaHeapExt, CudaJobExt, CudaStreamExt, ViewError};
use devheap::host::HostDevice;
use devheap_standin::Standin;

use crate::{contents, filled, on_standin, open};

fn add_one(heap: &Heap) -> CudaFunction {
    let ptx = Ptx::from_src(include_str!("../../examples/cuda_kernel/add_one.ptx"));
    heap.cuda_context().unwrap().load_module(ptx).unwrap().load_function("add_one").unwrap()
}

fn host_waits(driver: &Standin) -> u64 {
    driver.calls_to("cuStreamSynchronize") + driver.calls_to("cuCtxSynchronize")
}

#[test]
fn cudarc_copies_to_between_and_from_views() {
    on_standin(|_| {
        let stream = open(0).stream().unwrap();
        let (mut first, mut second) = (stream.alloc(12).unwrap(), stream.alloc(12).unwrap());
        let copied = stream.submit(&[], &mut [&mut first, &mut second], |job| unsafe {
            let (mut first, mut second) =
                (job.cuda_write::<u32>(0).unwrap(), job.cuda_write::<u32>(1).unwrap());
            let stream = job.cuda_stream().unwrap();
            stream.memcpy_htod(&[1, 2, 3], &mut first).unwrap();
            stream.memcpy_dtod(&first, &mut second).unwrap();
            stream.clone_dtoh(&second).unwrap()
        });
        assert_eq!(copied.unwrap(), [1, 2, 3]);
    });
}

#[test]
fn a_view_must_suit_its_elements() {
    on_standin(|_| {
        let stream = open(0).stream().unwrap();
        let (buffer, empty) = (stream.alloc(10).unwrap(), stream.alloc(0).unwrap());
        let (odd, address) = (buffer.view(2..10).unwrap(), buffer.address() + 2);
        let checked = stream.submit(&[&buffer, &odd, &empty], &mut [], |job| unsafe {
            assert_eq!(job.cuda_read::<u16>(0).unwrap().len(), 5);
            assert_eq!(job.cuda_read::<f64>(2).unwrap().len(), 0);
            assert!(matches!(job.cuda_read::<f32>(0), Err(ViewError::Length { len: 10, element_size: 4, .. })));
            assert!(matches!(job.cuda_read::<()>(2), Err(ViewError::Length { len: 0, element_size: 0, .. })));
            assert!(matches!(job.cuda_read::<f32>(1), Err(ViewError::Alignment { address: at, alignment: 4, .. }) if at == address));
            assert!(matches!(job.cuda_read::<u8>(3), Err(ViewError::Undeclared { index: 3, declared: 3, .. })));
            assert!(matches!(job.cuda_write::<u8>(0), Err(ViewError::Undeclared { index: 0, declared: 0, .. })));
        });
        checked.unwrap();
    });
}

#[test]
fn a_job_of_another_backend_has_no_views() {
    let stream = Heap::builder(HostDevice::new().unwrap()).build().unwrap().stream().unwrap();
    let error = stream
        .submit(&[&stream.alloc(4).unwrap()], &mut [], |job| unsafe { job.cuda_read::<u8>(0).unwrap_err() });
    assert_eq!(error, Ok(ViewError::NotCuda));
}

#[test]
fn a_launch_on_the_jobs_stream_does_not_block_and_protects_its_input() {
    on_standin(|driver| {
        let heap = open(0);
        let (add_one, home, compute) = (add_one(&heap), heap.stream().unwrap(), heap.stream().unwrap());
        let (input, mut output) = (filled(&home, 4, 0), compute.alloc(4).unwrap());
        let hold = driver.hold(compute.cuda_stream().unwrap().cu_stream());
        let launched = compute.submit(&[&input], &mut [&mut output], |job| unsafe {
            let (input, mut output) = (job.cuda_read::<f32>(0).unwrap(), job.cuda_write::<f32>(0).unwrap());
            let mut launch = job.cuda_stream().unwrap().launch_builder(&add_one);
            launch.arg(&mut output).arg(&input).arg(&1u32).launch(LaunchConfig::for_num_elems(1)).unwrap();
        });
        launched.unwrap();
        assert_eq!(host_waits(driver), 0);

        drop(input);
        let _next = filled(&home, 4, 0x42);
        home.synchronize().unwrap();
        drop(hold);
        assert_eq!(contents(&compute, &output), 1f32.to_ne_bytes());
    });
}

#[test]
fn a_launch_on_another_stream_is_ordered_and_protected() {
    on_standin(|driver| {
        driver.set_latency(std::time::Duration::from_millis(20));
        let heap = open(0);
        let (add_one, stream, other) = (add_one(&heap), heap.stream().unwrap(), heap.stream().unwrap());
        let (input, mut output) = (filled(&stream, 4, 0), stream.alloc(4).unwrap());
        let launched = stream.submit(&[&input], &mut [&mut output], |job| unsafe {
            let (input, mut output) = (job.cuda_read::<f32>(0).unwrap(), job.cuda_write::<f32>(0).unwrap());
            let mut launch = other.cuda_stream().unwrap().launch_builder(&add_one);
            launch.arg(&mut output).arg(&input).arg(&1u32);
            assert_eq!(driver.read(job.reads()[0].address, 4), [0; 4]);
            launch.launch(LaunchConfig::for_num_elems(1)).unwrap();
        });
        launched.unwrap();
        assert_eq!(driver.read(output.address(), 4), 1f32.to_ne_bytes());
    });
}

#[test]
fn a_copy_on_another_stream_is_ordered_and_protected() {
    on_standin(|driver| {
        driver.set_latency(std::time::Duration::from_millis(20));
        let heap = open(0);
        let (stream, other) = (heap.stream().unwrap(), heap.stream().unwrap());
        let (mut to, from) = (filled(&stream, 4, 1), filled(&stream, 4, 7));
        let copied = stream.submit(&[&from], &mut [&mut to], |job| unsafe {
            let (from, mut to) = (job.cuda_read::<u8>(0).unwrap(), job.cuda_write::<u8>(0).unwrap());
            other.cuda_stream().unwrap().memcpy_dtod(&from, &mut to).unwrap();
        });
        copied.unwrap();
        assert_eq!(driver.read(to.address(), 4), [7; 4]);
    });
}

#[test]
fn a_failure_that_cudarc_has_kept_does_not_cancel_the_wait_for_a_launch() {
    on_standin(|driver| {
        driver.set_latency(std::time::Duration::from_millis(20));
        let heap = open(0);
        let (add_one, stream, other) = (add_one(&heap), heap.stream().unwrap(), heap.stream().unwrap());
        let (input, mut output) = (filled(&stream, 4, 0), stream.alloc(4).unwrap());
        let launched = stream.submit(&[&input], &mut [&mut output], |job| unsafe {
            let input = job.cuda_read::<f32>(0).unwrap();
            let mut launch = other.cuda_stream().unwrap().launch_builder(&add_one);
            let output = job.writes()[0].address;
            launch.arg(&output).arg(&input).arg(&1u32).launch(LaunchConfig::for_num_elems(1)).unwrap();
            let failure = DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE);
            heap.cuda_context().unwrap().record_err::<()>(Err(failure));
        });
        launched.unwrap();
        assert_eq!(driver.read(output.address(), 4), 1f32.to_ne_bytes());
    });
}

#[test]
fn one_failed_wait_leaves_a_copy_on_another_stream_protected() {
    on_standin(|driver| {
        driver.set_latency(std::time::Duration::from_millis(20));
        let stream = open(0).stream().unwrap();
        let (other, mut to) = (stream.heap().stream().unwrap(), filled(&stream, 4, 1));
        let cleared = stream.submit(&[], &mut [&mut to], |job| {
            let mut to = unsafe { job.cuda_write::<u8>(0) }.unwrap();
            driver.fail_call_to("cuStreamSynchronize", 0, 999);
            other.cuda_stream().unwrap().memset_zeros(&mut to).unwrap();
        });
        cleared.unwrap();
        assert_eq!(driver.read(to.address(), 4), [0; 4]);
    });
}
