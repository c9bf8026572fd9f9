//! The LRU pool and its cache, over a backing that has addresses and no bytes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use devheap_core::{
    Backing, LruCache, LruCounters, LruLimits, LruPool, PoolBlock, PoolError, Rounding, SizeClass,
    SizeClassError,
};

#[derive(Debug, PartialEq, thiserror::Error)]
enum Refusal {
    #[error("full")]
    Full,
    #[error("unsupported alignment")]
    Unsupported,
}

/// Never issues an address twice, and checks each release against its allocation.
#[derive(Default)]
struct Device {
    capacity: u64,
    used: u64,
    top: u64,
    live: HashMap<u64, SizeClass>,
    attempts: u64,
    released: Vec<u64>,
}

impl Backing for Device {
    type Block = u64;
    type Error = Refusal;

    fn allocate(&mut self, class: SizeClass) -> Result<u64, Refusal> {
        self.attempts += 1;
        if class.alignment() > 1 << 20 {
            return Err(Refusal::Unsupported);
        }
        if class.size() > self.capacity - self.used {
            return Err(Refusal::Full);
        }
        let address = self.top.next_multiple_of(class.alignment());
        (self.top, self.used) = (address + class.size(), self.used + class.size());
        self.live.insert(address, class);
        Ok(address)
    }

    fn release(&mut self, class: SizeClass, address: u64) {
        assert_eq!(self.live.remove(&address), Some(class));
        self.used -= class.size();
        self.released.push(address);
    }

    fn is_out_of_memory(&self, error: &Refusal) -> bool {
        *error == Refusal::Full
    }
}

fn device(capacity: u64) -> Device {
    Device { capacity, ..Device::default() }
}

fn pool(limits: LruLimits) -> LruPool<Device> {
    LruPool::builder(device(u64::MAX)).limits(limits).build()
}

fn class(size: u64) -> SizeClass {
    Rounding::Exact.classify(size, 1).unwrap().unwrap()
}

fn address(block: &PoolBlock<u64>) -> u64 {
    *block.get().unwrap()
}

/// Allocates and frees a block, and returns its address.
fn cycle(pool: &mut LruPool<Device>, size: u64) -> u64 {
    let block = pool.allocate(size, 4).unwrap();
    let address = address(&block);
    pool.free(block).unwrap();
    address
}

/// Hits, misses, puts and evictions.
fn counts(pool: &LruPool<Device>) -> [u64; 4] {
    let counters = pool.cache().counters();
    [counters.hits, counters.misses, counters.puts, counters.evictions]
}

#[test]
fn power_of_two_rounding_leaves_a_power_of_two_in_its_own_class() {
    for (size, rounded) in [(1, 1), (2, 2), (9, 16), (16, 16), (41234, 65536), (65535, 65536), (65536, 65536)]
    {
        let mut pool = LruPool::builder(device(rounded)).rounding(Rounding::PowerOfTwo).build();
        assert_eq!(pool.allocate(size, 64).unwrap().size(), rounded);
    }
}

#[test]
fn a_hit_needs_the_same_size_and_the_same_alignment() {
    let mut pool = LruPool::new(device(u64::MAX));
    for round in 0..2 {
        for (size, alignment) in (0..16).map(|shift| (111, 1 << shift)).chain([(110, 1), (112, 1)]) {
            let block = pool.allocate(size, alignment).unwrap();
            assert_eq!((address(&block) % alignment, block.size()), (0, size));
            pool.free(block).unwrap();
        }
        assert_eq!(counts(&pool), [round * 18, 18, (round + 1) * 18, 0]);
    }
}

#[test]
fn size_zero_owns_nothing_and_counts_for_nothing() {
    let mut pool = LruPool::builder(device(0)).rounding(Rounding::PowerOfTwo).build();
    let block = pool.allocate(0, 4).unwrap();
    assert_eq!((block.get(), block.size()), (None, 0));
    pool.free(block).unwrap();
    assert_eq!((counts(&pool), pool.backing().attempts), ([0; 4], 0));
}

