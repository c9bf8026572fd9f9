//! The raw handles, and the ways to put the caller's own work on a stream.

use ash::vk;
use devheap_backend::{Result, Span, StreamHandle};

use crate::{Queue, TimelinePoint, VulkanDevice};

/// Device bytes in Vulkan's terms. The `VkBuffer` is shared with other blocks.
///
/// It has the transfer, storage, uniform and indirect usages, and the device address usage where that feature
/// is enabled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferSlice {
    /// The buffer that holds the bytes, or null if there are none.
    pub buffer: vk::Buffer,
    /// Where they start in it. For a whole devheap buffer, this suits any descriptor.
    pub offset: u64,
    /// How many there are.
    pub size: u64,
    /// The address of the first, if the device has `bufferDeviceAddress` enabled.
    pub address: Option<vk::DeviceAddress>,
}

impl From<BufferSlice> for vk::DescriptorBufferInfo {
    fn from(slice: BufferSlice) -> Self {
        Self { buffer: slice.buffer, offset: slice.offset, range: slice.size }
    }
}

impl VulkanDevice {
    /// The instance.
    pub fn instance(&self) -> &ash::Instance {
        &self.instance
    }

    /// The physical device.
    pub fn physical_device(&self) -> vk::PhysicalDevice {
        self.physical_device
    }

    /// The device. Destroy what you create on it before this is dropped.
    pub fn device(&self) -> &ash::Device {
        &self.context.device
    }

    /// The queues, in the order in which they were adopted.
    pub fn queues(&self) -> &[Queue] {
        &self.streams.queues
    }

    /// The queue that carries a stream.
    #[doc(hidden)]
    pub fn queue_of(&self, stream: StreamHandle) -> Result<Queue> {
        Ok(self.streams.get(stream)?.timeline.queue.clone())
    }

    /// Creates a stream on one of [the queues](Self::queues), which may be one that can only transfer. A queue
    /// that is kept for sparse binds is refused.
    #[doc(hidden)]
    pub fn create_stream_on(&self, queue: usize) -> Result<StreamHandle> {
        self.streams.create_on(queue)
    }

    /// Where a span of this device's memory is.
    #[doc(hidden)]
    pub fn slice(&self, span: Span) -> Result<BufferSlice> {
        if span.len == 0 {
            return Ok(BufferSlice::default());
        }
        let address = self.memory.buffers.has_addresses.then_some(span.address);
        Ok(BufferSlice { buffer: self.memory.buffer_of(span)?, offset: span.offset, size: span.len, address })
    }

    /// Lets `record` fill a command buffer, and submits that on the stream. No lock is held meanwhile, and
    /// nothing is submitted if it panics.
    ///
    /// The commands see all earlier work on the stream, and later work sees them. Barriers between them are
    /// the caller's.
    ///
    /// # Safety
    ///
    /// The stream is this device's and has not been released. `record` neither ends nor keeps the command
    /// buffer. Its commands are valid on the stream's queue, and what they use lives until they have ended.
    #[doc(hidden)]
    pub unsafe fn record<R>(
        &self,
        stream: StreamHandle,
        record: impl FnOnce(vk::CommandBuffer) -> R,
    ) -> Result<R> {
        // SAFETY: the caller's promise.
        unsafe { self.run(&*self.streams.get(stream)?, record) }.map(|(_, result)| result)
    }

    /// Submits the caller's command buffers on the stream, behind its earlier work and the `waits`, and returns
    /// the point at which they have ended. Either list may be empty.
    ///
    /// So work on any other queue can be made part of a stream. Call this with nothing, and make that work wait
    /// for the result. Then call it again to wait for a point that the work signals.
    ///
    /// # Safety
    ///
    /// The stream is this device's and has not been released. The command buffers are ready for its queue, and
    /// the semaphores are timelines of this device. They all live until the returned point. Nobody else signals
    /// the returned semaphore, which lives as long as `self`.
    #[doc(hidden)]
    pub unsafe fn submit(
        &self,
        stream: StreamHandle,
        commands: &[vk::CommandBuffer],
        waits: &[TimelinePoint],
    ) -> Result<TimelinePoint> {
        let stream = self.streams.get(stream)?;
        // SAFETY: the caller's promise.
        unsafe { self.enqueue(&stream, commands, waits) }.map(|value| stream.timeline.at(value))
    }
}
