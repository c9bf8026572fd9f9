//! The ways in which a heap can take memory from its driver and give it back.

use devheap_core::{LruLimits, Rounding};

/// How a heap gets its memory. All are safe across streams.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Strategy {
    /// Best fit over memory that is reserved as it is needed.
    #[default]
    Grow,
    /// Best fit over one reservation, which is made at once, is the budget, and is kept until the heap is gone.
    Fixed(Reservation),
    /// A segment for each buffer. Freed ones are cached, and serve requests of the same rounded size.
    Lru(LruLimits, Rounding),
    /// A segment for each buffer, released as soon as its work has ended, so that a sanitizer sees every one.
    PassThrough,
}

/// The size of a fixed reservation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Reservation {
    /// So many bytes.
    Bytes(u64),
    /// A share of the device's capacity, above 0 and at most 1.
    Share(f64),
}

/// When idle memory goes back to the driver.
///
/// Other than on `trim`, it goes at the first free or synchronisation that finds its work ended. Such frees call
/// the driver, and are slow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Release {
    /// Only on [`Heap::trim`](crate::Heap::trim).
    #[default]
    OnTrim,
    /// Whenever more than this many reserved bytes are neither live nor kept by graphs or pools.
    Above(u64),
    /// As soon as possible.
    AtOnce,
}
