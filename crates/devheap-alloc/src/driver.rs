//! The heap's binding to its backend.
//!
//! Handles are wrapped in owners that are not `Copy`, so that a released one cannot be passed again.
//! The one rule that types do not carry, that memory is idle before it is unmapped or released, is kept
//! by `state::pages` and `state::segments`, which give up nothing but holes of the idle class.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use devheap_backend::{
    BackendError, DeviceBackend, DeviceInfo, Export, ForkWatch, MarkerHandle, PageHandle, Priority, Region,
    Result, Span, StreamHandle, TimestampHandle, VirtualMemory,
};

#[derive(Debug)]
pub(crate) struct Driver {
    backend: Arc<dyn DeviceBackend>,
    /// Tells a forked child, even one in which the heap goes on working.
    origin: ForkWatch,
    /// The generation of processes in which the heap works.
    generation: AtomicU32,
    fatal: OnceLock<BackendError>,
    /// What was leaked under the heap's lock, where the user's logger must not run.
    leaks: Mutex<Vec<String>>,
}

impl Driver {
    pub fn new(backend: Arc<dyn DeviceBackend>) -> Arc<Self> {
        let (origin, generation) = (ForkWatch::new(), ForkWatch::generation().into());
        Arc::new(Self { backend, origin, generation, fatal: OnceLock::new(), leaks: Mutex::default() })
    }

    pub fn backend(&self) -> &Arc<dyn DeviceBackend> {
        &self.backend
    }

    pub fn backend_as<B: DeviceBackend>(&self) -> Option<&B> {
        (&*self.backend as &dyn std::any::Any).downcast_ref()
    }

    pub fn info(&self) -> &DeviceInfo {
        self.backend.info()
    }

