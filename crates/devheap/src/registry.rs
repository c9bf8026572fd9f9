//! Heaps by device and streams by raw handle, for engines whose calls carry only those.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard};

use dashmap::DashMap;
use devheap_alloc::{Error, Heap, Result, Stream, StreamOptions};
use devheap_backend::internal::{ignore_poison, lock};

use crate::DeviceName;
use crate::internal::StreamTable;

/// One heap for each device, and one [`Stream`] for each of the driver's stream handles.
///
/// The caller owns it, and any thread may use it. [`heap`](Self::heap), [`stream`](Self::stream) and
/// [`default_stream`](Self::default_stream) create on first use, exactly once however many threads race. The
/// `find_` methods create nothing, and do not wait for a heap that is being made.
///
/// A forked child needs a registry of its own.
///
/// ```
/// use devheap::{Heap, Registry};
///
/// let registry = Registry::with_factory(|device| Heap::builder(device.open()?).budget(64 << 20).build());
/// let device = "host".parse()?;
/// assert!(registry.find_heap(device).is_err());
/// let buffer = registry.default_stream(device)?.alloc(1 << 20)?;
/// assert_eq!(registry.find_heap(device)?.stats().live_bytes, buffer.len());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Registry {
    factory: Box<dyn Fn(DeviceName) -> Result<Heap> + Send + Sync>,
    /// Entries are cloned out before they are filled, so that no factory runs under a lock of the map.
    devices: DashMap<DeviceName, Arc<Device>>,
}

#[derive(Debug, Default)]
struct Device {
    streams: RwLock<StreamTable>,
    default_stream: TryOnce<DefaultStream>,
    heap: TryOnce<Heap>,
}

impl Device {
    fn streams(&self) -> RwLockReadGuard<'_, StreamTable> {
        ignore_poison(self.streams.read())
    }

    fn streams_mut(&self) -> RwLockWriteGuard<'_, StreamTable> {
        ignore_poison(self.streams.write())
    }
}

#[derive(Debug)]
struct DefaultStream {
    stream: Stream,
    /// `None` if the registry created it.
    raw: Option<usize>,
}

/// Why a [`Registry`] found or changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RegistryError {
    /// No heap has been made for the device.
    #[error("no heap was found for {0}")]
    HeapNotFound(DeviceName),
    /// The raw stream was never adopted on the device, or has been handed back.
    #[error("the stream {1:#x} was not found on {0}")]
    StreamNotFound(DeviceName, usize),
    /// The device's default stream has been neither set nor used.
    #[error("no default stream was found for {0}")]
    DefaultNotFound(DeviceName),
    /// The device has another default stream, which was set or has been used.
    #[error("{0} has a default stream already: set it once, before its first use")]
    DefaultAlreadySet(DeviceName),
    /// The raw stream is the device's default, which stays as long as the registry.
    #[error("the stream {1:#x} is the default of {0}: drop the registry to hand it back")]
    StreamIsDefault(DeviceName, usize),
}

impl Registry {
    /// A registry that opens each device with default settings.
    pub fn new() -> Self {
        Self::with_factory(|device| Heap::builder(device.open()?).build())
    }

    /// A registry whose heaps come from `factory`.
    ///
    /// It runs once for each device, and again only if it failed or panicked. Meanwhile only calls that need that
    /// very heap wait, so it may use the registry for anything else.
    pub fn with_factory(factory: impl Fn(DeviceName) -> Result<Heap> + Send + Sync + 'static) -> Self {
        Self { factory: Box::new(factory), devices: DashMap::new() }
    }

    /// The device's heap, made on first use.
    pub fn heap(&self, device: DeviceName) -> Result<Heap> {
        self.entry(device).heap.get_or_make(|| (self.factory)(device)).cloned()
    }

    /// The device's heap, if it has been made.
    pub fn find_heap(&self, device: DeviceName) -> Result<Heap, RegistryError> {
        let heap = self.devices.get(&device).and_then(|entry| entry.heap.get().cloned());
        heap.ok_or(RegistryError::HeapNotFound(device))
    }

    /// Every heap that has been made, in no particular order.
    pub fn heaps(&self) -> Vec<(DeviceName, Heap)> {
        self.devices.iter().filter_map(|entry| Some((*entry.key(), entry.heap.get()?.clone()))).collect()
    }

    /// The stream behind one of the driver's own handles, such as a `CUstream`, adopted on first use.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of this device. It lives until the registry has [handed it back](Self::hand_back) or
    /// been dropped, and every [`Stream`] that the registry gave out for it has been dropped too.
    pub unsafe fn stream(&self, device: DeviceName, raw: usize) -> Result<Stream> {
        // SAFETY: the caller's promise.
        unsafe { self.stream_with(device, raw, StreamOptions::new()) }
    }

