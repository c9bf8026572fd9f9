use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::thread;

use devheap_standin::Parameter;

use crate::raw::{cuda_event, cuda_stream, expect_violation, with_cuda};

const NOT_READY: i32 = 600;
const PER_THREAD: u64 = 2;

fn function(name: &std::ffi::CStr) -> u64 {
    let module = get!(cuModuleLoadData(c".entry add_one() .entry poke() .entry unknown()".as_ptr()));
    get!(cuModuleGetFunction(module, name.as_ptr()))
}

#[test]
fn a_missing_wait_reads_stale_bytes_and_an_event_prevents_it() {
    with_cuda(|driver| {
        let (writer, reader, address, mut byte) =
            (cuda_stream(), cuda_stream(), get!(cuMemAlloc_v2(1)), 0_u8);
        let hold = driver.hold(writer);
        ok!(cuMemsetD8Async(address, 7, 1, writer));
        ok!(cuMemcpyDtoHAsync_v2(&raw mut byte, address, 1, reader));
        assert_eq!(byte, 0xCD);

        let event = cuda_event(writer);
        ok!(cuStreamWaitEvent(reader, event, 0));
        assert_eq!(call!(cuEventQuery(event)), NOT_READY);
        ok!(cuEventRecord(event, cuda_stream()));
        ok!(cuEventQuery(event));
        assert_eq!(call!(cuStreamQuery(reader)), NOT_READY, "a new record leaves earlier waits alone");
        drop(hold);
        ok!(cuMemcpyDtoHAsync_v2(&raw mut byte, address, 1, reader));
        assert_eq!(byte, 7);
    });
}

#[test]
fn a_plain_copy_from_pageable_memory_returns_before_it_lands() {
    with_cuda(|driver| {
        let (address, hold) = (get!(cuMemAlloc_v2(1)), driver.hold_all());
        ok!(cuMemcpyHtoD_v2(address, [7_u8].as_ptr(), 1));
        assert_eq!(driver.read(address, 1), [0xCD]);
        drop(hold);
        ok!(cuCtxSynchronize());
        assert_eq!(driver.read(address, 1), [7]);
    });
}

#[test]
fn the_legacy_stream_orders_with_blocking_streams_only() {
    with_cuda(|driver| {
        let blocking = get!(cuStreamCreate(0));
        let hold = driver.hold(0_u64);
        let states =
            [blocking, PER_THREAD, cuda_stream()].map(|stream| call!(cuEventQuery(cuda_event(stream))));
        assert_eq!(states, [NOT_READY, NOT_READY, 0]);
        drop(hold);
        ok!(cuCtxSynchronize());
        let _hold = driver.hold(blocking);
        assert_eq!(call!(cuEventQuery(cuda_event(0))), NOT_READY);
    });
}

#[test]
fn each_thread_has_its_own_per_thread_stream() {
    with_cuda(|driver| {
        let (context, _hold) = (get!(cuCtxGetCurrent()), driver.hold(PER_THREAD));
        assert_eq!(call!(cuStreamQuery(PER_THREAD)), NOT_READY);
        let other = thread::spawn(move || {
            ok!(cuCtxPushCurrent_v2(context));
            call!(cuStreamQuery(PER_THREAD))
        });
        assert_eq!(other.join().unwrap(), 0);
    });
}

#[test]
fn dead_handles_are_refused_until_their_values_come_back() {
    with_cuda(|_| {
        let (stream, event, mut ids) = (cuda_stream(), cuda_event(0), [0_u64; 2]);
        ok!(cuStreamGetId(stream, &raw mut ids[0]));
        ok!(cuStreamDestroy_v2(stream));
        ok!(cuEventDestroy_v2(event));
        refused!(cuStreamSynchronize(stream), 400, "not a live stream");
        refused!(cuEventQuery(event), 400, "not a live event");
        assert_eq!((cuda_stream(), cuda_event(0)), (stream, event));
        ok!(cuStreamGetId(stream, &raw mut ids[1]));
        assert_ne!(ids[0], ids[1]);
        get!(cuCtxCreate_v2(0, 0));
        refused!(cuEventRecord(event, cuda_stream()), 400, "different contexts");
    });
}

#[test]
fn priorities_are_clamped() {
    with_cuda(|_| {
        let mut priority = 0_i32;
        ok!(cuStreamGetPriority(get!(cuStreamCreateWithPriority(1, -100_i32)), &raw mut priority));
        assert_eq!(priority, -5);
    });
}

#[test]
fn a_host_callback_may_not_call_the_driver() {
    static ANSWER: AtomicI32 = AtomicI32::new(0);
    extern "C" fn callback(_: usize) {
        ANSWER.store(call!(cuInit(0)), SeqCst);
    }
    with_cuda(|_| {
        ok!(cuLaunchHostFunc(0, callback as *const (), 0));
        ok!(cuCtxSynchronize());
        assert_eq!(ANSWER.load(SeqCst), 800);
        expect_violation("callback");
    });
}

#[test]
fn a_launch_copies_its_arguments_and_uses_its_memory_at_once() {
    with_cuda(|driver| {
        let (address, mut values, mut count) = (get!(cuMemAlloc_v2(12)), [1.0_f32, 2.0, 3.0], 2_u32);
        ok!(cuMemcpyHtoD_v2(address, values.as_ptr(), 12));
        ok!(cuCtxSynchronize());
        let hold = driver.hold_all();
        let arguments = [&raw const address as u64, &raw const address as u64, &raw mut count as u64];
        ok!(cuLaunchKernel(function(c"add_one"), 1, 1, 1, 32, 1, 1, 0, 0, arguments.as_ptr(), 0));
        *std::hint::black_box(&mut count) = 3;
        refused!(cuMemFree_v2(address), 1, "under queued work");
        refused!(cuLaunchKernel(function(c"unknown"), 1, 1, 1, 1, 1, 1, 0, 0, 0, 0), 500, "registered");
        drop(hold);
        ok!(cuMemcpyDtoH_v2(values.as_mut_ptr(), address, 12));
        assert_eq!(values, [2.0, 3.0, 3.0]);
    });
}

#[test]
fn a_kernel_that_strays_loses_the_device() {
    with_cuda(|driver| {
        driver.register_kernel("poke", &[Parameter::Pointer], |launch, memory| {
            memory.write(launch.integer(0), &[0; 9])
        });
        let address = get!(cuMemAlloc_v2(8));
        ok!(cuLaunchKernel(function(c"poke"), 1, 1, 1, 1, 1, 1, 0, 0, [&raw const address].as_ptr(), 0));
        refused!(cuCtxSynchronize(), 700, "out of bounds");
        assert_eq!(call!(cuMemFree_v2(address)), 700);
    });
}

#[test]
fn only_timed_events_that_have_completed_have_a_time_between_them() {
    const INVALID_HANDLE: i32 = 400;
    with_cuda(|driver| {
        let (stream, mut time) = (cuda_stream(), 0_f32);
        let [first, second, unrecorded] = [(); 3].map(|()| get!(cuEventCreate(0)));
        ok!(cuEventRecord(first, stream));
        let hold = driver.hold(stream);
        ok!(cuEventRecord(second, stream));
        assert_eq!(call!(cuEventElapsedTime(&raw mut time, first, second)), NOT_READY);
        for unfit in [cuda_event(stream), unrecorded] {
            refused!(cuEventElapsedTime_v2(&raw mut time, unfit, second), INVALID_HANDLE, "untimed");
        }
        drop(hold);
        ok!(cuEventSynchronize(second));
        ok!(cuEventElapsedTime_v2(&raw mut time, second, first));
        assert!(time < 0.0);
    });
}
