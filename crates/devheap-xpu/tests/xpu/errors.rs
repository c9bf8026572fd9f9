use std::thread;

use devheap::Error;
use devheap::backend::{BackendError, DeviceBackend, Priority};
use devheap::xpu::XpuStreamExt;
use devheap_standin::Library;

use crate::markers::Direct;
use crate::rig::{KIB, MIB, MOMENT, PATIENCE, Rig, download, eventually, on_both, run, run_leaking};

on_both!(
    codes_are_named_whatever_their_sign,
    a_full_device_is_out_of_memory_and_recovers,
    a_refused_allocation_waits_for_the_device_and_is_made_again,
    a_refusal_behind_a_blocked_stream_waits_once_and_ends,
    a_wait_goes_on_after_a_timeout_or_a_signal,
    any_one_failed_call_loses_nothing,
);
on_both!(
    run_leaking => a_lost_device_gets_no_further_call,
    endless_timeouts_are_a_lost_device,
    a_kernels_fault_ends_a_timed_wait,
    a_number_has_its_generations_meaning,
);

fn codes_are_named_whatever_their_sign(rig: Rig) {
    let device = rig.device();
    let error_for = |code| {
        rig.driver.fail_call_to("xpu_stream_create", 0, code);
        device.create_stream(Priority::Normal).unwrap_err()
    };
    for sign in [-1, 1] {
        for code in [705, 706, if rig.is_xre4() { 12 } else { 2 }] {
            assert_eq!(error_for(sign * code), BackendError::OutOfMemory);
        }
        let low = if rig.is_xre4() { (13, "os error 13") } else { (400, "CUDA_ERROR_INVALID_HANDLE") };
        for (code, name) in [(707, "XPUERR_INVALID_PARAM"), (712, "XPUERR_NOSUPPORT"), low, (999, "999")] {
            let text = error_for(sign * code).to_string();
            assert!(text.starts_with("xpu_stream_create failed") && text.contains(name), "{text}");
        }
    }
    assert!(!error_for(i32::MIN).is_fatal());
    assert!(device.create_stream(Priority::Normal).is_ok());
}

fn a_number_has_its_generations_meaning(rig: Rig) {
    for (code, on_xre4, on_xre5) in [
        (-2, "failed", "out of memory"),
        (-4, "failed", "shut down"),
        (-12, "out of memory", "failed"),
        (-700, "failed", "lost"),
        (-702, "shut down", "lost"),
        (-705, "out of memory", "out of memory"),
        (-714, "lost", "lost"),
        (-716, "failed", "lost"),
        (-719, "failed", "lost"),
        (-801, "lost", "failed"),
    ] {
        let device = rig.device();
        rig.driver.fail_call_to("xpu_stream_create", 0, code);
        let meaning = match device.create_stream(Priority::Normal).unwrap_err() {
            BackendError::Failed { .. } => "failed",
            BackendError::OutOfMemory => "out of memory",
            BackendError::ShutDown => "shut down",
            BackendError::Lost(_) => "lost",
            other => panic!("{other}"),
        };
        assert_eq!(meaning, if rig.is_xre4() { on_xre4 } else { on_xre5 }, "{code}");
    }
}

fn a_kernels_fault_ends_a_timed_wait(rig: Rig) {
    let device = rig.device();
    let stream = device.stream();
    let hold = device.hold(rig, stream);
    rig.driver.queue(device.raw_stream(stream).unwrap(), &[], |memory| memory.fault("a wild store"));
    let marker = device.mark(stream);
    drop(hold);
    // SAFETY: the marker is alive.
    let waited = unsafe { device.wait_on_host(marker, Some(PATIENCE)) };
    let name = if rig.is_xre4() { "XPUERR_KEXCEPTION" } else { "CUDA_ERROR_ILLEGAL_ADDRESS" };
    assert!(matches!(&waited, Err(BackendError::Lost(text)) if text.contains(name)), "{waited:?}");
    assert_eq!(rig.driver.take_violations(), ["running work: a wild store"]);
}

