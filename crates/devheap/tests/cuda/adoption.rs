use std::sync::Arc;
use std::{ptr, thread};

use devheap::cuda::cudarc::driver::{CudaContext, result, sys};
use devheap::cuda::{CudaDevice, CudaHeapExt, CudaStreamExt};
use devheap::host::HostDevice;
use devheap::{Heap, StreamOptions};

use crate::{MIB, contents, current_context, filled, on_standin, open};

/// A context that is not a primary one, and is current nowhere.
fn plain_context(ordinal: i32) -> sys::CUcontext {
    let (mut context, driver) = (ptr::null_mut(), unsafe { sys::culib() });
    result::init().unwrap();
    // Each version of cudarc binds another `cuCtxCreate`.
    type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, i32) -> u32;
    unsafe {
        assert_eq!(driver.get::<Create>("cuCtxCreate_v2").unwrap()(&mut context, 0, ordinal), 0);
        sys::cuCtxPopCurrent_v2(ptr::null_mut()).result().unwrap();
    }
    context
}

#[test]
fn cudarcs_context_and_stream_are_kept_alive() {
    on_standin(|driver| {
        let context = CudaContext::new(1).unwrap();
        let (theirs, heap) =
            (context.new_stream().unwrap(), Heap::builder(CudaDevice::adopt(&context).unwrap()));
        let heap = heap.build().unwrap();
        let stream = heap.adopt_cuda_stream(&theirs, StreamOptions::new()).unwrap();
        assert!(Arc::ptr_eq(heap.cuda_context().unwrap(), &context));
        assert!(Arc::ptr_eq(stream.cuda_stream().unwrap(), &theirs));
        drop((context, theirs));

        thread::spawn(move || {
            assert_eq!(contents(&stream, &filled(&stream, 100, 7)), [7; 100]);
            assert!(driver.free_bytes(1) < driver.free_bytes(0));
            drop((stream, heap));
            assert_eq!(current_context(), None);
        })
        .join()
        .unwrap();
    });
}

#[test]
fn a_green_contexts_stream_is_adopted_by_its_devices_heap_alone() {
    on_standin(|driver| {
        let (heap, other) = (open(0), open(1));
        let (mut green, mut raw) = (ptr::null_mut(), ptr::null_mut());
        unsafe {
            sys::cuGreenCtxCreate(&mut green, ptr::null_mut(), 0, 1).result().unwrap();
            sys::cuGreenCtxStreamCreate(&mut raw, green, 1, 0).result().unwrap();
        }
        let refusal = unsafe { other.adopt_raw_cuda_stream(raw, StreamOptions::new()) }.unwrap_err();
        assert!(refusal.to_string().contains("another CUDA context"), "{refusal}");

        let (stream, plain) = (
            unsafe { heap.adopt_raw_cuda_stream(raw, StreamOptions::new()) }.unwrap(),
            heap.stream().unwrap(),
        );
        driver.set_latency(std::time::Duration::from_millis(20));
        assert_eq!(contents(&plain, &filled(&stream, 100, 7)), [7; 100]);
        drop(stream);
        heap.cuda_context().unwrap().bind_to_thread().unwrap();
        unsafe {
            sys::cuStreamDestroy_v2(raw).result().unwrap();
            sys::cuGreenCtxDestroy(green).result().unwrap();
        }
    });
}

#[test]
fn the_last_owner_of_a_plain_context_destroys_it_and_keeps_its_own() {
    on_standin(|_| {
        let theirs = unsafe { CudaContext::from_raw_context(1, 1, plain_context(1)) }.unwrap();
        let device = CudaDevice::adopt(&theirs).unwrap();
        drop(theirs);
        let own = CudaContext::new(0).unwrap();
        drop(device);
        assert_eq!(current_context(), Some(own.cu_ctx()));
    });
}

#[test]
fn a_raw_context_and_stream_stay_the_callers() {
    on_standin(|driver| unsafe {
        let context = plain_context(1);
        result::ctx::set_current(context).unwrap();
        let theirs = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
        result::ctx::set_current(ptr::null_mut()).unwrap();

        let heap = Heap::builder(CudaDevice::adopt_raw(context).unwrap()).build().unwrap();
        assert_eq!(heap.cuda_context().unwrap().ordinal(), 1);
        let stream = heap.adopt_raw_cuda_stream(theirs, StreamOptions::new()).unwrap();
        assert_eq!(contents(&stream, &filled(&stream, 100, 7)), [7; 100]);
        drop((stream, heap));
        assert_eq!(current_context(), None);
        assert_eq!((driver.outstanding().contexts, driver.outstanding().streams), (1, 1));

        result::ctx::set_current(context).unwrap();
        result::stream::destroy(theirs).unwrap();
        sys::cuCtxDestroy_v2(context).result().unwrap();
    });
}

