//! A devheap backend for any GPU with Vulkan 1.2. The loader is found at run time, so building needs no SDK.
//!
//! | devheap | Vulkan |
//! |---|---|
//! | segment | one `VkDeviceMemory` with one `VkBuffer` over it |
//! | range, page | a sparse `VkBuffer`, and a `VkDeviceMemory` that is bound into it |
//! | pinned memory | a mapped `VkDeviceMemory`, cached on the host if the device has such a type |
//! | stream | a timeline semaphore and one of the queues |
//! | marker | a value of that semaphore |
//! | timestamp | a timestamp query |
//!
//! Submission order alone is no memory dependency in Vulkan. So every submission on a stream waits for the
//! semaphore's last value, at all stages, and signals the next. That is the barrier which reuse needs, and it
//! also covers command buffers that the caller recorded. Streams only ever wait for values that have been
//! submitted, so any number of them can share one queue.
//!
//! Use this crate through the `devheap` facade, with its `vulkan` feature.

mod adoption;
mod builder;
mod context;
mod device;
mod export;
mod interop;
mod limits;
mod loader;
mod memory;
mod memory_heap;
mod queue;
mod quota;
mod readbacks;
mod sparse;
mod staging;
mod streams;
mod table;
mod timeline;
mod timestamps;
mod transfer;

pub use adoption::Adoption;
pub use ash;
pub use builder::VulkanDeviceBuilder;
pub use device::VulkanDevice;
pub use export::ImportInfo;
pub use interop::BufferSlice;
pub use queue::Queue;
pub use timeline::TimelinePoint;