#[test]
fn invalid_requests_never_reach_the_backing() {
    for (rounding, size, alignment) in
        [(Rounding::PowerOfTwo, (1 << 63) + 1, 1), (Rounding::Exact, u64::MAX, 2)]
    {
        let mut pool = LruPool::builder(device(u64::MAX)).rounding(rounding).build();
        let overflow = SizeClassError::Overflow { size, alignment };
        assert_eq!(pool.allocate(size, alignment).unwrap_err(), overflow.into());
        for (size, alignment) in [(8, 0), (8, 3), (0, u64::MAX)] {
            assert_eq!(
                pool.allocate(size, alignment).unwrap_err(),
                SizeClassError::Alignment { alignment }.into()
            );
        }
        assert_eq!((counts(&pool), pool.backing().attempts), ([0; 4], 0));
    }
}

#[test]
fn a_limit_of_zero_passes_through_and_counts_nothing() {
    let mut pool = pool(LruLimits::blocks(0).auto_resize(true));
    let addresses: Vec<_> = (0..2000).map(|_| cycle(&mut pool, 16)).collect();
    assert_eq!(pool.backing().released, addresses);
    assert_eq!((pool.cache().counters(), pool.cache().block_limit()), (LruCounters::default(), 0));
}

#[test]
fn a_full_pool_evicts_the_block_freed_longest_ago_and_observers_see_only_the_backing() {
    let (allocated, released) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
    let log_into = |log: &Arc<Mutex<Vec<u64>>>| {
        let log = Arc::clone(log);
        move |class: SizeClass, _: &u64| log.lock().unwrap().push(class.size())
    };
    let builder = LruPool::builder(device(u64::MAX)).limits(LruLimits::blocks(2));
    let mut pool = builder.on_allocate(log_into(&allocated)).on_release(log_into(&released)).build();

    let addresses = [16, 16, 4, 2, 4, 2].map(|size| cycle(&mut pool, size));
    assert_eq!((addresses[0], addresses[2], addresses[3]), (addresses[1], addresses[4], addresses[5]));
    assert_eq!(counts(&pool), [3, 3, 6, 1]);
    assert_eq!(*allocated.lock().unwrap(), [16, 4, 2]);
    assert_eq!(*released.lock().unwrap(), [16]);

    pool.clear();
    assert_eq!(*released.lock().unwrap(), [16, 4, 2]);
    assert_eq!((counts(&pool), pool.backing().used), ([0; 4], 0));

    // Dropping the pool releases what is idle, and not what is lent.
    let _lent = pool.allocate(7, 4).unwrap();
    cycle(&mut pool, 9);
    drop(pool);
    assert_eq!(*released.lock().unwrap(), [16, 4, 2, 9]);
}

#[test]
fn auto_resize_raises_a_limit_that_thrashes_to_100() {
    for (auto_resize, limit) in [(true, 100), (false, 2)] {
        let mut pool = pool(LruLimits::blocks(2).auto_resize(auto_resize));
        let round = |pool: &mut _| (0..10).for_each(|shift| _ = cycle(pool, 64 << shift));
        round(&mut pool);
        assert_eq!((counts(&pool), pool.cache().block_limit()), ([0, 10, 10, 8], 2));
        (0..120).for_each(|_| round(&mut pool));
        assert_eq!(pool.cache().block_limit(), limit);
    }
}

#[test]
fn auto_resize_grows_by_a_tenth_at_each_1000th_eviction_and_never_shrinks() {
    let mut pool = LruPool::new(device(u64::MAX));
    let mut sizes = 1..;
    for (before, after) in [(100, 110), (110, 121), (121, 133)] {
        while pool.cache().counters().evictions < 999 {
            cycle(&mut pool, sizes.next().unwrap());
        }
        assert_eq!(pool.cache().block_limit(), before);
        cycle(&mut pool, sizes.next().unwrap());
        assert_eq!((pool.cache().block_limit(), counts(&pool)), (after, [0; 4]));
    }
    pool.clear();
    assert_eq!(pool.cache().block_limit(), 133);
}

