//! The state of one stand-in, and the part of it that a vendor supplies.

use std::collections::HashMap;
use std::time::Instant;

use crate::{
    Charge, Clock, Kernel, Memory, Origin, Outstanding, PinnedMemory, Settings, StreamId, Streams, Touch,
    Work, is_device_address,
};

/// Why a call does not succeed.
#[derive(Debug)]
pub enum Failure {
    /// An answer that a correct program can get, such as out of memory.
    Code(i32),
    /// A broken rule, answered with this code or else with [`Vendor::INVALID_ARGUMENT`].
    Violation(Option<i32>, String),
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self::Violation(None, why)
    }
}

/// The result of a call, or of a step in one.
pub type Outcome<T = ()> = Result<T, Failure>;

/// A broken rule for which the vendor has a code of its own.
pub fn violation(code: i32, why: impl Into<String>) -> Failure {
    Failure::Violation(Some(code), why.into())
}

/// Checks a rule about arguments.
pub fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.to_owned().into()) }
}

/// A vendor's codes and objects.
pub trait Vendor: Default + Send + 'static {
    /// A small number that keeps this library's addresses apart from the others'.
    const LIBRARY: u64;
    /// The answer to a bad argument.
    const INVALID_ARGUMENT: i32;
    /// The answer in a forked child.
    const FORKED: i32;
    /// The answer to a call made by running work.
    const NOT_PERMITTED: i32;
    /// The lasting answer after teardown.
    const SHUT_DOWN: i32;
    /// The lasting answer after the device is lost.
    const LOST: i32;
    /// The lasting answer after running work has faulted.
    const FAULTED: i32;

    /// Queues a test's work on the stream with this handle.
    fn queue(machine: &mut Machine<Self>, stream: u64, work: Work) -> Outcome;

    /// Adds the vendor's own live objects.
    fn count(&self, outstanding: &mut Outstanding);
}

/// Everything behind a stand-in's lock.
#[derive(Debug)]
pub struct Machine<V> {
    /// The vendor's objects.
    pub vendor: V,
    /// Device memory.
    pub memory: Memory,
    /// Pinned host memory.
    pub pinned: PinnedMemory,
    /// Queued work.
    pub streams: Streams,
    /// What the test has chosen.
    pub settings: Settings,
    /// The kernels that tests registered, by name.
    pub kernels: HashMap<String, Kernel>,
    /// The code that answers every call from now on.
    pub(crate) halted: Option<i32>,
    pub(crate) violations: Vec<String>,
    pub(crate) calls_to: HashMap<&'static str, u64>,
    pub(crate) calls_after_tear_down: u64,
}

impl<V: Vendor> Machine<V> {
    pub(crate) fn new() -> Self {
        Self {
            vendor: V::default(),
            memory: Memory::new(V::LIBRARY),
            pinned: PinnedMemory::default(),
            streams: Streams::default(),
            settings: Settings::from_environment(),
            kernels: HashMap::new(),
            halted: None,
            violations: Vec::new(),
            calls_to: HashMap::new(),
            calls_after_tear_down: 0,
        }
    }

    /// Bytes that `device` has left.
    pub fn free_bytes(&self, device: usize) -> u64 {
        self.settings.capacity.saturating_sub(self.memory.used(device))
    }

    /// Takes `bytes` of the device's capacity, if it has them.
    pub fn charge(&self, device: usize, bytes: u64) -> Option<Charge> {
        (bytes <= self.free_bytes(device)).then(|| self.memory.charge(device, bytes))
    }

    /// Checks that the host knows of the end of all work on the mapping that starts at `address`.
    pub fn check_idle(&self, address: u64) -> Result<(), String> {
        self.streams.check_ended(&self.memory.mappings[&address].uses, &Clock::default(), address)
    }

    /// Checks that `device` could run `work` now.
    pub fn validate(&mut self, device: usize, work: &Work) -> Outcome {
        for &Touch { address, len, access } in work.touches.iter().filter(|touch| touch.len > 0) {
            if is_device_address(address) {
                let spans =
                    self.memory.resolve(address, len, (!work.crosses_devices).then_some(device), access)?;
                let is_freed =
                    spans.iter().any(|span| self.memory.mappings[&span.base].origin == Origin::Retiring);
                require(!is_freed, "the memory is already freed in stream order")?;
            } else {
                require(address != 0, "a host address is null")?;
                self.pinned.find(address, len)?;
            }
        }
        Ok(())
    }

    /// Queues `work`, whose memory counts as in use until the host is told that it has ended.
    pub fn submit(&mut self, stream: StreamId, work: Work) -> Outcome {
        self.validate(self.streams.device(stream), &work)?;
        let touches = work.touches.clone();
        let count = self.streams.push(stream, work, Instant::now() + self.settings.latency);
        touches.into_iter().for_each(|touch| self.note_use(touch, stream, count));
        Ok(())
    }

    pub(crate) fn note_use(&mut self, Touch { address, len, access }: Touch, stream: StreamId, count: u64) {
        for span in self.memory.resolve(address, len, None, access).unwrap_or_default() {
            self.memory.mappings.entry(span.base).and_modify(|mapping| mapping.uses.include(stream, count));
        }
        if let (1.., Ok(Some(pinned))) = (len, self.pinned.find(address, len)) {
            pinned.uses.include(stream, count);
        }
    }
}
