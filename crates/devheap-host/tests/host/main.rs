//! The host device, used as the heap uses it.

// Every test passes live handles and orders its work, so a comment on each call would say nothing.
#![allow(clippy::undocumented_unsafe_blocks)]

mod broken;
mod memory;
mod streams;

use devheap_backend::conformance::{CHECKS, Outcome};
use devheap_host::{HostDevice, HostDeviceBuilder};

const MIB: u64 = 1 << 20;

/// Small enough for the suite to fill, and with pages that the kernel touches quickly.
fn small_device() -> HostDeviceBuilder {
    HostDevice::builder().capacity(64 * MIB).page_size(64 << 10)
}

mod conformance {
    devheap_backend::conformance_tests!(devheap_host::HostDevice::new().unwrap());
}

mod conformance_without_virtual_memory {
    use std::sync::Arc;

    use devheap_backend::DeviceBackend;

    /// Counts on the suite to drop its fixture, and adds a check of its own.
    struct Fixture(Arc<dyn DeviceBackend>);

    impl std::ops::Deref for Fixture {
        type Target = Arc<dyn DeviceBackend>;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }

    impl Drop for Fixture {
        fn drop(&mut self) {
            assert!(self.0.virtual_memory().is_none());
        }
    }

    devheap_backend::conformance_tests!(Fixture(
        crate::small_device().virtual_memory(false).build().unwrap()
    ));
}

#[test]
fn one_small_device_passes_every_check_in_turn_and_skips_none() {
    let device = small_device().build().unwrap();
    for check in CHECKS {
        assert_eq!(check.run(&*device), Ok(Outcome::Passed), "{}", check.name());
    }
}
