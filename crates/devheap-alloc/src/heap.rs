use std::fmt;
use std::sync::Arc;

use devheap_backend::{BackendError, DeviceBackend, StreamHandle};

use crate::driver::Driver;
use crate::lock::{Guard, Lock};
use crate::pinned::PinnedStore;
use crate::settings::{MAX_BUDGET, Settings};
use crate::state::{Fence, State};
use crate::{Dump, HeapBuilder, InvalidRequest, Leaks, Pinned, Result, Stats, Stream, StreamOptions};

/// The memory of one device. Buffers are allocated through its [streams](Self::stream).
///
/// Clones are the same heap, and any thread may use them. Its streams and buffers keep it alive. Dropping
/// the last of all these waits for the queued work and gives the memory back, or leaks it if the driver
/// is gone. In a forked child every call fails with an error that says so, and every drop leaks,
/// unless the device [survives forks](devheap_backend::DeviceInfo::survives_fork).
#[derive(Clone)]
pub struct Heap {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub state: Lock<State>,
    pub driver: Arc<Driver>,
    /// The budget here is the first one. The current one is in `state`.
    pub settings: Settings,
    pub pinned: Arc<PinnedStore>,
}

impl Shared {
    /// Fails in a forked child, where a thread that no longer exists may hold the lock over half-done books.
    #[inline(always)]
    pub fn lock(&self) -> Result<Guard<'_, State>> {
        if self.driver.has_forked() { Err(BackendError::Forked.into()) } else { Ok(self.state.lock()) }
    }

    /// For a caller that has just seen that this is no forked child.
    #[inline(always)]
    pub fn lock_unforked(&self) -> Guard<'_, State> {
        self.state.lock()
    }

    /// Changes the books, and then tells whoever listens.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.lock()?;
        let outcome = change(&mut state);
        self.unlock_and_deliver(state);
        outcome
    }

    /// Gives back what was only waiting for work that the host has now seen end.
    pub fn tidy(&self) -> Result<()> {
        self.change(|state| Ok(state.drain().and_then(|()| state.release_excess())?))
    }

    /// Blocks until a fence has passed, without the lock.
    pub fn wait_for(&self, fence: Fence) -> Result<()> {
        let marker = self.lock()?.timelines[fence.slot].marker_for(fence.tick)?;
        if let Some((tick, marker)) = marker
            && marker.wait(None)?
        {
            self.lock()?.timelines[fence.slot].note_passed(tick);
        }
        Ok(())
    }
}

impl Heap {
    /// Starts setting up a heap on a device.
    pub fn builder(backend: Arc<dyn DeviceBackend>) -> HeapBuilder {
        HeapBuilder::new(backend)
    }

    pub(crate) fn new(backend: Arc<dyn DeviceBackend>, settings: Settings) -> Self {
        let driver = Driver::new(backend);
        let state = Lock::new(State::new(driver.clone(), settings));
        let shared = Arc::new(Shared { state, pinned: PinnedStore::new(driver.clone()), driver, settings });
        if shared.driver.info().survives_fork {
            shared.survive_forks();
        }
        Self { shared }
    }

    /// The device.
    pub fn backend(&self) -> &Arc<dyn DeviceBackend> {
        self.shared.driver.backend()
    }

    /// The device, if it is of this type.
    pub fn backend_as<B: DeviceBackend>(&self) -> Option<&B> {
        self.shared.driver.backend_as()
    }

    /// The most that the heap may hold from the driver.
    pub fn budget(&self) -> u64 {
        self.shared.lock().map_or(self.shared.settings.budget, |state| state.settings.budget)
    }

