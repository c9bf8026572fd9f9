//! What a driver charges for the calls that take and give back memory.

use std::fmt;
use std::time::Duration;

const MIB: f64 = (1 << 20) as f64;

/// The host's time for one call on one page or segment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CallCost {
    /// Microseconds, whatever the size.
    pub micros: f64,
    /// Further microseconds for each MiB.
    pub micros_per_mib: f64,
}

impl CallCost {
    /// A fixed part and a part for each MiB, both in microseconds.
    pub const fn new(micros: f64, micros_per_mib: f64) -> Self {
        Self { micros, micros_per_mib }
    }

    /// The time of `calls` calls whose sizes add up to `bytes`. A result that is negative or no number is zero.
    pub fn time(self, calls: u64, bytes: u64) -> Duration {
        let micros = self.micros * calls as f64 + self.micros_per_mib * (bytes as f64 / MIB);
        Duration::from_nanos((micros * 1e3).round() as u64)
    }
}

impl fmt::Display for CallCost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1} µs + {:.3} µs/MiB", self.micros, self.micros_per_mib)
    }
}

/// The costs behind [`SimDevice::driver_time`](crate::SimDevice::driver_time). It prints as one line for each call.
///
/// The default is a fit to published measurements of CUDA's driver on several cards, which agree that the cost is
/// for each page and depends little on its size. The values are good to a factor of 2 or 3.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostModel {
    /// Allocating a page, as `cuMemCreate` does.
    pub create: CallCost,
    /// Mapping a page, as `cuMemMap` does.
    pub map: CallCost,
    /// Opening a new mapping to the device, as `cuMemSetAccess` does. Every page that is mapped pays it.
    pub set_access: CallCost,
    /// Unmapping a page, as `cuMemUnmap` does.
    pub unmap: CallCost,
    /// Releasing a page, as `cuMemRelease` does.
    pub release: CallCost,
    /// Allocating a segment, as `cuMemAlloc` does.
    pub allocate_segment: CallCost,
    /// Releasing a segment, as `cuMemFree` does.
    pub release_segment: CallCost,
}

impl Default for CostModel {
    fn default() -> Self {
        Self {
            create: CallCost::new(30.0, 0.0),
            map: CallCost::new(2.0, 0.0),
            set_access: CallCost::new(60.0, 0.04),
            unmap: CallCost::new(36.0, 0.0),
            release: CallCost::new(30.0, 0.25),
            // The pair was measured at 66 µs for 16 MiB and 217 µs for 256 MiB, and on another card allocating
            // took three times as long as releasing.
            allocate_segment: CallCost::new(42.0, 0.38),
            release_segment: CallCost::new(14.0, 0.25),
        }
    }
}

impl CostModel {
    /// Each cost, with the name of its field.
    pub fn calls(&self) -> [(&'static str, CallCost); 7] {
        [
            ("create", self.create),
            ("map", self.map),
            ("set_access", self.set_access),
            ("unmap", self.unmap),
            ("release", self.release),
            ("allocate_segment", self.allocate_segment),
            ("release_segment", self.release_segment),
        ]
    }
}

impl fmt::Display for CostModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.calls().map(|(name, cost)| format!("{name:<16}  {cost}")).join("\n"))
    }
}
