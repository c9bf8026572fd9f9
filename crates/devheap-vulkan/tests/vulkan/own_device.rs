//! Devices that are not the rig's. The loader is steered by the environment, so each test runs in a child.

use std::process::Command;
use std::{env, thread};

use devheap::Heap;
use devheap::backend::{BackendError, DeviceBackend};
use devheap::vulkan::VulkanDevice;
use devheap::vulkan::ash::vk;

use crate::rig::{MIB, assert_filled, driver, entry, sparse, sparse_or_not};

#[path = "../../../devheap/examples/vulkan_compute/main.rs"]
mod example;

const IS_CHILD: &str = "DEVHEAP_TEST_CHILD";

/// Runs the calling test again with these variables, and returns what it printed.
fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    if env::var_os(IS_CHILD).is_some() {
        body();
        return None;
    }
    entry();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(IS_CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
    Some(text)
}

/// Returns what the layer and the test printed, in the parent.
fn validated(body: impl FnOnce()) -> Option<String> {
    let variables = [
        ("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation"),
        ("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "1"),
        ("VK_KHRONOS_VALIDATION_REPORT_FLAGS", "error,warn,perf,info"),
    ];
    isolated(&variables, body).inspect(|text| {
        assert!(text.contains("Validation Information"), "the layer did not announce itself:\n{text}");
        let complaints = ["Validation Error", "Validation Warning", "Validation Performance"];
        assert!(!complaints.iter().any(|complaint| text.contains(complaint)), "{text}");
    })
}

/// NVIDIA's driver is reported to survive only about ten instances. The layer announces each one.
#[test]
fn listing_and_opening_devices_many_times_makes_one_instance() {
    let text = validated(|| {
        let list_and_open = || {
            for _ in 0..4 {
                assert!(devheap::devices().available.iter().any(|device| device.info.backend == "vulkan"));
                let stream = devheap::open("vulkan").unwrap().stream().unwrap();
                stream.fill(&mut stream.alloc(100).unwrap(), 1).unwrap();
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(list_and_open))));
    });
    if let Some(text) = text {
        assert_eq!(text.matches("Validation Layer Active").count(), 1, "{text}");
    }
}

#[test]
fn an_opened_device_works_and_destroys_all_that_it_made() {
    validated(|| {
        let count = VulkanDevice::count().unwrap();
        let missing = VulkanDevice::open(count).unwrap_err();
        assert!(matches!(&missing, BackendError::Unavailable(text) if text.contains("no Vulkan device")));

        for has_pages in sparse_or_not() {
            let device = sparse().virtual_memory(has_pages).open(count - 1).unwrap();
            let maker = if driver() == vk::DriverId::GOOGLE_SWIFTSHADER { "SwiftShader" } else { "Mesa" };
            assert!(device.info().is_emulated && device.info().driver_version.contains(maker));
            assert_eq!(device.virtual_memory().is_some(), has_pages);
            let stream = Heap::builder(device).build().unwrap().stream().unwrap();
            let mut buffer = stream.alloc(3 * MIB + 1).unwrap();
            stream.fill(&mut buffer, 8).unwrap();
            assert_filled(&stream, &buffer, 8);
            // This one is still queued when everything is dropped.
            stream.fill(&mut buffer, 9).unwrap();
        }
    });
}

#[test]
fn the_example_computes_the_right_values() {
    validated(|| example::main().unwrap());
}

#[test]
fn a_missing_driver_is_an_error_that_names_the_loader() {
    isolated(
        &[("VK_ICD_FILENAMES", "/dev/null/none.json"), ("VK_DRIVER_FILES", "/dev/null/none.json")],
        || {
            for error in [VulkanDevice::count().unwrap_err(), VulkanDevice::open(0).unwrap_err()] {
                assert!(
                    matches!(&error, BackendError::Unavailable(text) if text.contains("libvulkan.so.1")),
                    "{error}"
                );
            }
        },
    );
}