#[test]
fn a_stream_of_another_context_is_refused() {
    on_standin(|_| {
        let (heap, other) = (open(0), CudaContext::new(1).unwrap());
        let (theirs, options) = (other.new_stream().unwrap(), StreamOptions::new());
        for refused in [
            heap.adopt_cuda_stream(&theirs, options),
            heap.adopt_cuda_stream(&other.default_stream(), options),
            unsafe { heap.adopt_raw_cuda_stream(theirs.cu_stream(), options) },
        ] {
            assert!(refused.unwrap_err().to_string().contains("another CUDA context"));
        }
    });
}

#[test]
fn the_legacy_stream_is_the_heaps_contexts_whichever_is_current() {
    on_standin(|_| {
        let (heap, _current) = (open(0), CudaContext::new(1).unwrap());
        let stream = unsafe { heap.adopt_raw_cuda_stream(ptr::null_mut(), StreamOptions::new()) }.unwrap();
        assert_eq!(contents(&stream, &filled(&stream, 100, 7)), [7; 100]);
    });
}

#[test]
fn work_on_a_per_thread_stream_is_protected_from_other_threads() {
    on_standin(|driver| {
        let heap = open(0);
        let context = heap.cuda_context().unwrap();
        let per_thread = context.per_thread_stream();
        let stream = heap.adopt_cuda_stream(&per_thread, StreamOptions::new()).unwrap();
        let fill_on_this_thread = |address, byte| {
            context.bind_to_thread().unwrap();
            driver.queue_fill(per_thread.cu_stream(), address, MIB, byte);
        };

        let first = stream.alloc(MIB).unwrap();
        let address = first.address();
        context.bind_to_thread().unwrap();
        let hold = driver.hold(per_thread.cu_stream());
        fill_on_this_thread(address, 1);
        let second = thread::scope(|scope| {
            let reuse = scope.spawn(|| {
                drop(first);
                let second = stream.alloc(MIB).unwrap();
                fill_on_this_thread(second.address(), 2);
                // Gives the second fill the time to run, if nothing held it back.
                thread::sleep(std::time::Duration::from_millis(20));
                second
            });
            reuse.join().unwrap()
        });
        drop(hold);
        assert_eq!(second.address(), address);
        assert!(contents(&stream, &second).iter().all(|&byte| byte == 2));
    });
}

#[test]
fn a_stream_lives_as_long_as_a_cudarc_handle_of_it() {
    on_standin(|driver| {
        let heap = open(0);
        let kept = heap.stream().unwrap().cuda_stream().unwrap().clone();
        assert_eq!(driver.outstanding().streams, 1);
        kept.synchronize().unwrap();
        drop(kept);
    });
}

#[test]
fn two_devices_work_side_by_side() {
    on_standin(|driver| {
        let streams = [0, 1].map(|ordinal| open(ordinal).stream().unwrap());
        let baseline = driver.free_bytes(0);
        let buffers = [filled(&streams[0], 2 * MIB, 1), filled(&streams[1], 6 * MIB, 2)];
        assert_eq!([0, 1].map(|device| baseline - driver.free_bytes(device)), [2 * MIB, 6 * MIB]);
        for ((stream, buffer), byte) in streams.iter().zip(&buffers).zip([1, 2]) {
            assert!(contents(stream, buffer).iter().all(|&found| found == byte));
        }
        assert_eq!(current_context(), None);
    });
}

#[test]
fn a_heap_of_another_backend_is_an_error() {
    let heap = Heap::builder(HostDevice::new().unwrap()).build().unwrap();
    assert_eq!(heap.cuda_context().unwrap_err().to_string(), "the device does not support CUDA handles");
    assert!(heap.stream().unwrap().cuda_stream().is_err());
    assert!(unsafe { heap.adopt_raw_cuda_stream(ptr::null_mut(), StreamOptions::new()) }.is_err());
}
