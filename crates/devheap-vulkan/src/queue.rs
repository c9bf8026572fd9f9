//! Queues, and what each is used for.

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use ash::vk;
use devheap_backend::Priority;
use devheap_backend::internal::lock;

/// A `VkQueue` behind the lock that Vulkan requires around every use of it. Clones share the lock.
#[derive(Clone, Debug)]
pub struct Queue {
    handle: Arc<Mutex<vk::Queue>>,
    family: u32,
    pub(crate) priority: Priority,
}

impl Queue {
    /// A queue of this family, behind a new lock.
    pub fn new(handle: vk::Queue, family: u32) -> Self {
        Self::with_lock(Arc::new(Mutex::new(handle)), family)
    }

    /// A queue of this family, behind a lock that the caller already uses.
    pub fn with_lock(handle: Arc<Mutex<vk::Queue>>, family: u32) -> Self {
        Self { handle, family, priority: Priority::Normal }
    }

    /// Says which streams the queue is for. Its real priority was fixed when the device was created.
    #[must_use]
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// The index of its family.
    pub fn family(&self) -> u32 {
        self.family
    }

    /// The handle, for one's own submissions. Call nothing in devheap, and drop none of its objects, while
    /// holding it: they may need the queue.
    ///
    /// ```
    /// # use devheap_vulkan::{Queue, ash::vk};
    /// # let queue = Queue::new(vk::Queue::null(), 0);
    /// let handle: vk::Queue = *queue.lock();
    /// ```
    ///
    /// Streams submit to this handle, so it cannot be replaced:
    ///
    /// ```compile_fail,E0594
    /// # use devheap_vulkan::{Queue, ash::vk};
    /// # let queue = Queue::new(vk::Queue::null(), 0);
    /// *queue.lock() = vk::Queue::null();
    /// ```
    #[must_use = "the queue is locked only while this is held"]
    pub fn lock(&self) -> impl Deref<Target = vk::Queue> + '_ {
        lock(&self.handle)
    }

    pub(crate) fn shares_lock_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.handle, &other.handle)
    }
}

/// Which queue does what, by its index.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Roles {
    /// New streams are spread over these, which can all run compute work.
    pub streams: Vec<usize>,
    /// A stream may be put on any of these by name.
    pub copying: Vec<usize>,
    pub binds: Option<usize>,
}

impl Roles {
    /// Keeps a queue for sparse binds alone where one can be spared, so that they wait behind no stream.
    pub fn assign(queues: &[vk::QueueFlags], wants_binds: bool) -> Self {
        let able = |flags| (0..queues.len()).filter(move |&index| queues[index].intersects(flags));
        let binds = able(vk::QueueFlags::SPARSE_BINDING)
            .filter(|_| wants_binds)
            .max_by_key(|&index| (!queues[index].contains(vk::QueueFlags::COMPUTE), index));
        let kept = binds.filter(|&binds| able(vk::QueueFlags::COMPUTE).any(|index| index != binds));
        let usable = |flags| able(flags).filter(|&index| Some(index) != kept).collect();
        let copies = vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS | vk::QueueFlags::TRANSFER;
        Self { streams: usable(vk::QueueFlags::COMPUTE), copying: usable(copies), binds }
    }

    pub fn binds_have_own_queue(&self) -> bool {
        self.binds.is_some_and(|binds| !self.copying.contains(&binds))
    }

    /// The queue with the fewest streams among those that suit the priority best.
    pub fn place(
        &self,
        queues: &[Queue],
        priority: Priority,
        load: impl Fn(usize) -> usize,
    ) -> Option<usize> {
        let mismatch = |index: usize| (queues[index].priority as u8).abs_diff(priority as u8);
        self.streams.iter().copied().min_by_key(|&index| (mismatch(index), load(index)))
    }
}

#[cfg(test)]
mod tests {
    use vk::QueueFlags as Flags;

    use super::*;

    const GENERAL: Flags = Flags::from_raw(Flags::COMPUTE.as_raw() | Flags::SPARSE_BINDING.as_raw());

    #[test]
    fn a_single_queue_carries_streams_and_binds() {
        let roles = Roles::assign(&[GENERAL], true);
        assert_eq!(roles, Roles { streams: vec![0], copying: vec![0], binds: Some(0) });
        assert!(!roles.binds_have_own_queue());
    }

    #[test]
    fn binds_get_a_queue_of_their_own_that_compute_can_spare() {
        let roles = Roles::assign(&[GENERAL, Flags::SPARSE_BINDING, GENERAL, Flags::TRANSFER], true);
        assert_eq!(roles, Roles { streams: vec![0, 2], copying: vec![0, 2, 3], binds: Some(1) });
        assert!(roles.binds_have_own_queue());
        assert_eq!(Roles::assign(&[GENERAL; 3], true).streams, [0, 1]);
        assert_eq!(Roles::assign(&[GENERAL; 3], false).streams, [0, 1, 2]);
    }

    #[test]
    fn streams_spread_over_the_queues_of_their_priority() {
        let queues = [Priority::High, Priority::Normal, Priority::Normal]
            .map(|priority| Queue::new(vk::Queue::null(), 0).priority(priority));
        let roles = Roles::assign(&[GENERAL; 3], false);
        assert_eq!(roles.place(&queues, Priority::Normal, |index| [0, 2, 1][index]), Some(2));
        assert_eq!(roles.place(&queues, Priority::High, |index| [9, 0, 0][index]), Some(0));
        assert_eq!(roles.place(&queues, Priority::Low, |index| [0, 1, 2][index]), Some(1));
    }
}