    /// Fails once the device is lost or the driver has shut down, and in a forked child.
    pub fn ensure_alive(&self) -> Result<()> {
        if self.has_forked() {
            return Err(BackendError::Forked);
        }
        self.fatal.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    #[inline(always)]
    pub fn is_alive(&self) -> bool {
        !self.has_forked() && self.fatal.get().is_none()
    }

    #[inline(always)]
    pub fn has_forked(&self) -> bool {
        ForkWatch::generation() != self.generation.load(Ordering::Relaxed)
    }

    /// Whether this is a forked child, where any lock but the heap's own may be held for ever.
    pub fn is_inherited(&self) -> bool {
        self.origin.has_forked()
    }

    pub fn go_on_in_child(&self) {
        self.generation.store(ForkWatch::generation(), Ordering::Relaxed);
    }

    /// Makes one call, unless an earlier one has shown that none can succeed.
    pub fn call<T>(&self, call: impl FnOnce(&dyn DeviceBackend) -> Result<T>) -> Result<T> {
        self.ensure_alive()?;
        call(&*self.backend).inspect_err(|error| {
            if error.is_fatal() {
                self.fatal.get_or_init(|| error.clone());
            }
        })
    }

    /// Makes a call whose failure nobody can be told of. A failed call changed nothing, so it gets a
    /// second try before its object is leaked.
    pub fn release(&self, what: &str, call: impl Fn(&dyn DeviceBackend) -> Result<()>) {
        match self.call(&call).or_else(|_| self.call(&call)) {
            Err(error) if !error.is_fatal() => self.leak(format!("{what}: {error}")),
            _ => {}
        }
    }

    /// Notes a leak, for [`Self::report`].
    pub fn leak(&self, what: String) {
        if self.is_alive() && !self.is_inherited() {
            self.leaks.lock().unwrap_or_else(PoisonError::into_inner).push(what);
        }
    }

    /// Logs the leaks so far. The heap's lock must not be held.
    pub fn report(&self) {
        if self.is_inherited() {
            return;
        }
        let leaks = std::mem::take(&mut *self.leaks.lock().unwrap_or_else(PoisonError::into_inner));
        leaks.iter().for_each(|what| log::warn!("leaked {what}"));
    }

    pub fn available_bytes(&self) -> Result<Option<u64>> {
        self.call(|backend| backend.available_bytes())
    }

    pub fn create_stream(self: &Arc<Self>, priority: Priority) -> Result<DeviceStream> {
        let handle = self.call(|backend| backend.create_stream(priority))?;
        Ok(DeviceStream { driver: self.clone(), handle })
    }

    /// # Safety
    ///
    /// The handle is this backend's, and nothing else will release it.
    pub unsafe fn adopt_stream(self: &Arc<Self>, handle: StreamHandle) -> DeviceStream {
        DeviceStream { driver: self.clone(), handle }
    }

    pub fn allocate_segment(&self, size: u64, exportable: bool) -> Result<Segment> {
        let info = self.info();
        assert!(size > 0 && size <= info.max_segment_size && size.is_multiple_of(info.segment_granularity));
        // SAFETY: the size was just checked, and `state::segments` keeps to the count.
        self.call(|backend| unsafe {
            if exportable { backend.allocate_exportable(size) } else { backend.allocate_segment(size) }
        })
        .map(|region| Segment(region, exportable))
    }

    pub fn export(&self, segment: &Segment) -> Result<Export> {
        assert!(segment.1);
        // SAFETY: the segment is owned, and was allocated as exportable.
        self.call(|backend| unsafe { backend.export(segment.0) })
    }

    pub fn release_segment(&self, segment: Segment) {
        // SAFETY: the segment is owned, and idle as the module's documentation says.
        self.release("a segment", |backend| unsafe { backend.release_segment(segment.0) });
    }

    pub fn reserve_range(&self, size: u64) -> Result<Range> {
        self.call(|backend| {
            let memory = virtual_memory(backend)?;
            assert!(size > 0 && size <= memory.max_range_size() && size.is_multiple_of(memory.page_size()));
            // SAFETY: the size was just checked.
            let region = unsafe { memory.reserve_range(size) }?;
            Ok(Range { region, page_size: memory.page_size(), pages: Vec::new() })
        })
    }

    /// Gives back a range, with the pages that are still mapped in it.
    pub fn release_range(&self, mut range: Range) {
        let mut first = 0;
        while first < range.pages.len() {
            let count = range.pages[first..].iter().take_while(|page| page.is_some()).count();
            if count > 0 {
                let (offset, len) = (first as u64 * range.page_size, count as u64 * range.page_size);
                match self.unmap(&mut range, offset, len).or_else(|_| self.unmap(&mut range, offset, len)) {
                    Ok(pages) => pages.into_iter().for_each(|page| self.release_page(page)),
                    Err(error) => return self.leak(format!("an address range: {error}")),
                }
            }
            first += count + 1;
        }
        // SAFETY: the range is owned, and the loop has left nothing mapped in it.
        self.release("an address range", |backend| unsafe {
            virtual_memory(backend)?.release_range(range.region)
        });
    }

    pub fn allocate_page(&self) -> Result<Page> {
        self.call(|backend| virtual_memory(backend)?.allocate_page()).map(Page)
    }

    pub fn release_page(&self, page: Page) {
        // SAFETY: a `Page` outside a `Range` is owned and not mapped.
        self.release("a page", |backend| unsafe { virtual_memory(backend)?.release_page(page.0) });
    }

    /// Maps the last of `spare` over whole pages of the range, and takes them out of it.
    pub fn map(&self, range: &mut Range, offset: u64, len: u64, spare: &mut Vec<Page>) -> Result<()> {
        let (span, table) = range.table(offset, len);
        assert!(table.iter().all(Option::is_none));
        let rest = spare.len() - table.len();
        let handles: Vec<_> = spare[rest..].iter().map(|page| page.0).collect();
        // SAFETY: the table shows the span unmapped, and the pages are in no range's table.
        self.call(|backend| unsafe { virtual_memory(backend)?.map(span, &handles) })?;
        table.iter_mut().zip(spare.drain(rest..)).for_each(|(entry, page)| *entry = Some(page));
        Ok(())
    }

    pub fn unmap(&self, range: &mut Range, offset: u64, len: u64) -> Result<Vec<Page>> {
        let (span, table) = range.table(offset, len);
        let handles: Vec<_> = table.iter().flatten().map(|page| page.0).collect();
        assert_eq!(handles.len(), table.len());
        // SAFETY: the table shows these pages mapped here, and they are idle as the module's
        // documentation says.
        self.call(|backend| unsafe { virtual_memory(backend)?.unmap(span, &handles) })?;
        Ok(table.iter_mut().filter_map(Option::take).collect())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.report();
    }
}

fn virtual_memory(backend: &dyn DeviceBackend) -> Result<&dyn VirtualMemory> {
    backend.virtual_memory().ok_or(BackendError::Unsupported("virtual memory"))
}

/// A segment, and whether it is exportable. Dropping it leaks it, since only the heap's books know when it is idle.
#[derive(Debug)]
pub(crate) struct Segment(Region, bool);

impl Segment {
    pub fn region(&self) -> Region {
        self.0
    }
}

/// A page of physical memory. Dropping it leaks it.
#[derive(Debug)]
pub(crate) struct Page(PageHandle);

/// An address range with the pages mapped in it. Dropping it leaks them.
#[derive(Debug)]
pub(crate) struct Range {
    region: Region,
    page_size: u64,
    /// By page number, as far as any has ever been mapped.
    pages: Vec<Option<Page>>,
}

impl Range {
    pub fn region(&self) -> Region {
        self.region
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.pages.iter().flatten().count() as u64 * self.page_size
    }

