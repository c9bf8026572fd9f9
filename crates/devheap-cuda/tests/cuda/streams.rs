use std::ptr;
use std::time::Duration;

use devheap_backend::{BackendError, DeviceBackend, HostSpan, Priority};
use devheap_cuda::CudaDevice;
use devheap_cuda::cudarc::driver::sys::{self, CUstreamCaptureMode};

use crate::on_standin;

#[test]
fn streams_are_non_blocking_and_have_their_priority() {
    on_standin(|_| unsafe {
        let device = CudaDevice::open(0).unwrap();
        for (priority, expected) in [(Priority::Low, 0), (Priority::Normal, 0), (Priority::High, -5)] {
            let stream = device.create_stream(priority).unwrap();
            let (raw, mut number, mut flags) = (device.raw_stream(stream), 1, 0);
            sys::cuStreamGetPriority(raw, &mut number).result().unwrap();
            sys::cuStreamGetFlags(raw, &mut flags).result().unwrap();
            assert_eq!((number, flags), (expected, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32));
            device.release_stream(stream).unwrap();
        }
    });
}

#[test]
fn a_host_wait_gives_up_at_its_timeout() {
    on_standin(|driver| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let stream = device.create_stream(Priority::Normal).unwrap();
        let hold = driver.hold(device.raw_stream(stream));
        let marker = device.record_marker(stream).unwrap();
        for timeout in [Duration::ZERO, Duration::from_millis(5)] {
            assert_eq!(device.wait_on_host(marker, Some(timeout)), Ok(false));
        }
        drop(hold);
        assert_eq!(device.wait_on_host(marker, Some(Duration::MAX)), Ok(true));
        device.release_marker(marker).unwrap();
        device.release_stream(stream).unwrap();
    });
}

#[test]
fn events_are_reused_and_a_burst_is_not_hoarded() {
    on_standin(|driver| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let stream = device.create_stream(Priority::Normal).unwrap();
        (0..100).for_each(|_| device.release_marker(device.record_marker(stream).unwrap()).unwrap());
        assert_eq!(driver.calls_to("cuEventCreate"), 1);

        let burst: Vec<_> = (0..1500).map(|_| device.record_marker(stream).unwrap()).collect();
        burst.into_iter().for_each(|marker| device.release_marker(marker).unwrap());
        assert_eq!(driver.outstanding().events, 1024);
        device.release_stream(stream).unwrap();
    });
}

#[test]
fn a_capture_survives_the_backends_calls() {
    on_standin(|_| unsafe {
        const GLOBAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        let device = CudaDevice::open(0).unwrap();
        let [captured, other] = [(); 2].map(|()| device.create_stream(Priority::Normal).unwrap());
        let raw = device.raw_stream(captured);
        device.context().bind_to_thread().unwrap();
        sys::cuStreamBeginCapture_v2(raw, GLOBAL).result().unwrap();

        device.release_segment(device.allocate_segment(2 << 20).unwrap()).unwrap();
        device.release_pinned(device.allocate_pinned(100).unwrap()).unwrap();
        let memory = device.virtual_memory().unwrap();
        memory.release_page(memory.allocate_page().unwrap()).unwrap();
        let marker = device.record_marker(other).unwrap();
        assert_eq!(device.wait_on_host(marker, None), Ok(true));
        assert_eq!((device.has_passed(marker), device.is_idle(other)), (Ok(true), Ok(true)));

        assert_eq!(device.is_idle(captured), Ok(false));
        let marked = device.record_marker(captured).map(drop);
        let (segment, mut bytes) = (device.allocate_segment(2 << 20).unwrap(), [0u8; 4]);
        let (to, from) = (segment.span(0, 4), segment.span(4, 4));
        let host = HostSpan { start: bytes.as_mut_ptr(), pinned: None };
        for refused in [
            marked,
            device.synchronize(captured),
            device.wait_on_stream(captured, marker),
            device.fill(captured, to, 1),
            device.copy(captured, to, from),
            device.upload(captured, to, host),
            device.download(captured, host, from),
        ] {
            assert!(
                matches!(refused, Err(BackendError::Failed { reason, .. }) if reason.contains("captured"))
            );
        }

        let (mut mode, mut graph) = (GLOBAL, ptr::null_mut());
        sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().unwrap();
        assert_eq!(mode, GLOBAL);
        sys::cuStreamEndCapture(raw, &mut graph).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
        device.release_segment(segment).unwrap();
        device.release_marker(marker).unwrap();
        [captured, other].into_iter().for_each(|stream| device.release_stream(stream).unwrap());
    });
}
