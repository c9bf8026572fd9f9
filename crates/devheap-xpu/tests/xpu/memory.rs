use std::thread;

use devheap::Error;
use devheap::backend::DeviceBackend;
use devheap_standin::Library;

use crate::rig::{GIB, KIB, MIB, Rig, on_both, run};

on_both!(
    segments_are_aligned_though_the_runtimes_are_not,
    memory_is_not_lent_again_under_a_kernel,
    a_drop_and_a_trim_on_a_fresh_thread_return_the_memory,
);

fn segments_are_aligned_though_the_runtimes_are_not(rig: Rig) {
    let device = rig.device();
    // SAFETY: the size is a multiple of the granularity.
    let segment = unsafe { device.allocate_segment(MIB) }.unwrap();
    assert_ne!(segment.handle.0 % 256, 0, "the stand-in is meant to misalign");
    assert_eq!(segment.address % 256, 0);
    // Past the allocation's end, this would be a violation.
    rig.driver.write(segment.address + MIB - 1, &[1]);
    // SAFETY: no work was queued.
    unsafe { device.release_segment(segment) }.unwrap();
}

#[test]
fn kl2_segments_stay_inside_a_region() {
    run(Library::Xre4, |rig| {
        let stream = rig.heap().stream().unwrap();
        assert!(matches!(stream.alloc(3 * GIB + 1), Err(Error::OutOfMemory(_))));
        assert_eq!(rig.driver.calls_to("xpu_malloc"), 0);
        let buffers: Vec<_> = (0..5).map(|_| stream.alloc(3 * GIB).unwrap()).collect();
        assert_eq!(stream.heap().backend().usage().reserved_bytes, buffers.len() as u64 * 3 * GIB);
    });
}

fn memory_is_not_lent_again_under_a_kernel(rig: Rig) {
    let heap = rig.heap();
    let (busy, other) = (heap.stream().unwrap(), heap.stream().unwrap());
    let (buffer, hold) = (busy.alloc(4 * MIB).unwrap(), rig.hold(&busy));
    let (address, held) = (buffer.address(), rig.driver.outstanding().device_bytes);
    drop(buffer);
    heap.trim().unwrap();
    assert_eq!(rig.driver.outstanding().device_bytes, held);
    assert!(other.alloc(4 * MIB).unwrap().address().abs_diff(address) >= 4 * MIB);
    drop(hold);
    heap.synchronize().unwrap();
    heap.trim().unwrap();
    assert_eq!(rig.driver.outstanding().device_bytes, 0);
}

fn a_drop_and_a_trim_on_a_fresh_thread_return_the_memory(rig: Rig) {
    let heap = rig.heap_on(1);
    let (stream, baseline) = (heap.stream().unwrap(), rig.driver.free_bytes(1));
    for round in 0..20 {
        let mut weights = stream.alloc(GIB).unwrap();
        stream.fill(&mut weights.view_mut(..KIB).unwrap(), round).unwrap();
        assert!(rig.driver.free_bytes(1) <= baseline - GIB);
        let heap = heap.clone();
        let unload = move || {
            drop(weights);
            heap.synchronize().unwrap();
            assert!(heap.trim().unwrap() >= GIB);
            rig.current_device()
        };
        assert_eq!(thread::spawn(unload).join().unwrap(), 0);
        assert_eq!(rig.driver.free_bytes(1), baseline);
    }
}
