use std::time::Duration;

use devheap::backend::{DeviceBackend, MarkerHandle, Priority, StreamHandle};
use devheap::xpu::XpuDevice;
use devheap_standin::Hold;

use crate::rig::{MOMENT, PATIENCE, Rig, eventually, on_both, waiters};

on_both!(
    a_marker_stays_pending_behind_held_work_and_waits_time_out,
    a_stalled_stream_delays_no_other_marker,
    a_released_markers_event_lives_until_it_has_passed,
    a_released_stream_lives_until_its_work_has_ended,
    passed_events_do_not_pile_up,
);

/// The trait's calls, for tests that pass only live handles.
pub trait Direct {
    fn stream(&self) -> StreamHandle;
    fn mark(&self, stream: StreamHandle) -> MarkerHandle;
    fn passes_within(&self, marker: MarkerHandle, timeout: Duration) -> bool;
    fn hold(&self, rig: Rig, stream: StreamHandle) -> Hold;
}

impl Direct for XpuDevice {
    fn stream(&self) -> StreamHandle {
        self.create_stream(Priority::Normal).unwrap()
    }

    fn mark(&self, stream: StreamHandle) -> MarkerHandle {
        // SAFETY: the handle is alive.
        unsafe { self.record_marker(stream) }.unwrap()
    }

    fn passes_within(&self, marker: MarkerHandle, timeout: Duration) -> bool {
        // SAFETY: the handle is alive.
        unsafe { self.wait_on_host(marker, Some(timeout)) }.unwrap()
    }

    fn hold(&self, rig: Rig, stream: StreamHandle) -> Hold {
        rig.driver.hold(self.raw_stream(stream).unwrap())
    }
}

fn a_marker_stays_pending_behind_held_work_and_waits_time_out(rig: Rig) {
    let device = rig.device();
    let stream = device.stream();
    let hold = device.hold(rig, stream);
    let marker = device.mark(stream);
    assert!(!device.passes_within(marker, Duration::ZERO) && !device.passes_within(marker, MOMENT));
    // SAFETY: the handles are alive.
    unsafe {
        assert_eq!((device.has_passed(marker), device.is_idle(stream)), (Ok(false), Ok(false)));
        drop(hold);
        eventually("the marker passes", || device.has_passed(marker).unwrap());
    }
}

fn a_stalled_stream_delays_no_other_marker(rig: Rig) {
    let device = rig.device();
    let (stalled, other) = (device.stream(), device.stream());
    let first_hold = device.hold(rig, stalled);
    let earlier = device.mark(stalled);
    let _second_hold = device.hold(rig, stalled);
    let later = device.mark(stalled);
    assert!(device.passes_within(device.mark(other), PATIENCE));
    drop(first_hold);
    assert!(device.passes_within(earlier, PATIENCE) && !device.passes_within(later, MOMENT));
}

fn a_released_markers_event_lives_until_it_has_passed(rig: Rig) {
    let device = rig.device();
    let stream = device.stream();
    let _hold = device.hold(rig, stream);
    for _ in 0..3 {
        let marker = device.mark(stream);
        assert!(!device.passes_within(marker, MOMENT));
        // SAFETY: nothing uses it again.
        unsafe { device.release_marker(marker) }.unwrap();
    }
    assert_eq!((rig.driver.outstanding().events, rig.driver.calls_to("xpu_event_record")), (3, 3));
}

fn a_released_stream_lives_until_its_work_has_ended(rig: Rig) {
    let device = rig.device();
    let stream = device.stream();
    let hold = device.hold(rig, stream);
    // SAFETY: nothing uses it again.
    unsafe { device.release_stream(stream) }.unwrap();
    device.stream();
    assert_eq!(rig.driver.calls_to("xpu_stream_destroy"), 0);
    drop(hold);
    eventually("a later call destroys it", || {
        device.stream();
        rig.driver.calls_to("xpu_stream_destroy") == 1
    });
    eventually("its waiter ends", || waiters() == 0);
}

fn passed_events_do_not_pile_up(rig: Rig) {
    let stream = rig.heap().stream().unwrap();
    for _ in 0..200 {
        drop(rig.hold(&stream));
        stream.synchronize().unwrap();
    }
    assert!(rig.driver.calls_to("xpu_event_create") >= 200);
    eventually("they are destroyed", || rig.driver.outstanding().events <= 2);
}
