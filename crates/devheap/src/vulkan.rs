//! Any GPU with Vulkan 1.2: the backend, and raw handles for the heap's objects.
//!
//! ```no_run
//! use devheap::Heap;
//! use devheap::vulkan::{VulkanDevice, VulkanJobExt};
//!
//! let stream = Heap::builder(VulkanDevice::open(0)?).build()?.stream()?;
//! let mut ones = stream.alloc(4096)?;
//! stream.submit(&[], &mut [&mut ones], |job| {
//!     let to = job.vulkan_write(0)?;
//!     // SAFETY: the command is valid, and touches only what was declared.
//!     unsafe {
//!         job.vulkan_record(|device, commands| {
//!             device.cmd_fill_buffer(commands, to.buffer, to.offset, to.size, 1f32.to_bits())
//!         })
//!     }
//! })??;
//! # Ok::<(), devheap::Error>(())
//! ```

use ash::vk;
pub use devheap_vulkan::{
    Adoption, BufferSlice, ImportInfo, Queue, TimelinePoint, VulkanDevice, VulkanDeviceBuilder, ash,
};

use crate::backend::{BackendError, Span};
use crate::extension::{Sealed, required};
use crate::{Buffer, Heap, InvalidRequest, Job, Result, Stream, StreamOptions};

/// Vulkan's side of a [`Heap`]. Here and in the other traits, a heap of another backend is an error.
pub trait VulkanHeapExt: Sealed {
    /// The device, with its raw handles.
    fn vulkan_device(&self) -> Result<&VulkanDevice>;

    /// Creates a stream on one of the device's [queues](VulkanDevice::queues), by its index. It may be one that
    /// can only transfer, but not one that is kept for sparse binds.
    fn vulkan_stream_on(&self, queue: usize, options: StreamOptions) -> Result<Stream>;
}

impl VulkanHeapExt for Heap {
    fn vulkan_device(&self) -> Result<&VulkanDevice> {
        vulkan(self.backend_as())
    }

    fn vulkan_stream_on(&self, queue: usize, options: StreamOptions) -> Result<Stream> {
        let handle = self.vulkan_device()?.create_stream_on(queue)?;
        // SAFETY: the handle is new, and this heap's backend's.
        unsafe { self.adopt_stream(handle, options) }
    }
}

/// Vulkan's side of a [`Stream`].
pub trait VulkanStreamExt: Sealed {
    /// The queue that carries the stream. Command buffers for it come from a pool of this queue's family.
    fn vulkan_queue(&self) -> Result<Queue>;

    /// The point at which all the work queued so far has ended, for one's own submissions to wait for.
    fn vulkan_point(&self) -> Result<TimelinePoint>;

    /// Holds the stream's later work behind a point of the caller's timeline semaphore.
    ///
    /// Submit what signals it first. Until then the wait blocks every stream on the same queue.
    ///
    /// # Safety
    ///
    /// The semaphore is a timeline of this device, and lives until the stream has passed the wait.
    unsafe fn vulkan_wait_for(&self, point: TimelinePoint) -> Result<()>;
}

impl VulkanStreamExt for Stream {
    fn vulkan_queue(&self) -> Result<Queue> {
        Ok(vulkan(self.backend_as())?.queue_of(self.handle())?)
    }

    fn vulkan_point(&self) -> Result<TimelinePoint> {
        // SAFETY: the stream is the device's, and nothing else is passed.
        Ok(unsafe { vulkan(self.backend_as())?.submit(self.handle(), &[], &[]) }?)
    }

    unsafe fn vulkan_wait_for(&self, point: TimelinePoint) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { vulkan(self.backend_as())?.submit(self.handle(), &[], &[point]) }?;
        Ok(())
    }
}

/// Vulkan's side of a [`Buffer`].
pub trait VulkanBufferExt: Sealed {
    /// Its `VkBuffer`, offset, size and address, which do not change while it lives. Work that uses them is
    /// protected only if it is declared, to [`Stream::submit`] or [`Buffer::record_use`].
    fn vulkan_slice(&self) -> Result<BufferSlice>;

