//! "Not now", "never" and "the device is gone" are three answers, on every backend.

use std::sync::Arc;

use devheap::backend::{BackendError, DeviceBackend};
use devheap::host::HostDevice;
use devheap::sim::SimDevice;
use devheap::{Cause, Error, Heap};

use crate::faulty::Faulty;
use crate::figures;

const MIB: u64 = 1 << 20;

pub fn tells_refusals_apart(device: Arc<dyn DeviceBackend>) {
    let open = |virtual_memory| {
        let device = Faulty::new(device.clone());
        let heap = Heap::builder(device.clone()).budget(64 * MIB).virtual_memory(virtual_memory);
        (device, heap.build().unwrap().stream().unwrap())
    };
    for virtual_memory in [true, false] {
        let (device, stream) = open(virtual_memory);
        drop(stream.alloc(40 * MIB).unwrap());
        device.refuse_memory_once();
        drop(stream.alloc(48 * MIB).expect("one refusal is tried again"));
        assert!(device.has_refused());

        let calls = device.calls();
        assert_eq!(figures(&stream.alloc(65 * MIB).unwrap_err()).cause, Cause::NeverFits);
        assert_eq!(device.calls(), calls, "what can never fit fails at once");
        drop(stream.alloc(MIB).unwrap());

        let _live = stream.alloc(40 * MIB).unwrap();
        let full = stream.alloc(48 * MIB).unwrap_err();
        assert_eq!((figures(&full).cause, figures(&full).live_bytes), (Cause::Full, 40 * MIB));
        drop(stream.alloc(MIB).unwrap());
    }
    for virtual_memory in [true, false] {
        let (device, stream) = open(virtual_memory);
        let (calls, lost) = (device.calls(), device.lose());
        for _ in 0..2 {
            assert_eq!(stream.alloc(48 * MIB).unwrap_err(), Error::Device(lost.clone()));
        }
        assert!(matches!(lost, BackendError::Lost(_)) && stream.heap().stats().out_of_memory_errors == 0);
        drop(stream);
        assert_eq!(device.calls(), calls + 1, "a lost device is not asked again");
    }
}

#[test]
fn the_simulator_tells_refusals_apart() {
    tells_refusals_apart(SimDevice::builder().build());
}

#[test]
fn the_host_tells_refusals_apart() {
    tells_refusals_apart(HostDevice::new().unwrap());
}

#[test]
fn vulkan_tells_refusals_apart() {
    let device = devheap::vulkan::VulkanDevice::builder().virtual_memory(true).open(0);
    tells_refusals_apart(device.expect("this needs the environment that `ci/vulkan.sh` prints"));
}
