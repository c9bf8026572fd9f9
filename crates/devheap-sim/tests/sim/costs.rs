use std::time::Duration;

use devheap_backend::{BackendError, DeviceBackend, VirtualMemory};
use devheap_sim::{Call, CallCost, CostModel, SimDevice};

use crate::rig::PAGE;

/// Each call has a decimal digit of its own, so a total shows which were charged.
fn digits(cost: impl Fn(f64) -> CallCost) -> CostModel {
    let [create, map, set_access, unmap, release, allocate_segment, release_segment] =
        [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6].map(cost);
    CostModel { create, map, set_access, unmap, release, allocate_segment, release_segment }
}

#[test]
fn each_page_and_segment_is_charged_by_call_and_by_size() {
    let by_call = digits(|digit| CallCost::new(digit, 0.0));
    let by_size = digits(|digit| CallCost::new(0.0, digit / 2.0));
    for (costs, micros) in [(by_call, 1_112_222), (by_size, 2_236_666)] {
        let device = SimDevice::builder().cost_model(costs).link_speed(1).build();
        unsafe {
            let range = device.reserve_range(6 * PAGE).unwrap();
            let pages = [(); 2].map(|()| device.allocate_large_page(3 * PAGE).unwrap());
            device.map(range.span(0, 6 * PAGE), &pages).unwrap();
            device.unmap(range.span(0, 6 * PAGE), &pages).unwrap();
            device.release_page(pages[0]).unwrap();
            device.release_segment(device.allocate_segment(2 * PAGE).unwrap()).unwrap();
        }
        assert_eq!((device.driver_time(), device.now()), (Duration::from_micros(micros), Duration::ZERO));
    }
}

#[test]
fn a_call_that_fails_is_free() {
    let device = SimDevice::builder().capacity(PAGE).build();
    device.fail_next(Call::AllocatePage, BackendError::OutOfMemory);
    device.allocate_page().unwrap_err();
    unsafe { device.allocate_segment(2 * PAGE) }.unwrap_err();
    assert_eq!(device.driver_time(), Duration::ZERO);
}

#[test]
fn by_default_a_gib_costs_47_ms_in_small_pages_and_under_1_ms_in_large_ones() {
    for (size, micros) in [(2 << 20, 47_144), (128 << 20, 776)] {
        let device = SimDevice::builder().build();
        unsafe {
            let allocate =
                |_| if size == PAGE { device.allocate_page() } else { device.allocate_large_page(size) };
            let pages: Result<Vec<_>, _> = (0..(1 << 30) / size).map(allocate).collect();
            device.map(device.reserve_range(1 << 30).unwrap().span(0, 1 << 30), &pages.unwrap()).unwrap();
        }
        assert_eq!(device.driver_time().as_micros(), micros);
    }
}

#[test]
fn senseless_costs_give_a_time_all_the_same() {
    let nanos =
        [-1.0, f64::NAN, f64::INFINITY].map(|micros| CallCost::new(micros, 0.0).time(1, 0).as_nanos());
    assert_eq!(nanos, [0, 0, u64::MAX.into()]);
}

#[test]
fn a_model_prints_one_line_for_each_call() {
    let printed = CostModel::default().to_string();
    assert_eq!(printed.lines().count(), 7);
    assert!(printed.contains("\nset_access        60.0 µs + 0.040 µs/MiB\n"), "{printed}");
}