    /// Changes the budget, up to the device's capacity. Idle memory goes back if the heap holds more, and if that
    /// is not enough the budget stays as it was. A fixed reservation cannot be changed.
    pub fn set_budget(&self, bytes: u64) -> Result<()> {
        if self.shared.settings.is_fixed() {
            return Err(InvalidRequest::Setting("a fixed reservation is its own budget").into());
        }
        let budget = bytes.min(self.shared.driver.info().capacity).min(MAX_BUDGET);
        self.shared.change(|state| {
            if state.stats.reserved_bytes > budget {
                state.trim()?;
            }
            if state.stats.reserved_bytes > budget {
                return Err(
                    InvalidRequest::Setting("the heap has more memory in use than the new budget").into()
                );
            }
            state.settings.budget = budget;
            state.wake_waiters();
            Ok(())
        })
    }

    /// What the heap takes from the driver in multiples of: a page, or the granularity of segments.
    pub fn granularity(&self) -> u64 {
        self.shared.settings.granularity
    }

    /// The longest buffer that the device's limits allow, whatever the budget.
    pub fn largest_buffer(&self) -> u64 {
        let settings = &self.shared.settings;
        settings.largest_segment.max(if settings.is_dedicated() { 0 } else { settings.largest_region })
    }

    /// Creates a stream.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(StreamOptions::new())
    }

    /// Creates a stream with options.
    pub fn stream_with(&self, options: StreamOptions) -> Result<Stream> {
        Stream::new(self, self.shared.driver.create_stream(options.priority)?, options)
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
        Stream::new(self, unsafe { self.shared.driver.adopt_stream(handle) }, options.for_adopted_stream())
    }

    /// Allocates `len` bytes of pinned host memory, for uploads and downloads.
    pub fn pinned(&self, len: u64) -> Result<Pinned> {
        self.shared.pinned.allocate(len)
    }

    /// Blocks until all the work queued so far on the heap's streams has ended, dropped streams' too.
    pub fn synchronize(&self) -> Result<()> {
        let fences: Vec<_> = {
            let timelines = &mut self.shared.lock()?.timelines;
            if timelines.captures > 0 {
                return Err(InvalidRequest::Capturing("synchronising the heap").into());
            }
            timelines.slots().map(|slot| timelines.now(slot)).collect()
        };
        fences.into_iter().try_for_each(|fence| self.shared.wait_for(fence))?;
        self.shared.tidy()
    }

    /// Gives idle memory back to the driver, without waiting, and returns how many bytes of device memory
    /// that was. Call [`Self::synchronize`] first to make all freed memory idle. Nothing goes back during a capture,
    /// or from a fixed reservation.
    pub fn trim(&self) -> Result<u64> {
        self.shared.pinned.release_all_finished();
        self.shared.change(|state| Ok(state.trim()?))
    }

    /// The heap's counters. They are all 0 in a forked child.
    pub fn stats(&self) -> Stats {
        let Ok(stats) = self.shared.lock().map(|state| state.snapshot()) else { return Stats::default() };
        let (pinned_live_bytes, pinned_reserved_bytes) = self.shared.pinned.usage();
        Stats { pinned_live_bytes, pinned_reserved_bytes, ..stats }
    }

    /// Sets the peaks of the heap, its streams and its pools to their current figures.
    pub fn reset_peaks(&self) {
        if let Ok(mut state) = self.shared.lock() {
            state.reset_peaks();
        }
    }

    /// Lists every block and hole, after [`Self::check`].
    pub fn dump(&self) -> Result<Dump> {
        let state = self.shared.lock()?;
        state.check().map(|()| state.dump())
    }

    /// Lists the buffers that are live, which at the end of a job are its leaks.
    pub fn leaks(&self) -> Result<Leaks> {
        Ok(Leaks { live: self.shared.lock()?.live_by_label() })
    }

    /// Recounts every block, hole and page, in linear time. An error is a bug in devheap.
    pub fn check(&self) -> Result<()> {
        self.shared.lock()?.check()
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
        let device = &self.shared.driver.info().name;
        f.debug_struct("Heap").field("device", device).field("budget", &self.budget()).finish_non_exhaustive()
    }
}
