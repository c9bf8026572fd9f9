//! The device and the heap's settings that a seed stands for.

use std::sync::Arc;
use std::time::Duration;

use devheap::sim::SimDevice;
use devheap::{Heap, HeapBuilder, LruLimits, Release, Reservation, Rounding, Strategy};
use fastrand::Rng;

pub const PAGE: u64 = 64 << 10;
/// Little enough that requests often need recovery, and some fail.
const PAGES_PER_THREAD: u64 = 48;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub seed: u64,
    pub threads: u64,
    virtual_memory: bool,
    small_ranges: bool,
    idle_queries: bool,
    /// Whether the device has less than the budget, as if something else used it.
    crowded: bool,
    strategy: Strategy,
    release: Release,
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
            small_ranges: false,
            idle_queries: true,
            crowded: false,
            strategy: Strategy::Grow,
            release: Release::OnTrim,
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
        Self {
            seed,
            threads,
            virtual_memory: seed.is_multiple_of(2),
            small_ranges: grows && rng.bool(),
            idle_queries: rng.bool(),
            crowded: rng.u8(..4) == 0,
            strategy,
            release,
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
        let device = SimDevice::builder().capacity(self.capacity()).page_size(PAGE).reorder(self.seed);
        let device = device.virtual_memory(self.virtual_memory).idle_queries(self.idle_queries);
        if self.small_ranges { device.max_range_size(64 * PAGE) } else { device }.build()
    }

    pub fn heap(&self, device: Arc<SimDevice>) -> HeapBuilder {
        let heap = Heap::builder(device).strategy(self.strategy).release(self.release);
        let heap = heap.retry_limit(self.retry_limit).pinned_limit(self.threads * (8 << 20));
        self.growth_unit.into_iter().fold(heap, HeapBuilder::growth_unit)
    }
}
