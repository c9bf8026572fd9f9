//! The device and the heap's settings that a seed stands for.

use std::sync::Arc;
use std::time::Duration;

use devheap::sim::SimDevice;
use devheap::{Heap, HeapBuilder, LruLimits, Release, Reservation, Rounding, Strategy};
use fastrand::Rng;

pub const PAGE: u64 = 64 << 10;
/// Little enough that requests often need recovery, and some fail.
const PAGES_PER_THREAD: u64 = 48;

/// On a device of this size, new pages are up to eight times the smallest.
const LARGE_DEVICE: u64 = 8 * 1024 * PAGE;

/// What limits the device's addresses.
#[derive(Clone, Copy, Debug)]
enum Addresses {
    Plenty,
    SmallRanges,
    /// All ranges together have fewer than the device has memory, as with Vulkan's sparse buffers.
    FewForRanges,
    /// Ranges and segments share a limit, as under `ulimit -v`.
    FewForTheProcess,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub seed: u64,
    pub threads: u64,
    virtual_memory: bool,
    addresses: Addresses,
    idle_queries: bool,
    /// Whether the device has less than the budget, as if something else used it.
    crowded: bool,
    /// Whether the device is far larger than the budget, which is set only once the heap has taken large pages.
    has_large_pages: bool,
    strategy: Strategy,
    release: Release,
    pub learns: bool,
    growth_unit: Option<u64>,
    retry_limit: Duration,
}

impl Setup {
    /// The defaults, as a long job would run.
    pub fn lasting(seed: u64, threads: u64) -> Self {
        Self {
            seed,
            threads,
            virtual_memory: true,
            addresses: Addresses::Plenty,
            idle_queries: true,
            crowded: false,
            has_large_pages: false,
            strategy: Strategy::Grow,
            release: Release::OnTrim,
            learns: false,
            growth_unit: None,
            retry_limit: Duration::ZERO,
        }
    }

    /// Any ten seeds in a row cover every strategy, with and without virtual memory.
    pub fn random(seed: u64, threads: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let strategy = match seed % 5 {
            0 | 1 => Strategy::Grow,
            2 => Strategy::Fixed(Reservation::Share(0.5 + rng.f64() / 4.0)),
            3 => {
                let rounding = if rng.bool() { Rounding::Exact } else { Rounding::PowerOfTwo };
                Strategy::Lru(LruLimits::blocks(rng.usize(..32)).auto_resize(rng.bool()), rounding)
            }
            _ => Strategy::PassThrough,
        };
        let grows = matches!(strategy, Strategy::Grow);
        let release = match rng.u8(..4) {
            0 if grows => Release::AtOnce,
            1 if grows => Release::Above(rng.u64(..16 * PAGE)),
            _ => Release::OnTrim,
        };
        let can_learn = release == Release::OnTrim && matches!(strategy, Strategy::Grow | Strategy::Fixed(_));
        let addresses = match rng.u8(..6) {
            0 | 1 if grows => Addresses::SmallRanges,
            2 => Addresses::FewForRanges,
            3 => Addresses::FewForTheProcess,
            _ => Addresses::Plenty,
        };
        let crowded = rng.u8(..4) == 0;
        Self {
            seed,
            threads,
            virtual_memory: seed.is_multiple_of(2),
            addresses,
            idle_queries: rng.bool(),
            crowded,
            has_large_pages: grows && !crowded && matches!(addresses, Addresses::Plenty),
            strategy,
            release,
            learns: can_learn && rng.u8(..4) > 0,
            growth_unit: rng.bool().then(|| rng.u64(1..8) * PAGE),
            retry_limit: Duration::from_micros(if rng.u8(..8) == 0 { 20 } else { 0 }),
        }
    }

    pub fn capacity(&self) -> u64 {
        self.threads * PAGES_PER_THREAD * PAGE
    }

    /// What something else holds of the device.
    pub fn taken_by_others(&self) -> u64 {
        if self.crowded { self.capacity() / 8 } else { 0 }
    }

    pub fn device(&self) -> Arc<SimDevice> {
        let size = if self.has_large_pages { LARGE_DEVICE } else { self.capacity() };
        let device = SimDevice::builder().capacity(size).page_size(PAGE).reorder(self.seed);
        let device = device.virtual_memory(self.virtual_memory).idle_queries(self.idle_queries);
        let capacity = self.capacity();
        let device = match self.addresses {
            Addresses::Plenty => device,
            Addresses::SmallRanges => device.max_range_size(64 * PAGE),
            Addresses::FewForRanges => device.range_addresses(capacity / 2).max_range_size(capacity / 2),
            Addresses::FewForTheProcess => device.addresses(2 * capacity).max_range_size(capacity),
        };
        device.build()
    }

    /// Leaves a new heap with large idle pages, if it is to have them.
    pub fn prepare(&self, heap: &Heap) -> devheap::Result<()> {
        if self.has_large_pages {
            drop(heap.stream()?.alloc(self.capacity() * 3 / 4)?);
            heap.set_budget(self.capacity())?;
        }
        Ok(())
    }

    pub fn heap(&self, device: Arc<SimDevice>) -> HeapBuilder {
        let heap = Heap::builder(device).strategy(self.strategy).release(self.release).learn(self.learns);
        let heap = heap.retry_limit(self.retry_limit).pinned_limit(self.threads * (8 << 20));
        self.growth_unit.into_iter().fold(heap, HeapBuilder::growth_unit)
    }
}