    /// As [`Self::stream`], with options that apply if this is the first use.
    ///
    /// # Safety
    ///
    /// As for [`Self::stream`].
    pub unsafe fn stream_with(
        &self,
        device: DeviceName,
        raw: usize,
        options: StreamOptions,
    ) -> Result<Stream> {
        if let Ok(stream) = self.find_stream(device, raw) {
            return Ok(stream);
        }
        let (heap, entry) = (self.heap(device)?, self.entry(device));
        let mut streams = entry.streams_mut();
        // SAFETY: the caller's promise.
        unsafe { streams.get_or_adopt(&heap, raw, options) }.cloned()
    }

    /// The stream behind a raw handle, if it has been adopted.
    pub fn find_stream(&self, device: DeviceName, raw: usize) -> Result<Stream, RegistryError> {
        let stream = self.devices.get(&device).and_then(|entry| entry.streams().get(raw).cloned());
        stream.ok_or(RegistryError::StreamNotFound(device, raw))
    }

    /// Forgets a raw stream, before its owner destroys it. A later stream with the same handle is a new one.
    ///
    /// The last marker is recorded when the last clone of the [`Stream`] is dropped: now, unless the caller still
    /// holds one. Its buffers stay valid and its queued work stays protected.
    pub fn hand_back(&self, device: DeviceName, raw: usize) -> Result<(), RegistryError> {
        let not_found = RegistryError::StreamNotFound(device, raw);
        let entry = self.find_entry(device).ok_or(not_found)?;
        let mut streams = entry.streams_mut();
        if entry.default_stream.get().is_some_and(|default| default.raw == Some(raw)) {
            return Err(RegistryError::StreamIsDefault(device, raw));
        }
        let stream = streams.remove(raw).ok_or(not_found)?;
        // Handing it back calls the driver, which other threads' lookups must not wait for.
        drop(streams);
        drop(stream);
        Ok(())
    }

    /// The stream for calls that name none. Unless one was set, its first use creates it.
    pub fn default_stream(&self, device: DeviceName) -> Result<Stream> {
        self.find_default_stream(device).or_else(|_| {
            let (heap, entry) = (self.heap(device)?, self.entry(device));
            let create = || Ok::<_, Error>(DefaultStream { stream: heap.stream()?, raw: None });
            Ok(entry.default_stream.get_or_make(create)?.stream.clone())
        })
    }

    /// The default stream, if it has been set or used.
    pub fn find_default_stream(&self, device: DeviceName) -> Result<Stream, RegistryError> {
        let stream =
            self.devices.get(&device).and_then(|entry| Some(entry.default_stream.get()?.stream.clone()));
        stream.ok_or(RegistryError::DefaultNotFound(device))
    }

    /// Makes an adopted stream the device's default, for good. Naming the same stream again changes nothing.
    pub fn set_default_stream(&self, device: DeviceName, raw: usize) -> Result<(), RegistryError> {
        let not_found = RegistryError::StreamNotFound(device, raw);
        let entry = self.find_entry(device).ok_or(not_found)?;
        // Held to the end, so that the stream is not handed back meanwhile.
        let streams = entry.streams();
        let stream = streams.get(raw).ok_or(not_found)?;
        let set = || Ok::<_, RegistryError>(DefaultStream { stream: stream.clone(), raw: Some(raw) });
        let is_set = entry.default_stream.get_or_make(set)?.raw == Some(raw);
        if is_set { Ok(()) } else { Err(RegistryError::DefaultAlreadySet(device)) }
    }

    fn find_entry(&self, device: DeviceName) -> Option<Arc<Device>> {
        self.devices.get(&device).map(|entry| entry.clone())
    }

    fn entry(&self, device: DeviceName) -> Arc<Device> {
        self.find_entry(device).unwrap_or_else(|| self.devices.entry(device).or_default().clone())
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.heaps()).finish()
    }
}

/// A [`OnceLock`] whose making may fail, which leaves it empty.
#[derive(Debug)]
struct TryOnce<T> {
    value: OnceLock<T>,
    making: Mutex<()>,
}

impl<T> Default for TryOnce<T> {
    fn default() -> Self {
        Self { value: OnceLock::new(), making: Mutex::default() }
    }
}

impl<T> TryOnce<T> {
    fn get(&self) -> Option<&T> {
        self.value.get()
    }

    fn get_or_make<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let _making = lock(&self.making);
        self.get().map_or_else(|| make().map(|value| self.value.get_or_init(|| value)), Ok)
    }
}