#[test]
fn auto_resize_needs_both_rates_above_one_in_500() {
    // The limit after 1000 evictions, given totals of puts, misses and hits.
    let limit_after = |puts: u64, misses: u64, hits: u64| {
        let mut cache = LruCache::new(LruLimits::blocks(1).auto_resize(true));
        (0..misses).for_each(|_| assert_eq!(cache.take(class(1)), None));
        for index in 0..puts - 1001 {
            assert!(cache.put(class(1), ()).is_empty());
            let left = if index < hits { cache.take(class(1)) } else { cache.trim(0).pop().map(drop) };
            assert!(left.is_some());
        }
        assert_eq!((0..1001).map(|_| cache.put(class(1), ()).len()).sum::<usize>(), 1000);
        cache.block_limit()
    };
    assert_eq!([limit_after(499_999, 1, 0), limit_after(500_000, 1, 0)], [100, 1]);
    assert_eq!([limit_after(5000, 2, 997), limit_after(5000, 2, 998)], [100, 1]);
}

#[test]
fn the_byte_limit_evicts_the_oldest_and_an_oversized_block_evicts_nothing() {
    let mut pool = pool(LruLimits::blocks(10).bytes(100));
    let [first, second, _] = [20, 30, 50].map(|size| cycle(&mut pool, size));
    let oversized = cycle(&mut pool, 101);
    assert_eq!((pool.cache().idle_bytes(), &pool.backing().released[..]), (100, &[oversized][..]));
    cycle(&mut pool, 21);
    assert_eq!((pool.cache().idle_bytes(), &pool.backing().released[1..]), (71, &[first, second][..]));
}

#[test]
fn evictions_for_bytes_do_not_grow_the_block_limit() {
    let mut pool = pool(LruLimits::blocks(1).bytes(10).auto_resize(true));
    (0..3000).for_each(|index| _ = cycle(&mut pool, 8 + index % 2));
    assert_eq!((pool.cache().block_limit(), pool.cache().counters().byte_evictions), (1, 2999));
}

#[test]
fn idle_bytes_cannot_overflow() {
    let mut cache = LruCache::new(LruLimits::blocks(10));
    assert!(cache.put(class(1 << 63), 'a').is_empty());
    assert_eq!(cache.put(class(1 << 63), 'b'), [(class(1 << 63), 'a')]);
}

#[test]
fn a_full_backing_gets_the_oldest_blocks_back_and_is_asked_again() {
    let mut pool = LruPool::new(device(100));
    let [first, second, _, _] = [10, 20, 30, 40].map(|size| cycle(&mut pool, size));
    let _block = pool.allocate(25, 4).unwrap();
    assert_eq!((&pool.backing().released[..], pool.cache().counters().trimmed), (&[first, second][..], 2));
}

#[test]
fn out_of_memory_comes_only_with_nothing_idle_and_the_pool_still_works() {
    let mut pool = LruPool::new(device(100));
    let _lent = pool.allocate(50, 4).unwrap();
    cycle(&mut pool, 10);
    let error = pool.allocate(51, 1).unwrap_err();
    assert_eq!(error, PoolError::Backing { class: class(51), source: Refusal::Full });
    assert_eq!(error.to_string(), "the backing could not allocate 51 bytes aligned to 1");
    assert_eq!(pool.cache().idle_blocks(), 0);
    cycle(&mut pool, 50);
}

#[test]
fn an_error_that_memory_cannot_cure_spares_the_idle_blocks() {
    let mut pool = LruPool::new(device(100));
    cycle(&mut pool, 10);
    assert!(matches!(
        pool.allocate(1, 1 << 30),
        Err(PoolError::Backing { source: Refusal::Unsupported, .. })
    ));
    assert_eq!((pool.cache().idle_blocks(), pool.backing().attempts), (1, 2));
}

#[test]
fn another_pools_block_is_handed_back() {
    let (mut lender, mut other) = (LruPool::new(device(100)), LruPool::new(device(100)));
    let refused = other.free(lender.allocate(8, 1).unwrap()).unwrap_err();
    lender.free(refused.0).unwrap();
    assert_eq!((lender.cache().idle_bytes(), other.cache().idle_bytes()), (8, 0));
}

