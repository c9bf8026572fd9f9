use std::num::NonZeroU64;
use std::sync::Arc;

use devheap_backend::DeviceInfo;

use crate::addresses::FIRST_ADDRESS;
use crate::{CostModel, SimDevice};

const ALIGNMENT: u64 = 256;

/// Describes a [`SimDevice`]. A size that no device could have is moved to one that it could.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct SimDeviceBuilder(Settings);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub capacity: u64,
    pub page_size: u64,
    pub max_page_size: u64,
    pub virtual_memory: bool,
    pub max_range_size: u64,
    pub range_addresses: u64,
    pub addresses: u64,
    pub max_segment_size: u64,
    pub max_segments: u64,
    pub idle_queries: bool,
    pub asynchronous_copies: bool,
    pub chained_copies: bool,
    pub priorities: bool,
    pub captures: bool,
    pub exports: bool,
    pub contents: bool,
    pub shares_pinned_memory: bool,
    pub reorder_seed: Option<u64>,
    pub link_speed: Option<NonZeroU64>,
    pub queries_advance_clock: bool,
    pub costs: CostModel,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            capacity: 1 << 40,
            page_size: 2 << 20,
            max_page_size: u64::MAX,
            virtual_memory: true,
            max_range_size: 1 << 48,
            range_addresses: u64::MAX,
            addresses: u64::MAX,
            max_segment_size: u64::MAX,
            max_segments: u64::MAX,
            idle_queries: true,
            asynchronous_copies: true,
            chained_copies: true,
            priorities: false,
            captures: true,
            exports: true,
            contents: false,
            shares_pinned_memory: false,
            reorder_seed: None,
            link_speed: None,
            queries_advance_clock: false,
            costs: CostModel::default(),
        }
    }
}

impl Settings {
    pub fn info(&self) -> DeviceInfo {
        let mut info = DeviceInfo::new("sim", "simulated device", self.capacity);
        info.is_emulated = true;
        info.alignment = ALIGNMENT;
        info.segment_granularity = self.page_size;
        info.max_segment_size = self.max_segment_size;
        info.max_segments = self.max_segments;
        info.asynchronous_copies = self.asynchronous_copies;
        info.chained_copies = self.chained_copies;
        info.stream_priorities = self.priorities;
        info
    }
}

impl SimDeviceBuilder {
    /// Bytes of device memory. The default is 1 TiB.
    pub fn capacity(self, capacity: u64) -> Self {
        Self(Settings { capacity, ..self.0 })
    }

    /// The size of the smallest page, which divides the size of every page and segment. It is rounded up to a power of
    /// two between 256 bytes and 1 TiB. The default is 2 MiB.
    pub fn page_size(self, size: u64) -> Self {
        Self(Settings { page_size: size.clamp(ALIGNMENT, FIRST_ADDRESS).next_power_of_two(), ..self.0 })
    }

    /// The largest page, rounded down to a multiple of the smallest and at least that. By default there is no limit.
    pub fn max_page_size(self, max_page_size: u64) -> Self {
        Self(Settings { max_page_size, ..self.0 })
    }

    /// Whether the device can map pages. On by default.
    pub fn virtual_memory(self, virtual_memory: bool) -> Self {
        Self(Settings { virtual_memory, ..self.0 })
    }

    /// The largest range, rounded down to whole pages and at least one. The default is 256 TiB.
    pub fn max_range_size(self, max_range_size: u64) -> Self {
        Self(Settings { max_range_size, ..self.0 })
    }

    /// How many addresses all ranges and segments may have together, as under `ulimit -v`. By default there is no limit.
    pub fn addresses(self, addresses: u64) -> Self {
        Self(Settings { addresses, ..self.0 })
    }

    /// How many addresses all ranges may have together, as with Vulkan's sparse buffers. By default there is no limit.
    pub fn range_addresses(self, range_addresses: u64) -> Self {
        Self(Settings { range_addresses, ..self.0 })
    }

    /// The largest segment, rounded down to whole pages and at least one. By default there is no limit.
    pub fn max_segment_size(self, max_segment_size: u64) -> Self {
        Self(Settings { max_segment_size, ..self.0 })
    }

    /// How many segments may exist at one time. By default there is no limit.
    pub fn max_segments(self, max_segments: u64) -> Self {
        Self(Settings { max_segments, ..self.0 })
    }

    /// Whether `is_idle` can tell. If not, it always answers `false`. On by default.
    pub fn idle_queries(self, idle_queries: bool) -> Self {
        Self(Settings { idle_queries, ..self.0 })
    }