    pub fn bookkeeping_bytes(&self) -> usize {
        self.pages.capacity() * size_of::<Option<Page>>()
    }

    fn table(&mut self, offset: u64, len: u64) -> (Span, &mut [Option<Page>]) {
        assert!((offset | len).is_multiple_of(self.page_size) && len > 0 && offset + len <= self.region.size);
        let (first, end) = ((offset / self.page_size) as usize, ((offset + len) / self.page_size) as usize);
        self.pages.resize_with(self.pages.len().max(end), || None);
        (self.region.span(offset, len), &mut self.pages[first..end])
    }
}

/// A stream of the backend, released on drop.
#[derive(Debug)]
pub(crate) struct DeviceStream {
    driver: Arc<Driver>,
    handle: StreamHandle,
}

impl DeviceStream {
    pub fn handle(&self) -> StreamHandle {
        self.handle
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle lives as long as `self`.
        self.driver.call(|backend| unsafe { backend.is_idle(self.handle) })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        self.driver.call(|backend| unsafe { backend.synchronize(self.handle) })
    }

    pub fn declare_capture(&self, is_capturing: bool) -> Result<()> {
        // SAFETY: the handle lives as long as `self`. `state::graphs` keeps what captured work touches.
        self.driver.call(|backend| unsafe { backend.declare_capture(self.handle, is_capturing) })
    }

    pub fn record_marker(&self) -> Result<Arc<DeviceMarker>> {
        // SAFETY: the handle lives as long as `self`.
        let handle = self.driver.call(|backend| unsafe { backend.record_marker(self.handle) })?;
        Ok(Arc::new(DeviceMarker { driver: self.driver.clone(), handle }))
    }

    /// The stream must not be captured.
    pub fn record_timestamp(&self) -> Result<DeviceTimestamp> {
        // SAFETY: the handle lives as long as `self`, and the one caller holds the lock under which it saw no capture.
        let handle = self.driver.call(|backend| unsafe { backend.record_timestamp(self.handle) })?;
        Ok(DeviceTimestamp { driver: self.driver.clone(), handle })
    }

    pub fn wait_for(&self, marker: &DeviceMarker) -> Result<()> {
        assert!(marker.is_of(&self.driver));
        // SAFETY: both handles are this backend's, and live as long as their owners.
        self.driver.call(|backend| unsafe { backend.wait_on_stream(self.handle, marker.handle) })
    }
}

impl Drop for DeviceStream {
    fn drop(&mut self) {
        // SAFETY: every use of the handle borrows `self`, or a `Stream` that keeps it alive.
        self.driver.release("a stream", |backend| unsafe { backend.release_stream(self.handle) });
    }
}

/// A marker of the backend, released on drop. It is shared so that the host can wait without the lock.
#[derive(Debug)]
pub(crate) struct DeviceMarker {
    driver: Arc<Driver>,
    handle: MarkerHandle,
}

impl DeviceMarker {
    pub fn is_of(&self, driver: &Arc<Driver>) -> bool {
        Arc::ptr_eq(&self.driver, driver)
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the handle lives as long as `self`.
        self.driver.call(|backend| unsafe { backend.has_passed(self.handle) })
    }

    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        // SAFETY: the handle lives as long as `self`.
        self.driver.call(|backend| unsafe { backend.wait_on_host(self.handle, timeout) })
    }

    /// Waits where no error can be reported, and says whether the marker is known to have passed.
    pub fn outlast(&self) -> bool {
        self.wait(None).or_else(|_| self.wait(None)) == Ok(true)
    }
}

impl Drop for DeviceMarker {
    fn drop(&mut self) {
        // SAFETY: every use of the handle borrows `self`.
        self.driver.release("a marker", |backend| unsafe { backend.release_marker(self.handle) });
    }
}

/// A timestamp of the backend, released on drop.
#[derive(Debug)]
pub(crate) struct DeviceTimestamp {
    driver: Arc<Driver>,
    handle: TimestampHandle,
}

impl DeviceTimestamp {
    /// `None` if the two are of different heaps.
    pub fn since(&self, earlier: &Self) -> Option<Result<Duration>> {
        Arc::ptr_eq(&self.driver, &earlier.driver).then(|| {
            // SAFETY: both handles are this backend's, and live as long as their owners.
            self.driver.call(|backend| unsafe { backend.elapsed(earlier.handle, self.handle) })
        })
    }
}

impl Drop for DeviceTimestamp {
    fn drop(&mut self) {
        // SAFETY: every use of the handle borrows `self`.
        self.driver.release("a timestamp", |backend| unsafe { backend.release_timestamp(self.handle) });
    }
}