    /// How to import the memory that [`Buffer::export`] gives. The buffer starts at its slice's offset in it.
    fn vulkan_import_info(&self) -> Result<ImportInfo>;
}

impl VulkanBufferExt for Buffer {
    fn vulkan_slice(&self) -> Result<BufferSlice> {
        let device = vulkan(self.backend_as())?;
        if self.is_empty() {
            return Ok(BufferSlice::default());
        }
        // A buffer that has bytes withholds its span only in a forked child.
        Ok(device.slice(self.span().ok_or(BackendError::Forked)?)?)
    }

    fn vulkan_import_info(&self) -> Result<ImportInfo> {
        let device = vulkan(self.backend_as())?;
        if self.is_empty() {
            return Err(InvalidRequest::NotExportable.into());
        }
        Ok(device.import_info(self.span().ok_or(BackendError::Forked)?)?)
    }
}

/// Vulkan's side of a [`Job`].
pub trait VulkanJobExt: Sealed {
    /// The bytes of one declared read.
    fn vulkan_read(&self, index: usize) -> Result<BufferSlice>;

    /// The bytes of one declared write.
    fn vulkan_write(&self, index: usize) -> Result<BufferSlice>;

    /// Lets `record` fill a command buffer, and submits that on the job's stream.
    ///
    /// The commands see all earlier work on the stream, and later work sees them. Barriers between them are
    /// the caller's.
    ///
    /// # Safety
    ///
    /// `record` neither ends nor keeps the command buffer. Its commands are valid, touch the heap's memory
    /// only as the job declared, and whatever else they use lives until they have ended.
    unsafe fn vulkan_record<R>(&self, record: impl FnOnce(&ash::Device, vk::CommandBuffer) -> R)
    -> Result<R>;

    /// Submits the caller's own command buffers on the job's stream, behind the `waits` too, and returns the
    /// point at which they have ended.
    ///
    /// # Safety
    ///
    /// The command buffers are ready for [the stream's queue](VulkanStreamExt::vulkan_queue), and their commands
    /// are as [`Self::vulkan_record`] requires. The semaphores are timelines of this device. They all live until
    /// the returned point. Nobody else signals the returned semaphore, which lives as long as the device.
    unsafe fn vulkan_submit(
        &self,
        commands: &[vk::CommandBuffer],
        waits: &[TimelinePoint],
    ) -> Result<TimelinePoint>;
}

impl VulkanJobExt for Job<'_> {
    fn vulkan_read(&self, index: usize) -> Result<BufferSlice> {
        declared(self, "read", self.reads(), index)
    }

    fn vulkan_write(&self, index: usize) -> Result<BufferSlice> {
        declared(self, "write", self.writes(), index)
    }

    unsafe fn vulkan_record<R>(
        &self,
        record: impl FnOnce(&ash::Device, vk::CommandBuffer) -> R,
    ) -> Result<R> {
        let device = vulkan(self.backend_as())?;
        // SAFETY: the caller's promise.
        Ok(unsafe { device.record(self.stream(), |commands| record(device.device(), commands)) }?)
    }

    unsafe fn vulkan_submit(
        &self,
        commands: &[vk::CommandBuffer],
        waits: &[TimelinePoint],
    ) -> Result<TimelinePoint> {
        // SAFETY: the caller's promise.
        Ok(unsafe { vulkan(self.backend_as())?.submit(self.stream(), commands, waits) }?)
    }
}

fn declared(job: &Job<'_>, kind: &str, spans: &[Span], index: usize) -> Result<BufferSlice> {
    let span = spans.get(index).ok_or_else(|| BackendError::Failed {
        call: "looking up a job's buffer",
        reason: format!("there is no {kind} {index} among the {} declared", spans.len()),
    })?;
    Ok(vulkan(job.backend_as())?.slice(*span)?)
}

fn vulkan(device: Option<&VulkanDevice>) -> Result<&VulkanDevice> {
    required(device, "Vulkan handles")
}
