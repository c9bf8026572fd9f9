//! Segments, ranges and pages. Only `backing` calls these.
//!
//! The one rule that the types do not carry, that memory is idle before it is unmapped or released, is kept by
//! `heap::shrink`, which gives up nothing but holes of the idle class.

use devheap_backend::internal::retry_once;
use devheap_backend::{BackendError, DeviceBackend, Export, PageHandle, Region, Result, Span, VirtualMemory};

use super::Device;

impl Device {
    pub fn allocate_segment(&self, size: u64, exportable: bool) -> Result<Segment> {
        let info = self.info();
        assert!(size > 0 && size <= info.max_segment_size && size.is_multiple_of(info.segment_granularity));
        // SAFETY: the size was just checked, and `backing` keeps to the count.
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
                match retry_once(|| self.unmap(&mut range, offset, len)) {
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

fn virtual_memory(backend: &dyn DeviceBackend) -> Result<&dyn VirtualMemory> {
    backend.virtual_memory().ok_or(BackendError::Unsupported("virtual memory"))
}

/// A segment, and whether it is exportable. Dropping it leaks it, since only the heap knows when it is idle.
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
