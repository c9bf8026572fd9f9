use devheap::backend::{BackendError, DeviceBackend};
use devheap::xpu::XpuDevice;
use devheap_standin::{Library, isolated};

use crate::rig::{KIB, Rig, download, eventually, on_both, waiters};

on_both!(
    a_device_describes_itself,
    a_missing_device_is_unavailable,
    a_runtime_that_never_started_is_unavailable
);

fn unavailable<T: std::fmt::Debug>(result: Result<T, BackendError>) -> String {
    match result {
        Err(BackendError::Unavailable(text)) => text,
        other => panic!("{other:?}"),
    }
}

fn a_device_describes_itself(rig: Rig) {
    let device = rig.device();
    let info = device.info();
    assert_eq!((info.backend, info.capacity, info.is_emulated), ("xpu", 16 << 30, true));
    assert!(info.name.contains("stand-in"), "{}", info.name);
    assert!(info.driver_version.contains(if rig.is_xre4() { "runtime 4." } else { "runtime 5." }));
    assert_eq!(info.asynchronous_copies, !rig.is_xre4());
}

fn a_missing_device_is_unavailable(_: Rig) {
    assert_eq!(XpuDevice::count(), Ok(2));
    for ordinal in [2, 64, 1 << 32, usize::MAX] {
        assert!(unavailable(XpuDevice::open(ordinal)).contains(&format!("no XPU {ordinal}")));
    }
}

fn a_runtime_that_never_started_is_unavailable(rig: Rig) {
    rig.driver.fail_call(0, -702);
    assert!(unavailable(XpuDevice::open(0)).contains("XPUERR_UNINIT"));
    assert!(XpuDevice::open(0).is_ok());
}

#[test]
fn without_a_runtime_the_error_names_every_library() {
    isolated(|| {
        for text in [unavailable(XpuDevice::count()), unavailable(XpuDevice::open(0))] {
            assert!(
                ["libxpurt.so.2:", "libxpurt.so.1:", "libxpurt.so:"].iter().all(|name| text.contains(name))
            );
        }
    });
}

#[test]
fn a_missing_function_is_named() {
    isolated(|| {
        let driver = Library::Xre5.load_without("xpu_event_wait");
        assert!(unavailable(XpuDevice::open(0)).contains("libxpurt.so.2: no xpu_event_wait"));
        assert_eq!(driver.calls(), 0);
    });
}

fn round_trip_without(symbol: &str, check: fn(Rig)) {
    isolated(|| {
        let rig = Rig { library: Library::Xre5, driver: Library::Xre5.load_without(symbol) };
        let stream = rig.heap().stream().unwrap();
        let mut buffer = stream.alloc(KIB).unwrap();
        stream.fill(&mut buffer, 3).unwrap();
        assert_eq!(download(&stream, &buffer, KIB), [3; KIB as usize]);
        check(rig);
        drop((stream, buffer));
        rig.assert_nothing_is_held();
    });
}

#[test]
fn any_library_without_an_event_query_gets_waiters() {
    round_trip_without("xpu_event_query", |rig| {
        eventually("a waiter starts", || waiters() == 1);
        assert_eq!(rig.driver.calls_to("xpu_memcpy"), 0);
    });
}

#[test]
fn any_library_without_queued_copies_gets_blocking_ones() {
    round_trip_without("xpu_memcpy_async", |rig| {
        assert_eq!((waiters(), rig.driver.calls_to("xpu_memcpy")), (0, 2));
    });
}