    /// Whether uploads and downloads return before they have ended. If not, each one synchronizes its
    /// stream. On by default.
    pub fn asynchronous_copies(self, asynchronous_copies: bool) -> Self {
        Self(Settings { asynchronous_copies, ..self.0 })
    }

    /// Whether order on the device is enough between copies that share this device's pinned bytes. If not, and
    /// always for other host memory, it is a hazard to queue one before the host has seen the other end. On by
    /// default.
    pub fn chained_copies(self, chained_copies: bool) -> Self {
        Self(Settings { chained_copies, ..self.0 })
    }

    /// Whether, of work that is due at the same tick, the more urgent stream's runs first. In
    /// [timed mode](Self::link_speed) its copies also get the link first. Off by default.
    pub fn priorities(self, priorities: bool) -> Self {
        Self(Settings { priorities, ..self.0 })
    }

    /// Whether a graph capture can be declared. On by default.
    pub fn captures(self, captures: bool) -> Self {
        Self(Settings { captures, ..self.0 })
    }

    /// Whether segments can be exportable. On by default.
    pub fn exports(self, exports: bool) -> Self {
        Self(Settings { exports, ..self.0 })
    }

    /// Whether device memory holds bytes, which copies and fills change when they end. Bytes cost host
    /// memory only once written, and read as `0xCD` until then. Off by default: copies touch nothing.
    pub fn contents(self, contents: bool) -> Self {
        Self(Settings { contents, ..self.0 })
    }

    /// Lays all pinned regions over the same host memory, so that together they take hardly more of the process's
    /// addresses than the largest. The checker still tells them apart.
    ///
    /// # Safety
    ///
    /// [Contents](Self::contents) stay off, and no two pinned regions' bytes are ever borrowed at once.
    #[doc(hidden)]
    pub unsafe fn share_pinned_memory(self) -> Self {
        Self(Settings { shares_pinned_memory: true, ..self.0 })
    }

    /// Gives each stream a random pace and each piece of work a random latency of at most 256 ticks, so
    /// that streams overtake each other. The same seed and calls give the same timing. By default every
    /// latency is 64 ticks.
    pub fn reorder(self, seed: u64) -> Self {
        Self(Settings { reorder_seed: Some(seed), ..self.0 })
    }

    /// Turns on timed mode, in which a tick is a nanosecond and work takes time. It has no latency, so
    /// [`reorder`](Self::reorder) does nothing. The speed is that of each direction, and at least 1.
    ///
    /// - Work starts once it is queued, and what it follows on its stream or by a wait has ended.
    /// - An upload or a download also needs its direction of the link, which carries one copy at a time. Of the
    ///   copies that are ready for it, the most urgent goes first, and then the first queued.
    /// - It takes its bytes over this speed, rounded up to a nanosecond. Fills and copies inside the device are
    ///   20 times as fast, and only a kernel from [`launch_for`](SimDevice::launch_for) takes any time.
    /// - The host is infinitely fast. Its time moves when it waits, to the end of what it waited for. A
    ///   synchronous copy, a full queue and a [drain](SimDevice::drain) are waits too, and a timeout counts real
    ///   time only.
    /// - Work that is stalled gives up the link, and starts again when it is resumed. A host that waits for it
    ///   sees all other work end first.
    pub fn link_speed(self, bytes_per_second: u64) -> Self {
        Self(Settings { link_speed: NonZeroU64::new(bytes_per_second.max(1)), ..self.0 })
    }

    /// Whether each `has_passed` and `is_idle` takes one tick, so that a loop that only polls comes to an
    /// end. Off by default.
    pub fn queries_advance_clock(self, queries_advance_clock: bool) -> Self {
        Self(Settings { queries_advance_clock, ..self.0 })
    }

    /// The costs that [`SimDevice::driver_time`] adds up. They delay nothing.
    pub fn cost_model(self, costs: CostModel) -> Self {
        Self(Settings { costs, ..self.0 })
    }

    /// Opens the device.
    pub fn build(self) -> Arc<SimDevice> {
        let page_size = self.0.page_size;
        let whole_pages = |size: u64| (size / page_size).max(1) * page_size;
        Arc::new(SimDevice::new(Settings {
            max_page_size: whole_pages(self.0.max_page_size),
            max_range_size: whole_pages(self.0.max_range_size),
            max_segment_size: whole_pages(self.0.max_segment_size),
            ..self.0
        }))
    }
}
