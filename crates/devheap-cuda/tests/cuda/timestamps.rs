use std::time::Duration;

use devheap_backend::{BackendError, DeviceBackend, Priority};
use devheap_cuda::CudaDevice;
use devheap_cuda::cudarc::driver::sys::{self, CUstreamCaptureMode};

use crate::on_standin;

#[test]
fn timestamps_count_the_devices_time_and_reuse_only_their_own_events() {
    const LATENCY: Duration = Duration::from_millis(5);
    on_standin(|driver| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let stream = device.create_stream(Priority::Normal).unwrap();
        device.release_marker(device.record_marker(stream).unwrap()).unwrap();
        for _ in 0..2 {
            let from = device.record_timestamp(stream).unwrap();
            device.synchronize(stream).unwrap();
            std::thread::sleep(LATENCY);
            let to = device.record_timestamp(stream).unwrap();
            assert!((LATENCY..LATENCY * 1000).contains(&device.elapsed(from, to).unwrap()));
            [from, to].into_iter().for_each(|timestamp| device.release_timestamp(timestamp).unwrap());
        }
        assert_eq!(driver.calls_to("cuEventCreate"), 3);
        device.release_stream(stream).unwrap();
    });
}

#[test]
fn a_capture_refuses_timestamps_and_survives_those_of_other_streams() {
    on_standin(|_| unsafe {
        let device = CudaDevice::open(0).unwrap();
        device.context().bind_to_thread().unwrap();
        let [captured, other] = [(); 2].map(|()| device.create_stream(Priority::Normal).unwrap());
        let (raw, mut graph) = (device.raw_stream(captured), std::ptr::null_mut());
        device.declare_capture(captured, true).unwrap();
        sys::cuStreamBeginCapture_v2(raw, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
            .result()
            .unwrap();

        assert!(matches!(device.record_timestamp(captured), Err(BackendError::Failed { .. })));
        let timestamp = device.record_timestamp(other).unwrap();
        assert_eq!(device.elapsed(timestamp, timestamp), Ok(Duration::ZERO));
        device.release_timestamp(timestamp).unwrap();

        sys::cuStreamEndCapture(raw, &mut graph).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
        [captured, other].into_iter().for_each(|stream| device.release_stream(stream).unwrap());
    });
}
