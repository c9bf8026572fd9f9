//! Devices and processes that have few addresses.

use devheap::sim::{SimDevice, SimDeviceBuilder};
use devheap::{AllocOptions, Buffer, Cause, PoolOptions, Reservation, Strategy};

use crate::rig::{GIB, MIB, Rig, figures};

/// As a process under `ulimit -v`.
fn limited_to(addresses: u64) -> SimDeviceBuilder {
    SimDevice::builder().addresses(addresses).max_range_size(addresses)
}

/// As Mesa's RADV, whose sparse buffers have 4 GiB of addresses whatever its memory.
fn with_few_sparse_addresses(capacity: u64) -> SimDeviceBuilder {
    SimDevice::builder().capacity(capacity).range_addresses(4 * GIB).max_range_size(4 * GIB)
}

#[test]
fn a_small_buffer_leaves_the_addresses_to_a_large_one() {
    let rig = Rig::new(limited_to(4 * GIB));
    let [stream] = rig.streams();
    let _small = (stream.alloc(8 * MIB).unwrap(), stream.alloc(512).unwrap());
    assert_eq!(stream.alloc(3700 * MIB).unwrap().len(), 3700 * MIB);
}

#[test]
fn thousands_of_pools_fit_in_a_processs_addresses() {
    let rig = Rig::new(SimDevice::builder().capacity(80 * GIB).addresses(4 << 40));
    let pools: Vec<_> = (0..2000).map(|_| rig.graph_pool().unwrap()).collect();
    pools.iter().for_each(|pool| pool.reserve(2 * MIB).unwrap());
    assert_eq!(rig.stats().reserved_bytes, 4000 * MIB);
    // No pool had to make do with a segment.
    assert_eq!(rig.device.outstanding().segments, 0);
}

#[test]
fn a_heap_that_grows_to_a_whole_device_has_few_ranges() {
    let rig = Rig::new(SimDevice::builder().capacity(16 * GIB));
    let [stream] = rig.streams();
    let _all: Vec<_> = (0..1024).map(|_| stream.alloc(16 * MIB).unwrap()).collect();
    assert!(rig.device.outstanding().ranges <= 3, "{:?}", rig.device.outstanding());
}

#[test]
fn idle_memory_gives_its_addresses_back() {
    for strategy in [Strategy::Grow, Strategy::Fixed(Reservation::Bytes(3600 * MIB))] {
        let rig = Rig::with(limited_to(4 * GIB), |heap| heap.strategy(strategy));
        let streams: [_; 3] = rig.streams();
        drop(streams.each_ref().map(|stream| stream.alloc(GIB).unwrap()));
        assert_eq!(streams[0].alloc(3600 * MIB).unwrap().len(), 3600 * MIB);
    }
}

#[test]
fn segments_serve_once_the_ranges_have_no_addresses() {
    let rig = Rig::new(with_few_sparse_addresses(16 * GIB));
    let [stream] = rig.streams();
    let all: Vec<_> = (0..16).map(|_| stream.alloc(GIB).unwrap()).collect();
    assert_eq!(figures(stream.alloc(GIB)).cause, Cause::Full);
    drop(all);

    // Those segments and pages make room for a buffer that no range could hold, and that for pages again.
    drop(stream.alloc(16 * GIB).unwrap());
    drop(stream.alloc_growable(3 * GIB, 3 * GIB).unwrap());
    rig.synchronize().unwrap();
    let pool = rig.pool(PoolOptions::new("weights").reserve(12 * GIB)).unwrap();
    drop(pool);
    rig.trim().unwrap();
    assert_eq!(rig.stats().reserved_bytes, 0);
}

#[test]
fn a_fixed_reservation_may_be_larger_than_all_ranges() {
    let fixed = Strategy::Fixed(Reservation::Share(1.0));
    let rig = Rig::with(with_few_sparse_addresses(16 * GIB), |heap| heap.strategy(fixed));
    let [stream] = rig.streams();
    let all: Vec<Buffer> = (0..16).map(|_| stream.alloc(GIB).unwrap()).collect();
    assert_eq!((all.len(), rig.stats().reserved_bytes), (16, 16 * GIB));
}

#[test]
fn the_error_says_when_addresses_are_what_lacks() {
    let rig = Rig::new(limited_to(4 * GIB));
    let [stream] = rig.streams();
    let kept = stream.alloc(3 * GIB).unwrap();
    let error = figures(stream.alloc(2 * GIB));
    assert_eq!(error.cause, Cause::OutOfAddresses);
    assert!(error.to_string().contains("no address space"), "{error}");
    assert_eq!(figures(stream.alloc_growable(MIB, 2 * GIB)).cause, Cause::OutOfAddresses);
    assert_eq!(figures(rig.pool(PoolOptions::new("cache").reserve(2 * GIB))).cause, Cause::OutOfAddresses);
    let exportable = AllocOptions::new().exportable(true);
    assert_eq!(figures(stream.alloc_with(2 * GIB, &exportable)).cause, Cause::OutOfAddresses);
    drop(kept);
    assert_eq!(stream.alloc(2 * GIB).unwrap().len(), 2 * GIB);
}

#[test]
fn a_device_that_others_fill_is_not_blamed_on_addresses() {
    let rig = Rig::new(with_few_sparse_addresses(16 * GIB));
    let other = devheap::Heap::builder(rig.device.clone()).build().unwrap().stream().unwrap();
    let _theirs: Vec<_> = (0..15).map(|_| other.alloc(GIB).unwrap()).collect();
    assert_eq!(figures(rig.stream().unwrap().alloc(2 * GIB)).cause, Cause::DriverRefused);
    assert_eq!(figures(rig.pool(PoolOptions::new("cache").reserve(2 * GIB))).cause, Cause::DriverRefused);
}
