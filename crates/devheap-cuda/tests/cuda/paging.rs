use std::thread;
use std::time::Duration;

use devheap_backend::{DeviceBackend, Priority};
use devheap_cuda::CudaDevice;

use crate::on_standin;

const PAGE: u64 = 2 << 20;

// The stand-in's devices are no peers, so its refusals show which pages were offered to which device.
#[test]
fn a_peer_is_given_the_pages_that_are_mapped_now_and_later() {
    on_standin(|driver| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let memory = device.virtual_memory().unwrap();
        let (range, pages) =
            (memory.reserve_range(4 * PAGE).unwrap(), [memory.allocate_large_page(3 * PAGE).unwrap()]);
        let [first, second] = [0, PAGE].map(|offset| range.span(offset, 3 * PAGE));
        let assert_offered = |address: u64| {
            let violations = driver.take_violations();
            let expected = format!("device 1 has no peer access to {address:#x}");
            assert!(matches!(&violations[..], [only] if only.contains(&expected)), "{violations:?}");
        };

        memory.map(second, &pages).unwrap();
        assert!(device.open_to_peer(1).is_err());
        assert_offered(second.address);
        memory.unmap(second, &pages).unwrap();

        device.open_to_peer(1).unwrap();
        assert!(memory.map(first, &pages).is_err());
        assert_offered(first.address);

        memory.release_page(pages[0]).unwrap();
        memory.release_range(range).unwrap();
    });
}

#[test]
fn pages_can_be_unmapped_after_a_wait_for_unknown_streams() {
    on_standin(|driver| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let (memory, stream) =
            (device.virtual_memory().unwrap(), device.create_stream(Priority::Normal).unwrap());
        let (range, pages) = (memory.reserve_range(PAGE).unwrap(), [memory.allocate_page().unwrap()]);
        let span = range.span(0, PAGE);
        memory.map(span, &pages).unwrap();

        let hold = driver.hold_all();
        device.fill(stream, span, 1).unwrap();
        let releaser = thread::spawn(move || {
            thread::sleep(Duration::from_millis(50));
            drop(hold);
        });
        device.synchronize_unknown_streams().unwrap();
        memory.unmap(span, &pages).unwrap();
        releaser.join().unwrap();

        memory.release_page(pages[0]).unwrap();
        memory.release_range(range).unwrap();
        device.release_stream(stream).unwrap();
    });
}
