//! A timeline semaphore whose values are signalled, one after the other, by submissions to one queue.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ash::prelude::VkResult;
use ash::vk;
use devheap_backend::Result;
use devheap_backend::internal::lock;

use crate::Queue;
use crate::context::Context;

/// After a burst of work, a timeline's command buffers dwindle to this many.
const KEPT_COMMAND_BUFFERS: usize = 32;

/// A value of a timeline semaphore.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TimelinePoint {
    /// The semaphore.
    pub semaphore: vk::Semaphore,
    /// The value that it reaches.
    pub value: u64,
}

impl TimelinePoint {
    /// The point at which the semaphore reaches the value.
    pub fn new(semaphore: vk::Semaphore, value: u64) -> Self {
        Self { semaphore, value }
    }
}

pub(crate) struct Timeline {
    context: Arc<Context>,
    semaphore: vk::Semaphore,
    pub queue: Queue,
    /// Written under the queue's lock, once the submission that signals it has been accepted.
    submitted: AtomicU64,
    /// The highest value that the host has seen.
    reached: AtomicU64,
    /// Each with the value after which it can be recorded again, oldest first.
    used_commands: Mutex<VecDeque<(u64, Commands)>>,
}

impl Timeline {
    pub fn new(context: Arc<Context>, queue: Queue) -> Result<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the feature is enabled.
        let semaphore =
            context.call("vkCreateSemaphore", |device| unsafe { device.create_semaphore(&info, None) })?;
        let [submitted, reached] = [0, 0].map(AtomicU64::new);
        Ok(Self { context, semaphore, queue, submitted, reached, used_commands: Mutex::default() })
    }

    pub fn at(&self, value: u64) -> TimelinePoint {
        TimelinePoint { semaphore: self.semaphore, value }
    }

    /// The value that is reached when all the work so far has ended.
    pub fn submitted(&self) -> u64 {
        self.submitted.load(Ordering::Acquire)
    }

    pub fn has_reached(&self, value: u64) -> Result<bool> {
        if self.reached.load(Ordering::Acquire) >= value {
            return Ok(true);
        }
        Ok(self.poll()? >= value)
    }

    /// Asks the driver for the value. On a lost device, a driver may let waiters go by signalling the largest
    /// value and still report success. No submission signals that one.
    fn poll(&self) -> Result<u64> {
        let now = self.context.call("vkGetSemaphoreCounterValue", |device| {
            // SAFETY: the semaphore is a timeline.
            match unsafe { device.get_semaphore_counter_value(self.semaphore) } {
                Ok(u64::MAX) => Err(vk::Result::ERROR_DEVICE_LOST),
                other => other,
            }
        })?;
        self.reached.fetch_max(now, Ordering::AcqRel);
        Ok(now)
    }

    pub fn wait(&self, value: u64, timeout: Option<Duration>) -> Result<bool> {
        if self.reached.load(Ordering::Acquire) >= value {
            return Ok(true);
        }
        let nanoseconds = timeout.and_then(|limit| limit.as_nanos().try_into().ok()).unwrap_or(u64::MAX);
        let (semaphores, values) = ([self.semaphore], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        loop {
            // SAFETY: the semaphore is a timeline.
            let wait = |device: &ash::Device| match unsafe { device.wait_semaphores(&info, nanoseconds) } {
                Err(vk::Result::TIMEOUT) => Ok(false),
                other => other.map(|()| true),
            };
            if self.context.call("vkWaitSemaphores", wait)? {
                // A wait on a lost device may succeed, though the work never ran.
                self.poll()?;
                self.reached.fetch_max(value, Ordering::AcqRel);
                return Ok(true);
            }
            if timeout.is_some() {
                return Ok(false);
            }
        }
    }

    /// Submits a batch behind the last one and the `waits`, and returns the value that it signals.
    ///
    /// # Safety
    ///
    /// The command buffers are ready for this queue. They and the semaphores live until the batch has ended.
    pub unsafe fn submit(&self, commands: &[vk::CommandBuffer], waits: &[TimelinePoint]) -> Result<u64> {
        self.advance("vkQueueSubmit", |device, queue, last| {
            let (semaphores, values): (Vec<_>, Vec<_>) =
                waits.iter().chain([&self.at(last)]).map(|point| (point.semaphore, point.value)).unzip();
            let stages = vec![vk::PipelineStageFlags::ALL_COMMANDS; semaphores.len()];
            let (own, next) = ([self.semaphore], [last + 1]);
            let mut values = vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(&values)
                .signal_semaphore_values(&next);
            let batch = vk::SubmitInfo::default()
                .wait_semaphores(&semaphores)
                .wait_dst_stage_mask(&stages)
                .command_buffers(commands)
                .signal_semaphores(&own)
                .push_next(&mut values);
            // SAFETY: the caller's promise, and the queue is locked.
            unsafe { device.queue_submit(queue, &[batch], vk::Fence::null()) }
        })
    }

    /// Queues changes to a sparse buffer's bindings, behind the earlier ones.
    ///
    /// # Safety
    ///
    /// The queue can bind, and the binds are valid. Their objects live until they have been made.
    pub unsafe fn bind(&self, buffer: vk::Buffer, binds: &[vk::SparseMemoryBind]) -> Result<u64> {
        self.advance("vkQueueBindSparse", |device, queue, last| {
            let (own, last, next) = ([self.semaphore], [last], [last + 1]);
            let mut values = vk::TimelineSemaphoreSubmitInfo::default()
                .wait_semaphore_values(&last)
                .signal_semaphore_values(&next);
            let buffers = [vk::SparseBufferMemoryBindInfo::default().buffer(buffer).binds(binds)];
            let batch = vk::BindSparseInfo::default()
                .wait_semaphores(&own)
                .buffer_binds(&buffers)
                .signal_semaphores(&own)
                .push_next(&mut values);
            // SAFETY: the caller's promise, and the queue is locked.
            unsafe { device.queue_bind_sparse(queue, &[batch], vk::Fence::null()) }
        })
    }

    fn advance(
        &self,
        name: &'static str,
        call: impl FnOnce(&ash::Device, vk::Queue, u64) -> VkResult<()>,
    ) -> Result<u64> {
        let queue = self.queue.lock();
        let last = self.submitted();
        self.context.call(name, |device| call(device, *queue, last))?;
        self.submitted.store(last + 1, Ordering::Release);
        Ok(last + 1)
    }

    /// A command buffer in the recording state: a used one if any has ended.
    pub fn begin_commands(&self) -> Result<Commands> {
        let mut used = lock(&self.used_commands);
        let mut ended = None;
        while let Some(&(value, _)) = used.front()
            && (ended.is_none() || used.len() >= KEPT_COMMAND_BUFFERS)
            && self.has_reached(value)?
        {
            ended = used.pop_front();
        }
        drop(used);
        let commands = match ended {
            Some((_, commands)) => commands,
            None => Commands::new(self.context.clone(), self.queue.family())?,
        };
        commands.begin().map(|()| commands)
    }

    /// Keeps a submitted command buffer until the timeline has reached the value.
    pub fn recycle(&self, value: u64, commands: Commands) {
        lock(&self.used_commands).push_back((value, commands));
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: timelines live as long as the device, which waits for all its work first.
        self.context.destroy(|device| unsafe { device.destroy_semaphore(self.semaphore, None) });
    }
}