/// A scan of equal keys would take 10^10 steps here.
#[test]
fn many_blocks_of_one_class_are_evicted_without_a_scan() {
    const BLOCKS: usize = 100_000;
    let mut cache = LruCache::new(LruLimits::blocks(BLOCKS));
    let evicted = (0..2 * BLOCKS).flat_map(|block| cache.put(class(8), block));
    assert!(evicted.map(|(_, block)| block).eq(0..BLOCKS));
    assert_eq!(cache.take(class(8)), Some(2 * BLOCKS - 1));
}

#[test]
fn the_cache_agrees_with_a_list_in_order_of_age() {
    let bytes = |list: &[(SizeClass, u32)]| list.iter().map(|(class, _)| class.size()).sum::<u64>();
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (max_blocks, max_bytes) = (random.usize(1..20), random.u64(1..120));
        let mut cache = LruCache::new(LruLimits::blocks(max_blocks).bytes(max_bytes));
        let mut list = Vec::new();
        for block in 0..500 {
            let class =
                Rounding::Exact.classify(1 << random.u32(1..5), 1 << random.u32(..2)).unwrap().unwrap();
            match random.u32(..40) {
                0 => {
                    let keep = random.u64(..max_bytes);
                    let first_kept = (0..).find(|&index| bytes(&list[index..]) <= keep).unwrap();
                    assert_eq!(cache.trim(keep), list.drain(..first_kept).as_slice(), "seed {seed}");
                }
                1..16 => {
                    let modulus = random.u32(1..4);
                    let accept = |block: &u32| block.is_multiple_of(modulus);
                    let newest = list.iter().rposition(|(other, block)| *other == class && accept(block));
                    assert_eq!(
                        cache.take_where(class, accept),
                        newest.map(|at| list.remove(at).1),
                        "seed {seed}"
                    );
                }
                _ if class.size() > max_bytes => assert_eq!(cache.put(class, block), [(class, block)]),
                _ => {
                    list.push((class, block));
                    let fits = |kept: &[_]| kept.len() <= max_blocks && bytes(kept) <= max_bytes;
                    let first_kept = (0..).find(|&index| fits(&list[index..])).unwrap();
                    assert_eq!(cache.put(class, block), list.drain(..first_kept).as_slice(), "seed {seed}");
                }
            }
            assert_eq!((cache.idle_blocks(), cache.idle_bytes()), (list.len(), bytes(&list)), "seed {seed}");
        }
        assert_eq!(cache.clear(), list, "seed {seed}");
    }
}

#[test]
fn the_pool_lends_no_block_twice_fails_only_when_it_must_and_gives_everything_back() {
    const CAPACITY: u64 = 300;
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let limits = LruLimits::blocks(random.usize(..12)).bytes(random.u64(..CAPACITY));
        let rounding = if random.bool() { Rounding::Exact } else { Rounding::PowerOfTwo };
        let mut pool = LruPool::builder(device(CAPACITY)).limits(limits).rounding(rounding).build();
        let mut lent: Vec<PoolBlock<u64>> = Vec::new();
        for _ in 0..500 {
            let lent_bytes: u64 = lent.iter().map(PoolBlock::size).sum();
            assert_eq!(pool.backing().used, lent_bytes + pool.cache().idle_bytes(), "seed {seed}");
            if !lent.is_empty() && random.bool() {
                pool.free(lent.swap_remove(random.usize(..lent.len()))).unwrap();
                continue;
            }
            let (size, alignment) = (9 * random.u64(1..8), 1 << random.u32(..3));
            let class = rounding.classify(size, alignment).unwrap().unwrap();
            let result = pool.allocate(size, alignment);
            assert_eq!(result.is_ok(), lent_bytes + class.size() <= CAPACITY, "seed {seed}");
            if let Ok(block) = result {
                assert_eq!(pool.backing().live[&address(&block)], class, "seed {seed}");
                assert!(lent.iter().all(|other| address(other) != address(&block)), "seed {seed}");
                lent.push(block);
            }
        }
        lent.into_iter().for_each(|block| pool.free(block).unwrap());
        pool.clear();
        assert!(pool.backing().live.is_empty(), "seed {seed}");
    }
}
