//! Sharing a device with others: leaving them room, and saying what they hold.

use devheap::backend::DeviceBackend;
use devheap::sim::{Call, SimDevice};
use devheap::{AllocOptions, Buffer, Cause, Heap, PoolOptions, Stream, StreamOptions};

use crate::rig::*;

/// Takes memory as another library would.
fn take_outside(rig: &Rig, len: u64) -> devheap::Result<Buffer> {
    Heap::builder(rig.device.clone()).budget(len).virtual_memory(false).build()?.stream()?.alloc(len)
}

/// Ends with 1.9 GiB live, after 2.8 GiB were.
fn fragment_and_grow(stream: &Stream) -> Vec<Buffer> {
    let all = allocate(stream, 28, 100 * MIB);
    let mut kept: Vec<_> = all.into_iter().skip(3).step_by(4).collect();
    kept.extend(allocate(stream, 3, 400 * MIB));
    kept
}

fn free_on_device(rig: &Rig) -> u64 {
    rig.device.available_bytes().unwrap().unwrap()
}

#[test]
fn a_heap_with_no_budget_leaves_room_while_its_own_memory_can_serve() {
    for virtual_memory in [true, false] {
        for options in [StreamOptions::new(), like_pytorch()] {
            let rig = Rig::new(SimDevice::builder().capacity(4 * GIB).virtual_memory(virtual_memory));
            let _context = take_outside(&rig, 500 * MIB).unwrap();
            let _kept = fragment_and_grow(&rig.stream_with(options).unwrap());
            assert!(free_on_device(&rig) >= 512 * MIB, "{virtual_memory} {options:?}");
        }
    }
}

#[test]
fn the_room_is_an_eighth_of_a_small_device_and_a_job_that_needs_it_gets_it() {
    let rig = Rig::new(SimDevice::builder().capacity(64 * MIB));
    let [keeper, other] = [(); 2].map(|()| rig.stream_with(like_pytorch()).unwrap());
    drop(keeper.alloc(28 * MIB).unwrap());
    let _first = other.alloc(28 * MIB).unwrap();
    assert_eq!((free_on_device(&rig), rig.stats().host_waits), (8 * MIB, 0));
    let _second = other.alloc(2 * MIB).unwrap();
    assert_eq!(free_on_device(&rig), 8 * MIB);
    let _rest = other.alloc(34 * MIB).unwrap();
    assert_eq!(free_on_device(&rig), 0);
}

#[test]
fn a_budget_that_was_given_is_used_without_a_wait() {
    for is_set_later in [false, true] {
        let device = SimDevice::builder().capacity(4 * GIB);
        let rig = Rig::with(device, |heap| if is_set_later { heap } else { heap.budget(4 * GIB) });
        if is_set_later {
            rig.set_budget(4 * GIB).unwrap();
        }
        let _kept = fragment_and_grow(&rig.stream_with(like_pytorch()).unwrap());
        assert!(free_on_device(&rig) < 512 * MIB && rig.stats().host_waits == 0);
    }
}

#[test]
fn a_stalled_stream_costs_the_room_and_not_the_request() {
    let rig = Rig::new(SimDevice::builder().capacity(64 * MIB));
    let [stalled, other] = [(); 2].map(|()| rig.stream_with(like_pytorch()).unwrap());
    let stall = rig.device.stall(stalled.handle());
    drop(stalled.alloc(32 * MIB).unwrap());
    returns_despite(stall, || drop(other.alloc(32 * MIB).unwrap()));
}

#[test]
fn a_hopeless_request_creates_no_page_and_the_error_says_who_has_the_memory() {
    let rig = Rig::new(SimDevice::builder().capacity(4 * GIB));
    let (_context, [stream]) = (take_outside(&rig, 500 * MIB).unwrap(), rig.streams());
    let calls = rig.device.usage().driver_calls;
    assert_eq!(figures(stream.alloc(3900 * MIB)).cause, Cause::DriverRefused);
    assert_eq!(rig.device.usage().driver_calls, calls);

    let _kept = stream.alloc(3570 * MIB).unwrap();
    for len in [50 * MIB, 5 * GIB] {
        let error = figures(stream.alloc(len));
        assert_eq!((error.others_bytes, error.free_bytes), (500 * MIB, 26 * MIB));
        let text = error.to_string();
        assert!(
            text.contains("on sim (simulated device)") && text.contains("500.0 MiB held outside"),
            "{text}"
        );
    }
}

#[test]
fn a_driver_that_has_more_than_it_said_is_not_taken_at_its_word() {
    let rig = Rig::with(SimDevice::builder().capacity(4 * GIB), |heap| heap.budget(4 * GIB));
    let (cache, [stream]) = (take_outside(&rig, 3 * GIB).unwrap(), rig.streams());
    // As a file cache does, it gives way only once the memory is asked for.
    rig.device.intercept(Call::AllocatePage, 0, move || drop(cache));
    stream.alloc(2 * GIB).unwrap();
}

#[test]
fn a_pool_keeps_its_reserve_of_segments_in_the_margin() {
    let rig = Rig::new(SimDevice::builder().capacity(512 * MIB).virtual_memory(false));
    let [stream] = rig.streams();
    let pool = rig.pool(PoolOptions::new("kept").reserve(40 * MIB)).unwrap();
    let in_pool = |mib| stream.alloc_with(mib * MIB, &AllocOptions::new().pool(&pool));
    drop([40, 40].map(|mib| in_pool(mib).unwrap()));
    let _filler = stream.alloc(400 * MIB).unwrap();
    rig.synchronize().unwrap();
    let before = rig.stats().reserved_bytes;
    drop(in_pool(42).unwrap());
    assert!(rig.stats().reserved_bytes >= before, "{} of {before}", rig.stats().reserved_bytes);
}

#[test]
fn no_page_is_released_in_a_capture_when_the_driver_has_more_than_it_said() {
    let rig = Rig::with(SimDevice::builder().capacity(4 * GIB), |heap| heap.budget(4 * GIB));
    let (cache, [stream]) = (take_outside(&rig, 3 * GIB).unwrap(), rig.streams());
    let device = rig.device.clone();
    let pool = rig.graph_pool().unwrap();
    // SAFETY: nothing is queued, and the driver's capture begins inside the next call for a page.
    let declared = unsafe { stream.begin_capture(&pool) }.unwrap();
    let handle = stream.handle();
    rig.device.intercept(Call::AllocatePage, 0, move || {
        drop(cache);
        device.begin_capture(handle).unwrap();
    });
    let buffer = stream.alloc(2 * GIB);
    assert_eq!(rig.device.hazards(), []);
    rig.device.end_capture(handle).unwrap();
    drop((buffer.unwrap(), declared.end()));
}
