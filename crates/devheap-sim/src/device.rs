use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use devheap_backend::internal::{ignore_poison, lock};
use devheap_backend::{BackendError, DeviceInfo, Result, Span, StreamHandle};

use crate::builder::Settings;
use crate::contents::Kernel;
use crate::hazard::Checked;
use crate::machine::Machine;
use crate::order::{Past, StreamId};
use crate::{Call, Hazard, HazardKind, Outstanding, SimDeviceBuilder, SimGraph};

/// A simulated device. See the [crate's documentation](crate).
///
/// Work and markers end 64 ticks after they were queued, at the next [`drain`](Self::drain), or when the
/// host waits for them, and never before what they follow. If more than 65,536 pieces are queued, the next
/// due ends early, so only stalled work can pile up. In [timed mode](SimDeviceBuilder::link_speed) work takes time
/// instead.
///
/// Its `unsafe` methods check every rule that they can, and are sound with any arguments but one: with
/// [contents](SimDeviceBuilder::contents), host memory that it did not pin must outlive the copy.
pub struct SimDevice {
    clock: AtomicU64,
    shared: Arc<Shared>,
    pub(crate) info: DeviceInfo,
    pub(crate) settings: Settings,
}

struct Shared {
    machine: Mutex<Machine>,
    /// Signalled when a host wait may end: a stream was resumed, or the device was lost.
    unblocked: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Machine> {
        lock(&self.machine)
    }
}

impl SimDevice {
    /// Starts from a device of 1 TiB with virtual memory, idle queries and asynchronous copies.
    pub fn builder() -> SimDeviceBuilder {
        SimDeviceBuilder::default()
    }

    /// Moves the clock on by one tick. This is a load and a store: work ends when another call looks.
    /// Ticks from several threads at once may be miscounted, but time never goes back.
    #[inline]
    pub fn advance(&self) {
        self.clock.store(self.clock.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// The host's time, at a nanosecond a tick.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.machine().schedule.now())
    }

    /// Ends all work that no stall holds. The host learns nothing by it, and still has to ask.
    pub fn drain(&self) {
        self.machine().drain();
    }

    /// Holds the stream's unfinished and future work, and whatever waits for it, while the guard lives.
    pub fn stall(&self, stream: StreamHandle) -> Stall {
        Stall {
            shared: self.shared.clone(),
            stream: self.check("stall", |machine| machine.stall(stream)).ok(),
        }
    }

    /// A stream that stands for those that other code has made on the device. It lives as long as the device, and
    /// is the only one that `synchronize_unknown_streams` waits for.
    pub fn unknown_stream(&self) -> StreamHandle {
        self.machine().unknown_stream()
    }

    /// Queues a kernel with these accesses. It changes no contents, and empty spans are ignored.
    pub fn launch(&self, stream: StreamHandle, reads: &[Span], writes: &[Span]) {
        self.launch_for(stream, reads, writes, Duration::ZERO);
    }

    /// As [`launch`](Self::launch), for a kernel that takes `duration` in [timed mode](SimDeviceBuilder::link_speed).
    pub fn launch_for(&self, stream: StreamHandle, reads: &[Span], writes: &[Span], duration: Duration) {
        let _reported = self.check("launch", |machine| machine.launch(stream, reads, writes, duration));
    }

    /// As [`launch`](Self::launch), for a kernel that computes. It cannot be captured.
    ///
    /// With [contents](SimDeviceBuilder::contents), `kernel` runs when the work ends. It gets a copy of the bytes of
    /// each read and of each write, and the writes are then stored in order. Without contents it is dropped.
    /// Either happens under the device's lock, so it must not call the device. If it panics, the device is lost.
    pub fn launch_with(
        &self,
        stream: StreamHandle,
        reads: &[Span],
        writes: &[Span],
        kernel: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) + Send + 'static,
    ) {
        let kernel = Kernel(Box::new(kernel));
        let _reported = self.check("launch", |machine| machine.launch_with(stream, reads, writes, kernel));
    }

    /// Begins the driver's capture: the stream's kernels, fills and copies are written down and do not run. A
    /// stream that waits for a marker from inside the capture becomes part of it.
    pub fn begin_capture(&self, stream: StreamHandle) -> Result<()> {
        self.check("begin_capture", |machine| machine.begin_capture(stream))
    }

    /// Ends the capture that began on `stream`. It fails if another stream's part was not joined back.
    pub fn end_capture(&self, stream: StreamHandle) -> Result<SimGraph> {
        self.check("end_capture", |machine| machine.end_capture(stream))
    }

    /// Queues a graph's work, which is checked as any other. Its branches run side by side.
    pub fn launch_graph(&self, stream: StreamHandle, graph: &SimGraph) {
        let _reported = self.check("launch_graph", |machine| machine.launch_graph(stream, graph));
    }

    /// Says that a block has just been lent for use on `stream`, and queues nothing.
    ///
    /// It is a hazard if the block overlaps another claim or is not all mapped, or if a write that was queued
    /// on the stream now would race with an earlier access. So is unmapping or releasing it before
    /// [`retire`](Self::retire). An empty span is ignored.
    pub fn claim(&self, stream: StreamHandle, span: Span) {
        if span.len > 0 {
            let _reported = self.check("claim", |machine| machine.claim(stream, span));
        }
    }

    /// Ends a block's claim, and queues one use of it on each of `streams`.
    ///
    /// A trace does not say how its program ordered these uses, so they are checked neither against each
    /// other nor against the past. Everything later is checked against all of them, as against writes.
    /// An empty span is ignored.
    pub fn retire(&self, span: Span, streams: &[StreamHandle]) {
        if span.len > 0 {
            let _reported = self.check("retire", |machine| machine.retire(span, streams));
        }
    }

