//! Timestamps. Each is one query, which a submission of its own resets and then writes.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ash::vk;
use devheap_backend::internal::lock;
use devheap_backend::{BackendError, Result, TimestampHandle};

use crate::context::Context;
use crate::streams::Stream;
use crate::table::Table;
use crate::{Adoption, VulkanDevice};

const QUERIES_PER_POOL: u32 = 256;

#[derive(Clone, Copy)]
struct Query {
    pool: vk::QueryPool,
    index: u32,
}

struct Timestamp {
    query: Query,
    stream: Arc<Stream>,
    /// The stream's value at which the query has been written.
    value: u64,
    valid_bits: u32,
}

#[derive(Default)]
struct Queries {
    pools: Vec<vk::QueryPool>,
    free: Vec<Query>,
    /// Timestamps that may not have been taken yet, by their stream's number and then by value.
    released: HashMap<u64, BTreeMap<u64, Arc<Timestamp>>>,
}

pub(crate) struct Timestamps {
    context: Arc<Context>,
    nanos_per_tick: f32,
    /// By queue family, and 0 for one that cannot take timestamps.
    valid_bits: Vec<u32>,
    live: Table<Timestamp>,
    queries: Mutex<Queries>,
}

impl Timestamps {
    /// # Safety
    ///
    /// The adoption's handles are valid.
    pub unsafe fn new(adoption: &Adoption<'_>, context: Arc<Context>) -> Self {
        let (instance, physical) = (adoption.instance, adoption.physical_device);
        // SAFETY: the caller's promise.
        let (limits, families) = unsafe {
            (
                instance.get_physical_device_properties(physical).limits,
                instance.get_physical_device_queue_family_properties(physical),
            )
        };
        // A queue that only transfers cannot reset a query.
        let resets = vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS;
        let valid_bits = families
            .iter()
            .map(|family| if family.queue_flags.intersects(resets) { family.timestamp_valid_bits } else { 0 })
            .collect();
        let nanos_per_tick = limits.timestamp_period;
        Self { context, nanos_per_tick, valid_bits, live: Table::new(), queries: Mutex::default() }
    }

    pub fn release(&self, timestamp: TimestampHandle) -> Result<()> {
        self.context.ensure_alive()?;
        let timestamp = self.live.remove(timestamp.0)?;
        let released = &mut lock(&self.queries).released;
        released.entry(timestamp.stream.number).or_default().insert(timestamp.value, timestamp);
        Ok(())
    }

    /// A query that no submission is using.
    fn take_query(&self) -> Result<Query> {
        let Queries { pools, free, released } = &mut *lock(&self.queries);
        if let Some(query) = free.pop() {
            return Ok(query);
        }
        for timestamps in released.values_mut() {
            while let Some(oldest) = timestamps.first_entry()
                && oldest.get().stream.timeline.has_reached(*oldest.key())?
            {
                free.push(oldest.remove().query);
            }
        }
        if let Some(query) = free.pop() {
            return Ok(query);
        }
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(QUERIES_PER_POOL);
        // SAFETY: every device has pools of this type.
        let create = |device: &ash::Device| unsafe { device.create_query_pool(&info, None) };
        let pool = self.context.call("vkCreateQueryPool", create)?;
        pools.push(pool);
        free.extend((1..QUERIES_PER_POOL).map(|index| Query { pool, index }));
        Ok(Query { pool, index: 0 })
    }
}

impl Drop for Timestamps {
    fn drop(&mut self) {
        self.context.destroy(|device| {
            for &pool in &lock(&self.queries).pools {
                // SAFETY: the pools live as long as the device, which waits for all its work first.
                unsafe { device.destroy_query_pool(pool, None) };
            }
        });
    }
}

impl VulkanDevice {
    pub(crate) fn queue_timestamp(&self, stream: Arc<Stream>) -> Result<TimestampHandle> {
        let valid_bits = self.timestamps.valid_bits[stream.timeline.queue.family() as usize];
        if valid_bits == 0 {
            return Err(BackendError::Unsupported("timing work on this queue"));
        }
        let (device, query) = (&self.context.device, self.timestamps.take_query()?);
        // SAFETY: the queue can run both commands, and nothing else is using the query.
        let submitted = unsafe {
            self.run(&stream, |commands| {
                device.cmd_reset_query_pool(commands, query.pool, query.index, 1);
                device.cmd_write_timestamp(
                    commands,
                    vk::PipelineStageFlags::BOTTOM_OF_PIPE,
                    query.pool,
                    query.index,
                );
            })
        };
        let (value, ()) = submitted.inspect_err(|_| lock(&self.timestamps.queries).free.push(query))?;
        Ok(TimestampHandle(self.timestamps.live.insert(Timestamp { query, stream, value, valid_bits })))
    }

    pub(crate) fn time_between(&self, from: TimestampHandle, to: TimestampHandle) -> Result<Duration> {
        self.context.ensure_alive()?;
        let (from, to) = (self.timestamps.live.get(from.0)?, self.timestamps.live.get(to.0)?);
        let is_in_order = (from.stream.number == to.stream.number).then_some(from.value <= to.value);
        let valid_bits = from.valid_bits.min(to.valid_bits);
        let ticks = ticks_between(self.read_query(&from)?, self.read_query(&to)?, valid_bits, is_in_order);
        Ok(Duration::from_nanos((ticks as f64 * f64::from(self.timestamps.nanos_per_tick)).round() as u64))
    }

    fn read_query(&self, timestamp: &Timestamp) -> Result<u64> {
        // Until its submission has run, a query still holds what its last user wrote.
        self.wait(&timestamp.stream, timestamp.value, None)?;
        let (Query { pool, index }, mut ticks) = (timestamp.query, [0]);
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: the query has been written, and its result is one 64-bit number.
        let read = |device: &ash::Device| unsafe {
            device.get_query_pool_results::<u64>(pool, index, &mut ticks, flags)
        };
        self.context.call("vkGetQueryPoolResults", read)?;
        Ok(ticks[0])
    }
}

/// The clock wraps at its valid bits. Where the order of two readings is not known, the shorter way round tells.
fn ticks_between(from: u64, to: u64, valid_bits: u32, is_in_order: Option<bool>) -> u64 {
    let mask = u64::MAX >> u64::BITS.saturating_sub(valid_bits);
    let ticks = to.wrapping_sub(from) & mask;
    if is_in_order.unwrap_or(ticks <= mask / 2) { ticks } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::ticks_between;

    #[test]
    fn time_is_counted_across_a_wrap_and_never_backwards() {
        for (bits, last) in [(36, (1 << 36) - 1), (64, u64::MAX)] {
            assert_eq!(ticks_between(last - 2, 4, bits, None), 7);
            assert_eq!(ticks_between(4, last - 2, bits, None), 0);
            assert_eq!(ticks_between(4, last - 2, bits, Some(true)), last - 6);
            assert_eq!(ticks_between(4, 9, bits, Some(false)), 0);
        }
    }
}
