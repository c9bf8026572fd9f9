use std::ptr;

use devheap_backend::{BackendError, DeviceBackend, HostSpan, Priority, Result, StreamHandle};
use devheap_cuda::CudaDevice;
use devheap_cuda::cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL};

use crate::on_standin;

/// Captures `work` on `stream`. The capture must survive it.
unsafe fn capture(device: &CudaDevice, stream: StreamHandle, work: impl FnOnce()) {
    let (raw, mut graph) = (unsafe { device.raw_stream(stream) }, ptr::null_mut());
    device.context().bind_to_thread().unwrap();
    unsafe { sys::cuStreamBeginCapture_v2(raw, CU_STREAM_CAPTURE_MODE_GLOBAL) }.result().unwrap();
    work();
    unsafe { sys::cuStreamEndCapture(raw, &mut graph) }.result().unwrap();
    unsafe { sys::cuGraphDestroy(graph) }.result().unwrap();
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>) {
    let is_refused =
        matches!(&result, Err(BackendError::Failed { reason, .. }) if reason.contains("captured"));
    assert!(is_refused, "{result:?}");
}

#[test]
fn a_declared_capture_takes_work_and_refuses_what_would_spoil_it() {
    on_standin(|driver| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let streams = [(); 3].map(|()| device.create_stream(Priority::Normal).unwrap());
        let [origin, fork, bystander] = streams;
        let (segment, mut bytes) = (device.allocate_segment(2 << 20).unwrap(), [0u8; 4]);
        let (first, second) = (segment.span(0, 4), segment.span(4, 4));
        let host = HostSpan { start: bytes.as_mut_ptr(), pinned: None };
        device.declare_capture(origin, true).unwrap();
        device.declare_capture(fork, true).unwrap();
        let (outside, mut joined) = (device.record_marker(origin).unwrap(), None);

        capture(&device, origin, || {
            device.fill(origin, first, 1).unwrap();
            let forked = device.record_marker(origin).unwrap();
            assert_refused(device.has_passed(forked));
            assert_refused(device.wait_on_host(forked, None));
            assert_refused(device.wait_on_stream(bystander, forked));
            assert_refused(device.wait_on_stream(origin, outside));
            assert_refused(device.upload(origin, first, host));
            assert_refused(device.download(origin, host, first));
            assert_refused(device.synchronize(origin));
            device.wait_on_stream(fork, forked).unwrap();
            device.release_marker(forked).unwrap();
            device.copy(fork, second, first).unwrap();
            device.wait_on_stream(origin, *joined.insert(device.record_marker(fork).unwrap())).unwrap();
        });
        assert_refused(device.has_passed(joined.unwrap()));
        assert_eq!(device.wait_on_host(outside, None), Ok(true));
        device.release_marker(joined.unwrap()).unwrap();
        assert_eq!(driver.outstanding().events, 1, "captured events are not kept for reuse");

        device.declare_capture(origin, false).unwrap();
        capture(&device, origin, || assert_refused(device.fill(origin, first, 1)));
        device.release_marker(outside).unwrap();
        device.release_segment(segment).unwrap();
        streams.into_iter().for_each(|stream| device.release_stream(stream).unwrap());
    });
}

#[test]
fn no_default_stream_can_be_captured() {
    on_standin(|_| unsafe {
        let device = CudaDevice::open(0).unwrap();
        for raw in 0..=2 {
            let stream = device.adopt_raw_stream(raw).unwrap();
            let refusal = BackendError::Unsupported("capturing a default stream");
            assert_eq!(device.declare_capture(stream, true), Err(refusal));
            assert_eq!(device.declare_capture(stream, false), Ok(()));
            device.release_stream(stream).unwrap();
        }
    });
}

#[test]
fn each_capture_has_a_number_of_its_own() {
    on_standin(|_| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let streams = [(); 2].map(|()| device.create_stream(Priority::Normal).unwrap());
        let ids = || streams.map(|stream| device.capture_id(stream).unwrap());
        let mut seen = [ids(); 2];
        seen.iter_mut().for_each(|seen| capture(&device, streams[0], || *seen = ids()));
        assert!(matches!(seen, [[Some(one), None], [Some(other), None]] if one != other), "{seen:?}");
        assert_eq!(ids(), [None, None]);
        streams.into_iter().for_each(|stream| device.release_stream(stream).unwrap());
    });
}
