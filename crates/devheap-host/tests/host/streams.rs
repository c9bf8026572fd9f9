use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use devheap_backend::{BackendError, DeviceBackend, Priority, Result, StreamHandle};
use devheap_host::HostDevice;

use crate::MIB;

fn open<const N: usize>() -> (Arc<HostDevice>, [StreamHandle; N]) {
    let device = HostDevice::new().unwrap();
    let streams = [(); N].map(|()| device.create_stream(Priority::Normal).unwrap());
    (device, streams)
}

/// Launches a kernel that raises the returned flag.
fn launch_flag(device: &HostDevice, stream: StreamHandle) -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    let raised = Arc::clone(&flag);
    device.launch(stream, move || raised.store(true, SeqCst)).map(|()| flag)
}

#[test]
fn a_held_stream_blocks_its_waiters_but_no_call_and_no_other_stream() -> Result<()> {
    let (device, [held, waiter, free]) = open();
    unsafe {
        let before = device.record_marker(held)?;
        let hold = device.hold(held)?;
        let behind = device.record_marker(held)?;
        device.wait_on_stream(waiter, behind)?;
        let ran = launch_flag(&device, waiter)?;
        let ran_freely = launch_flag(&device, free)?;
        device.synchronize(free)?;

        assert!(ran_freely.load(SeqCst) && device.is_idle(free)? && device.has_passed(before)?);
        assert!(!device.wait_on_host(behind, Some(Duration::from_millis(5)))?);
        assert!(!device.has_passed(behind)? && !device.is_idle(held)? && !device.is_idle(waiter)?);
        assert!(!ran.load(SeqCst));

        hold.release();
        device.synchronize(waiter)?;
        assert!(ran.load(SeqCst) && device.has_passed(behind)? && device.is_idle(held)?);
    }
    Ok(())
}

#[test]
fn releasing_a_stream_does_not_wait_and_its_work_still_runs() -> Result<()> {
    let (device, [stream]) = open();
    let hold = device.hold(stream)?;
    let ran = launch_flag(&device, stream)?;
    unsafe {
        let marker = device.record_marker(stream)?;
        device.release_stream(stream)?;
        assert!(!device.has_passed(marker)?);
        hold.release();
        assert!(device.wait_on_host(marker, None)? && ran.load(SeqCst));
    }
    Ok(())
}

#[test]
fn launching_on_a_released_stream_is_an_error() -> Result<()> {
    let (device, [stream]) = open();
    unsafe { device.release_stream(stream) }?;
    let successor = device.create_stream(Priority::Normal)?;
    assert!(device.launch(stream, || ()).unwrap_err().to_string().contains("the handle is released"));
    device.launch(successor, || ())
}

#[test]
fn a_panicking_kernel_loses_the_device_and_hangs_no_waiter() -> Result<()> {
    let (device, [stream, waiter]) = open();
    let hold = device.hold(stream)?;
    device.launch(stream, || panic!("index {} is out of bounds", std::hint::black_box(7)))?;
    let lost = BackendError::Lost("a kernel panicked: index 7 is out of bounds".into());
    unsafe {
        let marker = device.record_marker(stream)?;
        device.wait_on_stream(waiter, marker)?;
        let later = [launch_flag(&device, stream)?, launch_flag(&device, waiter)?];
        hold.release();

        assert_eq!(device.wait_on_host(marker, None), Err(lost.clone()));
        for stream in [stream, waiter] {
            assert_eq!(device.synchronize(stream), Err(lost.clone()));
            assert_eq!(device.is_idle(stream), Err(lost.clone()));
        }
        assert_eq!(device.has_passed(marker), Err(lost.clone()));
        assert_eq!(device.allocate_segment(MIB), Err(lost.clone()));
        assert_eq!(device.launch(waiter, || ()), Err(lost));
        assert!(later.iter().all(|ran| !ran.load(SeqCst) && Arc::strong_count(ran) == 1));
    }
    Ok(())
}

#[test]
fn dropping_the_device_ends_holds_and_waits_for_all_work() -> Result<()> {
    let (device, [kept, released]) = open();
    let _holds = [device.hold(kept)?, device.hold(released)?];
    let mut flags = Vec::new();
    for stream in [kept, released] {
        unsafe { device.fill(stream, device.allocate_segment(MIB)?.span(0, MIB), 1) }?;
        flags.push(launch_flag(&device, stream)?);
    }
    unsafe { device.release_stream(released) }?;
    drop(device);
    assert!(flags.iter().all(|ran| ran.load(SeqCst)));
    Ok(())
}

#[test]
fn a_kernel_may_drop_the_last_reference_to_its_device() -> Result<()> {
    let (device, [stream, waiter]) = open();
    let (go, may_go) = mpsc::channel::<Arc<HostDevice>>();
    let (report, reported) = mpsc::channel();
    device.launch(stream, move || drop(may_go.recv()))?;
    unsafe {
        let segment = device.allocate_segment(MIB)?;
        device.fill(stream, segment.span(0, MIB), 9)?;
        device.wait_on_stream(waiter, device.record_marker(stream)?)?;
        device.launch(waiter, move || report.send((segment.address as *const u8).read()).unwrap())?;
    }
    go.send(device).unwrap();
    assert_eq!(reported.recv(), Ok(9));
    Ok(())
}

#[test]
fn a_kernel_is_refused_a_wait_for_work_behind_it_and_the_device_goes_on() -> Result<()> {
    for is_released in [false, true] {
        let (device, [stream, waiter]) = open();
        let (go, may_go) = mpsc::channel();
        let (report, reported) = mpsc::channel();
        let own_device = Arc::clone(&device);
        unsafe {
            let before = device.record_marker(stream)?;
            device.launch(stream, move || {
                let (device, [behind, indirect]) = (own_device, may_go.recv().unwrap());
                let mut refused = vec![
                    device.wait_on_host(behind, None).map(drop),
                    device.wait_on_host(behind, Some(Duration::from_secs(3600))).map(drop),
                    device.wait_on_host(indirect, None).map(drop),
                    device.synchronize(waiter),
                ];
                refused.extend((!is_released).then(|| device.synchronize(stream)));
                let answered =
                    [device.wait_on_host(before, None), device.wait_on_host(behind, Some(Duration::ZERO))];
                report.send((refused, answered)).unwrap();
            })?;
            let behind = device.record_marker(stream)?;
            device.wait_on_stream(waiter, behind)?;
            if is_released {
                device.release_stream(stream)?;
            }
            go.send([behind, device.record_marker(waiter)?]).unwrap();

            let (refused, answered) = reported.recv_timeout(Duration::from_secs(60)).expect("a deadlock");
            for error in refused.into_iter().map(Result::unwrap_err) {
                assert!(matches!(error, BackendError::Failed { .. }), "{error}");
                assert!(error.to_string().contains("a kernel cannot wait"), "{error}");
            }
            assert_eq!(answered, [Ok(true), Ok(false)]);
            device.synchronize(waiter)?;
            assert!(device.has_passed(behind)?);
        }
    }
    Ok(())
}
