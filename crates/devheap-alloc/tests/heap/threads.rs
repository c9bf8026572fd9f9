//! Several threads on one heap, under pressure, with real bytes.

use devheap::Heap;
use devheap::backend::DeviceBackend;
use devheap::host::HostDevice;

use crate::rig::*;

#[test]
fn threads_that_share_streams_and_a_tight_budget_keep_their_bytes() {
    let device = HostDevice::builder().capacity(4 * MIB).page_size(64 * KIB).build().unwrap();
    let heap = Heap::builder(device.clone()).build().unwrap();
    let streams = &[(); 3].map(|()| heap.stream().unwrap());
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(thread);
                for _ in 0..150 {
                    let (len, byte) = (rng.u64(1..360 * KIB), rng.u8(..));
                    let [a, b, c] = [(); 3].map(|()| &streams[rng.usize(..3)]);
                    let mut copy = a.alloc(len).unwrap();
                    b.copy(&mut copy, &filled(c, len, byte)).unwrap();
                    assert!(holds(c, &copy, byte));
                }
            });
        }
    });
    heap.check().unwrap();
    heap.synchronize().unwrap();
    heap.trim().unwrap();
    assert_eq!(device.usage().reserved_bytes, 0);
}
