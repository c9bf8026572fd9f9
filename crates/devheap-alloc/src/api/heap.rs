use std::fmt;
use std::sync::Arc;

use devheap_backend::{DeviceBackend, StreamHandle};

use crate::heap::Shared;
use crate::types::MAX_BUDGET;
use crate::{Dump, HeapBuilder, InvalidRequest, Leaks, Pinned, Result, Stats, Stream, StreamOptions};

/// The memory of one device. Buffers are allocated through its [streams](Self::stream).
///
/// Clones are the same heap, and any thread may use them. Its streams and buffers keep it alive. Dropping
/// the last of all these waits for the queued work and gives the memory back, or leaks it if the driver
/// is gone. In a forked child every call fails with an error that says so, and every drop leaks,
/// unless the device [survives forks](devheap_backend::DeviceInfo::survives_fork). So it is too after a panic inside the
/// heap or its backend, which may have left a change half made: the error is then [`Inconsistent`](crate::Error::Inconsistent).
#[derive(Clone)]
pub struct Heap {
    pub(crate) shared: Arc<Shared>,
}

impl Heap {
    /// Starts setting up a heap on a device.
    pub fn builder(backend: Arc<dyn DeviceBackend>) -> HeapBuilder {
        HeapBuilder::new(backend)
    }

    /// The device.
    pub fn backend(&self) -> &Arc<dyn DeviceBackend> {
        self.shared.device().backend()
    }

    /// The device, if it is of this type.
    pub fn backend_as<B: DeviceBackend>(&self) -> Option<&B> {
        self.shared.device().backend_as()
    }

    /// The most that the heap may hold from the driver.
    pub fn budget(&self) -> u64 {
        self.shared.lock().map_or(self.shared.settings().initial_budget, |heap| heap.budget())
    }

    /// Changes the budget, up to the device's capacity. Idle memory goes back if the heap holds more, and if that
    /// is not enough the budget stays as it was. A fixed reservation cannot be changed.
    pub fn set_budget(&self, bytes: u64) -> Result<()> {
        if self.shared.settings().is_fixed() {
            return Err(InvalidRequest::Setting("a fixed reservation is its own budget").into());
        }
        let budget = bytes.min(self.shared.device().info().capacity).min(MAX_BUDGET);
        self.shared.change(|heap| heap.set_budget(budget))
    }

    /// What the heap takes from the driver in multiples of: a page, or the granularity of segments.
    pub fn granularity(&self) -> u64 {
        self.shared.settings().granularity
    }

    /// The longest buffer that the device's limits allow, whatever the budget.
    pub fn largest_buffer(&self) -> u64 {
        let settings = self.shared.settings();
        settings.largest_segment.max(if settings.is_dedicated() { 0 } else { settings.largest_region })
    }

    /// Creates a stream.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(StreamOptions::new())
    }

    /// Creates a stream with options.
    pub fn stream_with(&self, options: StreamOptions) -> Result<Stream> {
        Stream::new(self, self.shared.device().create_stream(options.priority)?, options)
    }

    /// Takes over a stream of the backend. Dropping the last clone of the result hands it back: its last
    /// marker is recorded, and the backend releases the handle. Unless the options say otherwise, it
    /// [may block](StreamOptions::may_block).
    ///
    /// # Safety
    ///
    /// The handle is this heap's backend's, nothing else releases it, and the stream behind it lives until
    /// it is handed back.
    #[allow(unsafe_code)]
    pub unsafe fn adopt_stream(&self, handle: StreamHandle, options: StreamOptions) -> Result<Stream> {
        // SAFETY: the caller's promise.
        Stream::new(self, unsafe { self.shared.device().adopt_stream(handle) }, options.for_adopted_stream())
    }

    /// Allocates `len` bytes of pinned host memory, for uploads and downloads.
    pub fn pinned(&self, len: u64) -> Result<Pinned> {
        self.shared.pinned().allocate(len)
    }

    /// Blocks until all the work queued so far on the heap's streams has ended, dropped streams' too.
    pub fn synchronize(&self) -> Result<()> {
        self.shared.change(|heap| heap.synchronize())
    }

    /// Gives idle memory back to the driver, and returns how many bytes of device memory that was. Call
    /// [`Self::synchronize`] first to make all freed memory idle. Nothing goes back during a capture, or from a fixed
    /// reservation.
    ///
    /// It does not wait for queued work, unless a stream that [keeps its memory](StreamOptions::keeps_its_memory) has
    /// freed some that can go back. It then waits once for the whole device, up to the wait limit.
    pub fn trim(&self) -> Result<u64> {
        self.shared.pinned().release_all_finished();
        self.shared.change(|heap| heap.trim())
    }

    /// Marks the end of an iteration, for the recording if there is one, and for a heap that
    /// [learns](HeapBuilder::learn).
    ///
    /// A mark at which the heap takes up a plan or drops one takes longer: it packs the step, waits up to two seconds
    /// for queued work, and moves idle memory. Other threads can allocate meanwhile.
    pub fn mark_step(&self) {
        if let Err(error) = self.shared.change(|heap| heap.end_step()) {
            // A plan only advises, and a broken device fails the next allocation too.
            log::debug!("a step's mark left its work undone: {error}");
        }
    }

    /// The most requests that a planned step can have, if learning has given up on a step that had more.
    #[doc(hidden)]
    pub fn exceeded_step_limit(&self) -> Result<Option<usize>> {
        Ok(self.shared.lock()?.exceeded_step_limit())
    }

    /// The heap's counters. They are all 0 in a forked child.
    pub fn stats(&self) -> Stats {
        let Ok(stats) = self.shared.lock().map(|heap| heap.stats()) else { return Stats::default() };
        let (pinned_live_bytes, pinned_reserved_bytes) = self.shared.pinned().usage();
        Stats { pinned_live_bytes, pinned_reserved_bytes, ..stats }
    }

    /// Sets the peaks of the heap, its streams and its pools to their current figures.
    pub fn reset_peaks(&self) {
        if let Ok(mut heap) = self.shared.lock() {
            heap.reset_peaks();
        }
    }

    /// Lists every block and hole, after [`Self::check`].
    pub fn dump(&self) -> Result<Dump> {
        self.shared.change(|heap| heap.dump())
    }

    /// Lists the buffers that are live, which at the end of a job are its leaks.
    pub fn leaks(&self) -> Result<Leaks> {
        Ok(Leaks { live: self.shared.lock()?.live_by_label()? })
    }

    /// Recounts every block, hole and page, in linear time, during which other threads wait. An error is a bug in devheap.
    pub fn check(&self) -> Result<()> {
        self.shared.change(|heap| heap.check())
    }
}

/// Clones of one heap are equal.
impl PartialEq for Heap {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for Heap {}

impl fmt::Debug for Heap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = &self.shared.device().info().name;
        f.debug_struct("Heap").field("device", device).field("budget", &self.budget()).finish_non_exhaustive()
    }
}
