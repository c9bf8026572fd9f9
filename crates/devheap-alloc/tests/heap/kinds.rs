//! Pools, groups and growable buffers, under one budget.

use devheap::backend::BackendError;
use devheap::{AllocOptions, Cause, Error, InvalidRequest, PoolOptions, Strategy};

use crate::rig::*;

#[test]
fn a_pool_has_its_own_limit_and_figures_and_its_buffers_may_outlive_it() {
    let rig = Rig::new(device());
    let ([stream], pool) = (rig.streams(), rig.pool(PoolOptions::new("kv").limit(10 * MIB)).unwrap());
    let options = AllocOptions::new().pool(&pool);
    let kept = stream.alloc_with(4 * MIB, &options).unwrap();
    drop(stream.alloc_with(6 * MIB, &options).unwrap());
    let error = figures(stream.alloc_with(7 * MIB, &options));
    assert_eq!((error.cause, error.largest[0].label.as_deref()), (Cause::PoolLimit, Some("kv")));
    stream.alloc(7 * MIB).unwrap();
    let usage = pool.usage();
    assert_eq!((usage.live_bytes, usage.peak_live_bytes, usage.buffers), (4 * MIB, 10 * MIB, 1));
    drop((options, pool));
    drop(kept);
}

#[test]
fn memory_that_a_pool_sets_aside_is_its_own_until_it_is_dropped() {
    for virtual_memory in [true, false] {
        let rig = Rig::new(device().capacity(64 * MIB).virtual_memory(virtual_memory));
        let [stream] = rig.streams();
        drop(stream.alloc(64 * MIB));
        let pool = rig.pool(PoolOptions::new("scratch").reserve(24 * MIB)).unwrap();
        assert_eq!(figures(stream.alloc(48 * MIB)).pool_bytes, 24 * MIB);
        assert_eq!(figures(rig.pool(PoolOptions::new("second").reserve(48 * MIB))).cause, Cause::Full);
        let rest = stream.alloc(40 * MIB).unwrap();
        rig.write_raw(&stream, &stream.alloc_with(24 * MIB, &AllocOptions::new().pool(&pool)).unwrap());
        drop((pool, rest));
        filled(&stream, 64 * MIB, 1);
    }
}

#[test]
fn a_pool_moves_its_own_idle_pages() {
    let rig = Rig::new(device().capacity(16 * MIB));
    let ([stream], pool) = (rig.streams(), rig.pool(PoolOptions::new("all").reserve(16 * MIB)).unwrap());
    let alloc = |mib| stream.alloc_with(mib * MIB, &AllocOptions::new().pool(&pool)).unwrap();
    let [_a, _, _b, _, _c, _, _d, _] = [2; 8].map(alloc);
    alloc(8);
}

#[test]
fn a_group_is_contiguous_and_freed_piece_by_piece() {
    for strategy in [Strategy::Grow, Strategy::PassThrough] {
        let rig = Rig::with(device(), |heap| heap.strategy(strategy));
        let [stream] = rig.streams();
        let mut group = stream.alloc_group(&[100, 0, 3 * MIB, 256, 0]).unwrap();
        let start = group[0].address();
        assert_eq!(group.iter().map(|it| it.len()).collect::<Vec<_>>(), [100, 0, 3 * MIB, 256, 0]);
        assert_eq!([group[2].address(), group[3].address()], [start + 256, start + 256 + 3 * MIB]);
        stream.fill(&mut group[3], 7).unwrap();
        group.remove(2);
        assert_eq!(rig.stats().live_bytes, 356);
        assert!(holds(&stream, &group[2], 7));
        assert!(stream.alloc_group(&[]).unwrap().is_empty());
        assert_eq!(
            stream.alloc_group(&[u64::MAX - 300, 400]).unwrap_err(),
            InvalidRequest::SizeOverflow.into()
        );
    }
}

#[test]
fn a_growable_buffer_keeps_its_address_and_bytes_and_takes_idle_pages() {
    let rig = Rig::new(device().capacity(32 * MIB));
    let [stream] = rig.streams();
    let mut cache = stream.alloc_growable(MIB, GIB).unwrap();
    stream.fill(&mut cache, 5).unwrap();
    let address = cache.address();
    assert_eq!(rig.stats().reserved_bytes, 2 * MIB);
    filled(&stream, 30 * MIB, 0);
    for len in [MIB + 1, 9 * MIB, 31 * MIB] {
        cache.grow(len).unwrap();
        stream.fill(&mut cache.view_mut(MIB..).unwrap(), 6).unwrap();
        assert_eq!((cache.address(), cache.len(), rig.stats().live_bytes), (address, len, len));
    }
    assert_eq!(figures(cache.grow(40 * MIB)).cause, Cause::NeverFits);
    assert!(matches!(cache.grow(GIB + 1), Err(Error::InvalidRequest(_))));
    assert_eq!(contents(&stream, &cache.view(MIB - 1..MIB + 1).unwrap(), 2), [5, 6]);
    drop(cache);
    assert_eq!(stream.alloc_growable(32 * MIB, 32 * MIB).unwrap().len(), 32 * MIB);
}

#[test]
fn growing_in_place_is_refused_by_name_without_virtual_memory() {
    let rig = Rig::new(device().virtual_memory(false));
    let refused = rig.stream().unwrap().alloc_growable(1, 2).unwrap_err();
    assert!(
        matches!(refused, Error::Device(BackendError::Unsupported(what)) if what.contains("virtual memory"))
    );
}

#[test]
fn padding_keeps_the_next_buffer_away_and_is_not_live() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let padded = stream.alloc_with(2 * MIB, &devheap::AllocOptions::new().padding(4 * KIB)).unwrap();
    let next = stream.alloc(2 * MIB).unwrap();
    assert_eq!((next.address() - padded.address(), rig.stats().live_bytes), (2 * MIB + 4 * KIB, 4 * MIB));
    assert!(stream.alloc_with(1, &devheap::AllocOptions::new().padding(u64::MAX)).is_err());
}
