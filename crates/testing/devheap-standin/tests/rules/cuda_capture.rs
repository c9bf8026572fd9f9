use std::thread;

use crate::raw::{cuda_event, cuda_stream, with_cuda};

const GLOBAL: u32 = 0;
const THREAD_LOCAL: u32 = 1;
const RELAXED: u32 = 2;

fn end(stream: u64) -> (i32, u64) {
    let mut graph = 0_u64;
    (call!(cuStreamEndCapture(stream, &raw mut graph)), graph)
}

#[test]
fn captured_work_runs_at_each_launch_and_needs_its_memory() {
    with_cuda(|driver| {
        let (origin, forked, address) = (cuda_stream(), cuda_stream(), get!(cuMemAlloc_v2(2)));
        ok!(cuStreamBeginCapture_v2(origin, GLOBAL));
        ok!(cuMemsetD8Async(address, 7, 1, origin));
        ok!(cuStreamWaitEvent(forked, cuda_event(origin), 0));
        ok!(cuMemcpyDtoDAsync_v2(address + 1, address, 1, forked));
        ok!(cuStreamWaitEvent(origin, cuda_event(forked), 0));
        let executable = get!(cuGraphInstantiateWithFlags(end(origin).1, 0));
        ok!(cuCtxSynchronize());
        assert_eq!(driver.read(address, 2), [0xCD; 2]);
        for _ in 0..2 {
            driver.write(address, &[0; 2]);
            ok!(cuGraphLaunch(executable, origin));
            ok!(cuStreamSynchronize(origin));
            assert_eq!(driver.read(address, 2), [7; 2]);
        }
        ok!(cuMemFree_v2(address));
        refused!(cuGraphLaunch(executable, origin), 1, "not device memory");
    });
}

#[test]
fn the_two_modes_decide_whether_another_thread_may_allocate() {
    with_cuda(|driver| {
        let (context, stream) = (get!(cuCtxGetCurrent()), cuda_stream());
        for (capture_mode, thread_mode, is_allowed) in [
            (GLOBAL, GLOBAL, false),
            (GLOBAL, THREAD_LOCAL, true),
            (GLOBAL, RELAXED, true),
            (THREAD_LOCAL, GLOBAL, true),
        ] {
            ok!(cuStreamBeginCapture_v2(stream, capture_mode));
            let allocate = move || {
                let (mut mode, mut address) = (thread_mode, 0_u64);
                ok!(cuCtxSetCurrent(context));
                ok!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
                call!(cuMemAlloc_v2(&raw mut address, 64))
            };
            let seen =
                (thread::spawn(allocate).join().unwrap(), end(stream).0, driver.take_violations().len());
            assert_eq!(seen, if is_allowed { (0, 0, 0) } else { (900, 901, 1) });
        }
    });
}

#[test]
fn some_calls_invalidate_even_a_relaxed_capture() {
    with_cuda(|_| {
        let (stream, outside) = (get!(cuStreamCreate(0)), cuda_event(0));
        let breaches: [&dyn Fn(); 5] = [
            &|| refused!(cuStreamSynchronize(stream), 900, "is capturing"),
            &|| refused!(cuCtxSynchronize(), 900, "is capturing"),
            &|| refused!(cuEventQuery(cuda_event(stream)), 907, "recorded in a capture"),
            &|| refused!(cuStreamWaitEvent(stream, outside, 0), 905, "outside the capture"),
            &|| refused!(cuEventRecord(outside, 0), 906, "legacy stream"),
        ];
        for breach in breaches {
            let mut status = 0_u32;
            ok!(cuStreamBeginCapture_v2(stream, RELAXED));
            assert_eq!(call!(cuStreamIsCapturing(0, &raw mut status)), 906);
            ok!(cuStreamIsCapturing(stream, &raw mut status));
            assert_eq!(status, 1);
            breach();
            assert_eq!(end(stream), (901, 0));
        }
    });
}

#[test]
fn a_forked_stream_must_join_before_the_capture_ends() {
    with_cuda(|_| {
        let (origin, forked, address, mut graph) =
            (cuda_stream(), cuda_stream(), get!(cuMemAlloc_v2(1)), 0_u64);
        ok!(cuStreamBeginCapture_v2(origin, GLOBAL));
        let event = cuda_event(origin);
        ok!(cuStreamWaitEvent(forked, event, 0));
        ok!(cuMemsetD8Async(address, 0, 1, forked));
        refused!(cuStreamEndCapture(origin, &raw mut graph), 904, "not joined");
        refused!(cuStreamWaitEvent(forked, event, 0), 1, "has ended");
    });
}
