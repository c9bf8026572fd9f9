use devheap_backend::conformance::{CHECKS, Outcome};
use devheap_sim::{SimDevice, SimDeviceBuilder};

fn device() -> SimDeviceBuilder {
    SimDevice::builder().contents(true).queries_advance_clock(true)
}

mod with_everything {
    devheap_backend::conformance_tests!(super::device().priorities(true).build());
}

mod without_virtual_memory {
    devheap_backend::conformance_tests!(super::device().virtual_memory(false).build());
}

mod without_idle_queries {
    devheap_backend::conformance_tests!(super::device().idle_queries(false).build());
}

mod with_nothing {
    devheap_backend::conformance_tests!(
        super::device().virtual_memory(false).idle_queries(false).asynchronous_copies(false).build()
    );
}

mod reordered {
    devheap_backend::conformance_tests!(super::device().reorder(1).build());
}

mod timed {
    devheap_backend::conformance_tests!(super::device().link_speed(50_000_000_000).priorities(true).build());
}

#[test]
fn a_correct_caller_raises_no_hazard_and_leaks_nothing() {
    for (seed, check) in (0..).zip(CHECKS) {
        let device = device().capacity(64 << 20).reorder(seed).build();
        let outcome = check.run(&*device);
        assert!(matches!(outcome, Ok(Outcome::Passed)), "{}: {outcome:?}", check.name());
        assert_eq!(device.hazards(), [], "{}", check.name());
        assert!(device.outstanding().is_empty(), "{}: {:?}", check.name(), device.outstanding());
    }
}