fn a_refused_allocation_waits_for_the_device_and_is_made_again(rig: Rig) {
    rig.driver.set_capacity(64 * MIB);
    let heap = rig.heap();
    let (stream, other) = (heap.stream().unwrap(), heap.stream().unwrap());
    for busy in [other.xpu_stream().unwrap(), std::ptr::null_mut()] {
        drop(stream.alloc(40 * MIB).unwrap());
        heap.synchronize().unwrap();
        // The runtime gets the trimmed memory back only once this work has ended.
        let hold = rig.driver.hold(busy);
        assert!(heap.trim().unwrap() >= 40 * MIB);
        let asked = rig.driver.calls_to("xpu_malloc");
        thread::scope(|scope| {
            scope.spawn(|| {
                eventually("the runtime refuses", || rig.driver.calls_to("xpu_malloc") > asked);
                thread::sleep(MOMENT);
                drop(hold);
            });
            stream.alloc(40 * MIB).unwrap();
        });
    }
}

fn a_refusal_behind_a_blocked_stream_waits_once_and_ends(rig: Rig) {
    rig.driver.set_capacity(64 * MIB);
    let device = rig.device();
    let _until_the_end = device.hold(rig, device.stream());
    let refuse = || {
        let before = rig.driver.calls_to("xpu_malloc");
        // SAFETY: the size is a multiple of the granularity.
        assert_eq!(unsafe { device.allocate_segment(65 * MIB) }, Err(BackendError::OutOfMemory));
        rig.driver.calls_to("xpu_malloc") - before
    };
    assert_eq!([refuse(), refuse(), refuse()], [2, 1, 1]);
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
    for (skip, code) in (0..).zip([-715, if rig.is_xre4() { -4 } else { -814 }, -814, -715]) {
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
        rig.driver.fail_call(skip, -712);
        let outcome = work();
        let never_failed = rig.driver.cancel_failures();
        assert_eq!(rig.driver.outstanding(), Default::default(), "after call {skip} failed");
        assert_eq!(rig.current_device(), 0, "after call {skip} failed");
        match outcome {
            Ok(()) if never_failed => return,
            Ok(()) => {}
            Err(error) => assert!(error.to_string().contains("XPUERR_NOSUPPORT"), "call {skip}: {error}"),
        }
    }
}

fn a_lost_device_gets_no_further_call(rig: Rig) {
    let heap = rig.heap();
    let stream = heap.stream().unwrap();
    let (mut buffer, pinned) = (stream.alloc(MIB).unwrap(), heap.pinned(KIB).unwrap());
    rig.driver.lose_device();
    let error = stream.fill(&mut buffer, 0).unwrap_err();
    let name = if rig.is_xre4() { "ABNORMAL" } else { "LAUNCH_FAILED" };
    assert!(matches!(&error, Error::Device(BackendError::Lost(text)) if text.contains(name)), "{error}");

    let calls = rig.driver.calls();
    assert_eq!(heap.backend().create_stream(Priority::Normal).map_err(Error::from), Err(error));
    drop((heap, stream, buffer, pinned));
    assert_eq!(rig.driver.calls(), calls);
}

#[test]
fn only_one_answer_to_a_query_means_not_yet() {
    run(Library::Xre5, |rig| {
        let stream = rig.heap().stream().unwrap();
        let (buffer, hold) = (stream.alloc(KIB).unwrap(), rig.hold(&stream));
        let ticket = stream.download(&buffer, stream.heap().pinned(KIB).unwrap()).unwrap();
        let answer_to = |code| {
            rig.driver.fail_call_to("xpu_event_query", 0, code);
            ticket.is_done()
        };
        assert_eq!([-600, 600].map(answer_to), [Ok(false), Ok(false)]);
        for code in [-1, -400, -707, -999, -12345] {
            let error = answer_to(code).unwrap_err();
            assert!(matches!(error, Error::Device(BackendError::Failed { .. })), "{code}: {error}");
        }
        drop(hold);
        assert_eq!(*ticket.wait().unwrap(), download(&stream, &buffer, KIB));
    });
}

#[test]
fn every_fault_that_a_query_reports_loses_the_device() {
    run_leaking(Library::Xre5, |rig| {
        for code in [214, 299, 700, 702, 709, 710, 713, 714, 715, 716, 717, 718, 719, 721] {
            let device = rig.device();
            let marker = device.mark(device.stream());
            rig.driver.fail_call_to("xpu_event_query", 0, -code);
            // SAFETY: the marker is alive.
            let passed = unsafe { device.has_passed(marker) };
            let is_named = |text: &String| text.contains(&format!("-{code}"));
            assert!(matches!(&passed, Err(BackendError::Lost(text)) if is_named(text)), "{code}: {passed:?}");
        }
    });
}

#[test]
fn a_waiter_that_cannot_get_proof_gives_the_device_up() {
    run_leaking(Library::Xre4, |rig| {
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