    /// Makes the `n`-th fallible backend call from now (0 is the next) fail without effect. After a
    /// [fatal](BackendError::is_fatal) error every later call fails too.
    pub fn fail_call(&self, n: u64, error: BackendError) {
        self.machine().faults.fail_call(n, error);
    }

    /// Makes the next call of one kind fail, as [`fail_call`](Self::fail_call) does. Given twice, it fails
    /// the next two.
    pub fn fail_next(&self, call: Call, error: BackendError) {
        self.machine().faults.fail_next(call, error);
    }

    /// Lets `skip` fallible calls of one kind through, and runs `action` at the start of the next, on the caller's
    /// thread and before any fault strikes.
    ///
    /// The device is not locked meanwhile. So an action that blocks holds up that call alone, as a slow driver
    /// would, and one that panics plays a backend with a bug.
    pub fn intercept(&self, call: Call, skip: u64, action: impl FnOnce() + Send + 'static) {
        self.machine().intercepts.add(call, skip, Box::new(action));
    }

    /// Withdraws the faults that have not struck, and tells how many there were. A lost device stays lost.
    pub fn clear_faults(&self) -> usize {
        self.machine().faults.clear()
    }

    /// Stops all work. Every later call, and every wait that is blocked now, fails with [`BackendError::Lost`].
    pub fn lose_device(&self) {
        self.machine().faults.fatal = Some(BackendError::Lost("the loss was simulated".into()));
        self.shared.unblocked.notify_all();
    }

    /// How many backend calls have been made, failed ones too, apart from `info`, `usage` and `virtual_memory`.
    pub fn calls(&self) -> u64 {
        self.machine().faults.counts.iter().sum()
    }

    /// How many calls of one kind have been made.
    pub fn calls_of(&self, call: Call) -> u64 {
        self.machine().faults.counts[call as usize]
    }

    /// The time that a driver would have taken for the calls that `usage` counts as driver calls, by the
    /// [cost model](SimDeviceBuilder::cost_model). It is no part of the device's clock.
    pub fn driver_time(&self) -> Duration {
        self.machine().memory.driver_time
    }

    /// What has been created and not released.
    pub fn outstanding(&self) -> Outstanding {
        self.machine().outstanding()
    }

    /// The first 100 hazards.
    pub fn hazards(&self) -> Vec<Hazard> {
        self.machine().checker.log.kept.clone()
    }

    /// How many hazards there have been.
    pub fn hazard_count(&self) -> u64 {
        self.machine().checker.log.count
    }

    pub(crate) fn new(settings: Settings) -> Self {
        let shared = Shared { machine: Mutex::new(Machine::new(settings)), unblocked: Condvar::new() };
        Self { clock: AtomicU64::new(0), shared: Arc::new(shared), info: settings.info(), settings }
    }

    /// The device's state as of the present tick.
    pub(crate) fn machine(&self) -> MutexGuard<'_, Machine> {
        let mut machine = self.shared.lock();
        machine.catch_up(self.clock.load(Relaxed));
        machine
    }

    /// Carries out a fallible backend call, unless a fault strikes it.
    pub(crate) fn call<T>(&self, call: Call, body: impl FnOnce(&mut Machine) -> Checked<T>) -> Result<T> {
        let mut machine = self.machine();
        let actions = machine.intercepts.take_due(call);
        if !actions.is_empty() {
            drop(machine);
            actions.into_iter().for_each(|action| action());
            machine = self.machine();
        }
        machine.check(call.name(), |machine| {
            let admitted = machine.faults.admit(call);
            if admitted.as_ref().is_err_and(BackendError::is_fatal) {
                self.shared.unblocked.notify_all();
            }
            admitted?;
            if machine.captures.forbid(call) {
                machine.checker.log.report(HazardKind::Capture, "a capture is under way".into());
            }
            body(machine)
        })
    }

    /// Ends `past` for a host that waits. Only a stall makes that take real time.
    pub(crate) fn wait(&self, past: &Past, timeout: Option<Duration>) -> Result<bool> {
        let started = Instant::now();
        let mut machine = self.machine();
        loop {
            if machine.try_wait(past) {
                return Ok(true);
            }
            machine.faults.check_alive()?;
            let left = timeout.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
            if left.is_zero() {
                return Ok(false);
            }
            (machine, _) = ignore_poison(self.shared.unblocked.wait_timeout(machine, left));
            machine.catch_up(self.clock.load(Relaxed));
        }
    }

    /// As [`Machine::check`], for a method that no fault strikes.
    pub(crate) fn check<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Machine) -> Checked<T>,
    ) -> Result<T> {
        self.machine().check(name, body)
    }
}

impl fmt::Debug for SimDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimDevice").field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// Holds one stream's work until it is resumed or dropped. It stays with that stream, even once the stream
/// is released and its handle names another.
#[must_use = "the stream resumes when the guard is dropped"]
pub struct Stall {
    shared: Arc<Shared>,
    /// `None` if the handle was dead, which has been reported.
    stream: Option<StreamId>,
}

impl Stall {
    /// Lets the work go, unless another stall holds it too. It then ends as any work does.
    pub fn resume(self) {}
}

impl Drop for Stall {
    fn drop(&mut self) {
        if let Some(stream) = self.stream {
            self.shared.lock().schedule.resume(stream);
            self.shared.unblocked.notify_all();
        }
    }
}

impl fmt::Debug for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stall").field("stream", &self.stream).finish_non_exhaustive()
    }
}
