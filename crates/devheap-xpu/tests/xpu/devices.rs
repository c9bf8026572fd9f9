use std::panic::{AssertUnwindSafe, catch_unwind};

use devheap::backend::{BackendError, DeviceBackend, Priority};
use devheap::xpu::{XpuDevice, XpuHeapExt};

use crate::rig::{KIB, MIB, Rig, download, on_both};

on_both!(
    two_devices_work_from_one_thread,
    a_simulators_ids_are_restored_without_their_offset,
    a_panic_restores_the_current_device,
    losing_a_device_restores_the_current_one,
);

/// Moves bytes from device 0 to device 1, and sees that no step changes what the thread reports.
fn relay(rig: Rig) {
    let before = rig.current_device();
    let streams = [0, 1].map(|ordinal| rig.heap_on(ordinal).stream().unwrap());
    let mut buffers = streams.each_ref().map(|stream| stream.alloc(MIB).unwrap());
    assert!((0..2).all(|device| rig.driver.free_bytes(device) <= (16 << 30) - MIB));
    assert_eq!(rig.current_device(), before);

    streams[0].fill(&mut buffers[0], 9).unwrap();
    let staged = streams[0].download(&buffers[0], streams[0].heap().pinned(MIB).unwrap()).unwrap();
    streams[1].upload(&mut buffers[1], staged.wait().unwrap()).unwrap();
    assert_eq!(download(&streams[1], &buffers[1].view(MIB - KIB..).unwrap(), KIB), [9; KIB as usize]);
    assert_eq!(rig.current_device(), before);

    drop((streams, buffers));
    assert_eq!(rig.current_device(), before);
}

fn two_devices_work_from_one_thread(rig: Rig) {
    for device in [0, 1] {
        rig.set_device(device);
        relay(rig);
    }
}

fn a_simulators_ids_are_restored_without_their_offset(rig: Rig) {
    rig.driver.pose_as_simulator();
    for device in [0, 1] {
        rig.set_device(device);
        assert_eq!(rig.current_device(), device + 64);
        relay(rig);
    }
}

fn a_panic_restores_the_current_device(rig: Rig) {
    let heap = rig.heap_on(1);
    let launch = || heap.xpu_device().unwrap().with_current(|| panic!("on device {}", rig.current_device()));
    let panic = catch_unwind(AssertUnwindSafe(launch)).unwrap_err();
    assert_eq!(panic.downcast_ref::<String>().unwrap(), "on device 1");
    assert_eq!(rig.current_device(), 0);
}

fn losing_a_device_restores_the_current_one(rig: Rig) {
    let device = XpuDevice::open(1).unwrap();
    rig.driver.fail_call_to("xpu_stream_create", 0, -714);
    assert!(matches!(device.create_stream(Priority::Normal), Err(BackendError::Lost(_))));
    assert_eq!(rig.current_device(), 0);

    let calls = rig.driver.calls();
    assert!(device.with_current(|| ()).is_err());
    assert_eq!(rig.driver.calls(), calls);
}
