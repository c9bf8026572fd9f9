use devheap::backend::DeviceBackend;
use devheap::backend::conformance::{CHECKS, Outcome};
use devheap::xpu::XpuDevice;

use crate::rig::{MIB, Rig, on_both};

#[path = "../../../devheap/examples/xpu_pipeline.rs"]
mod xpu_pipeline;

on_both!(the_backend_conforms, the_example_checks_its_result);

fn the_backend_conforms(rig: Rig) {
    // Small enough for the checks that fill it.
    rig.driver.set_capacity(64 * MIB);
    for check in CHECKS {
        // Not the device that threads start on, so that a call that fails to select it is a violation.
        let device = XpuDevice::open(1).unwrap();
        match check.run(&*device) {
            Ok(Outcome::Passed) => {}
            Ok(Outcome::Skipped(reason))
                if reason.contains("virtual memory") || reason.contains("timestamps") => {}
            Ok(Outcome::Skipped(reason)) if reason.contains("chain") && device.info().asynchronous_copies => {
            }
            outcome => panic!("{}: {outcome:?}", check.name()),
        }
        drop(device);
        rig.driver.assert_no_violations();
        rig.assert_nothing_is_held();
    }
}

fn the_example_checks_its_result(rig: Rig) {
    xpu_pipeline::main().unwrap();
    assert_eq!(rig.driver.calls_to("xpu_host_alloc"), 3, "six pinned buffers are recycled, two to a region");
}
