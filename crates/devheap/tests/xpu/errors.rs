use devheap::Error;
use devheap::backend::{BackendError, DeviceBackend, Priority};

use crate::rig::{KIB, MIB, PATIENCE, Rig, download, on_both, run, run_leaking};

on_both!(
    codes_are_named_whatever_their_sign,
    a_full_device_is_out_of_memory_and_recovers,
    a_wait_goes_on_after_a_timeout_or_a_signal,
    any_one_failed_call_loses_nothing,
);
on_both!(run_leaking => a_lost_device_gets_no_further_call, endless_timeouts_are_a_lost_device);

fn codes_are_named_whatever_their_sign(rig: Rig) {
    let device = rig.device();
    let error_for = |code| {
        rig.driver.fail_call_to("xpu_stream_create", 0, code);
        device.create_stream(Priority::Normal).unwrap_err()
    };
    for sign in [-1, 1] {
        for code in [705, 706, 12] {
            assert_eq!(error_for(sign * code), BackendError::OutOfMemory);
        }
        for (code, name) in
            [(707, "XPUERR_INVALID_PARAM"), (716, "XPUERR_BUSY"), (13, "os error 13"), (999, "999")]
        {
            let text = error_for(sign * code).to_string();
            assert!(text.starts_with("xpu_stream_create failed") && text.contains(name), "{text}");
        }
    }
    assert!(!error_for(i32::MIN).is_fatal());
    assert!(device.create_stream(Priority::Normal).is_ok());
}

fn a_full_device_is_out_of_memory_and_recovers(rig: Rig) {
    rig.driver.set_capacity(64 * MIB);
    let (stream, rival) = (rig.heap().stream().unwrap(), rig.heap());
    let taken = rival.stream().unwrap().alloc(40 * MIB).unwrap();
    assert!(matches!(stream.alloc(40 * MIB), Err(Error::OutOfMemory(_))));
    drop((taken, rival));
    assert!(stream.alloc(40 * MIB).is_ok());
}

fn a_wait_goes_on_after_a_timeout_or_a_signal(rig: Rig) {
    let device = rig.device();
    let stream = device.create_stream(Priority::Normal).unwrap();
    for (skip, code) in (0..).zip([-715, -4, -814, -715]) {
        rig.driver.fail_call_to("xpu_wait", skip, code);
    }
    // SAFETY: the stream is alive.
    assert_eq!(unsafe { device.synchronize(stream) }, Ok(()));
    assert_eq!(rig.driver.calls_to("xpu_wait"), 5);
}

fn endless_timeouts_are_a_lost_device(rig: Rig) {
    let device = rig.device();
    let stream = device.create_stream(Priority::Normal).unwrap();
    (0..100).for_each(|skip| rig.driver.fail_call_to("xpu_wait", skip, -715));
    // SAFETY: the stream is alive.
    let error = unsafe { device.synchronize(stream) }.unwrap_err();
    assert!(matches!(&error, BackendError::Lost(text) if text.contains("XPUERR_TIMEOUT")), "{error}");
}

fn any_one_failed_call_loses_nothing(rig: Rig) {
    let work = || -> Result<(), Error> {
        let heap = devheap::builder("xpu:1")?.build()?;
        let (first, second) = (heap.stream()?, heap.stream()?);
        let mut buffer = first.alloc(8 * KIB)?;
        first.fill(&mut buffer, 5)?;
        assert_eq!(*second.download(&buffer, heap.pinned(8 * KIB)?)?.wait()?, [5; 8 * KIB as usize]);
        Ok(())
    };
    for skip in 0.. {
        rig.driver.fail_call(skip, -716);
        let outcome = work();
        let never_failed = rig.driver.cancel_failures();
        assert_eq!(rig.driver.outstanding(), Default::default(), "after call {skip} failed");
        assert_eq!(rig.current_device(), 0, "after call {skip} failed");
        match outcome {
            Ok(()) if never_failed => return,
            Ok(()) => {}
            Err(error) => assert!(error.to_string().contains("XPUERR_BUSY"), "call {skip}: {error}"),
        }
    }
}

fn a_lost_device_gets_no_further_call(rig: Rig) {
    let heap = rig.heap();
    let stream = heap.stream().unwrap();
    let (mut buffer, pinned) = (stream.alloc(MIB).unwrap(), heap.pinned(KIB).unwrap());
    rig.driver.lose_device();
    let error = stream.fill(&mut buffer, 0).unwrap_err();
    assert!(
        matches!(&error, Error::Device(BackendError::Lost(text)) if text.contains("ABNORMAL")),
        "{error}"
    );

    let calls = rig.driver.calls();
    assert_eq!(heap.backend().create_stream(Priority::Normal).map_err(Error::from), Err(error));
    drop((heap, stream, buffer, pinned));
    assert_eq!(rig.driver.calls(), calls);
}

#[test]
fn an_unknown_answer_to_a_query_proves_nothing() {
    run(devheap_standin::Library::Xre5, |rig| {
        let stream = rig.heap().stream().unwrap();
        let (buffer, hold) = (stream.alloc(KIB).unwrap(), rig.hold(&stream));
        let ticket = stream.download(&buffer, stream.heap().pinned(KIB).unwrap()).unwrap();
        for code in [-600, 600, 1, -715, -716, -999] {
            rig.driver.fail_call_to("xpu_event_query", 0, code);
            assert_eq!(ticket.is_done(), Ok(false));
        }
        drop(hold);
        assert_eq!(*ticket.wait().unwrap(), download(&stream, &buffer, KIB));
    });
}

#[test]
fn a_waiter_that_cannot_get_proof_gives_the_device_up() {
    run_leaking(devheap_standin::Library::Xre4, |rig| {
        let device = rig.device();
        let stream = device.create_stream(Priority::Normal).unwrap();
        (0..100).for_each(|skip| rig.driver.fail_call_to("xpu_event_wait", skip, -707));
        // SAFETY: the handles are alive.
        let waited = unsafe { device.wait_on_host(device.record_marker(stream).unwrap(), Some(PATIENCE)) };
        assert!(
            matches!(&waited, Err(BackendError::Lost(text)) if text.contains("INVALID_PARAM")),
            "{waited:?}"
        );
    });
}