/// A command buffer with a pool of its own, so that recording it takes no lock.
pub(crate) struct Commands {
    context: Arc<Context>,
    pool: vk::CommandPool,
    pub raw: vk::CommandBuffer,
}

impl Commands {
    fn new(context: Arc<Context>, family: u32) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::TRANSIENT)
            .queue_family_index(family);
        // SAFETY: the device has a queue of this family.
        let pool = context
            .call("vkCreateCommandPool", |device| unsafe { device.create_command_pool(&info, None) })?;
        let mut commands = Self { context, pool, raw: vk::CommandBuffer::null() };
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
        // SAFETY: nobody else has the pool.
        let allocate = |device: &ash::Device| unsafe { device.allocate_command_buffers(&info) };
        commands.raw = commands.context.call("vkAllocateCommandBuffers", allocate)?[0];
        Ok(commands)
    }

    fn begin(&self) -> Result<()> {
        // SAFETY: nobody else has the pool, and its command buffer is not pending.
        self.context.call("vkResetCommandPool", |device| unsafe {
            device.reset_command_pool(self.pool, vk::CommandPoolResetFlags::empty())
        })?;
        let info = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        // SAFETY: it was just reset.
        self.context
            .call("vkBeginCommandBuffer", |device| unsafe { device.begin_command_buffer(self.raw, &info) })
    }

    pub fn end(&self) -> Result<()> {
        // SAFETY: it is handed out only while it is recording.
        self.context.call("vkEndCommandBuffer", |device| unsafe { device.end_command_buffer(self.raw) })
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: one that is pending stays with its timeline.
        self.context.destroy(|device| unsafe { device.destroy_command_pool(self.pool, None) });
    }
}
