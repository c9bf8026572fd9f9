use std::sync::Arc;

use devheap_backend::DeviceBackend;
use devheap_backend::conformance::{CHECKS, Outcome};
use devheap_cuda::CudaDevice;

use crate::on_standin;

/// Small enough for the checks that fill the device.
const CAPACITY: u64 = 128 << 20;

/// Runs every check, and returns those that were skipped.
fn skipped_checks(device: Arc<CudaDevice>) -> Vec<&'static str> {
    let outcome = |check: &devheap_backend::conformance::Check| {
        check.run(&*device).unwrap_or_else(|failure| panic!("{}: {failure}", check.name()))
    };
    CHECKS
        .iter()
        .filter(|check| !matches!(outcome(check), Outcome::Passed))
        .map(|check| check.name())
        .collect()
}

#[test]
fn a_device_with_virtual_memory_passes_every_check() {
    on_standin(|driver| {
        driver.set_capacity(CAPACITY);
        assert_eq!(skipped_checks(CudaDevice::open(1).unwrap()), [""; 0]);
    });
}

#[test]
fn a_device_without_virtual_memory_skips_only_the_checks_of_paging() {
    on_standin(|driver| {
        driver.set_capacity(CAPACITY);
        driver.hide_virtual_memory();
        let device = CudaDevice::open(0).unwrap();
        assert!(device.virtual_memory().is_none());
        for check in skipped_checks(device) {
            assert!(["pag", "map", "range"].iter().any(|word| check.contains(word)), "{check} was skipped");
        }
    });
}
