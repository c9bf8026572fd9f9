use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;

use devheap_backend::{BackendError, PageHandle, Result};

use crate::os;

/// All of a device's pages, in one sparse file so that they cost one descriptor. A page's handle is
/// its index in the file.
#[derive(Debug)]
pub struct PageFile {
    file: File,
    page_size: u64,
    len_in_pages: u64,
    /// Lowest first, so that pages that are allocated together tend to form one kernel mapping.
    vacant: BinaryHeap<Reverse<u64>>,
}

impl PageFile {
    pub fn new(page_size: u64) -> Result<Self> {
        Ok(Self {
            file: os::memory_file(c"devheap-pages")?,
            page_size,
            len_in_pages: 0,
            vacant: BinaryHeap::new(),
        })
    }

    pub fn allocate(&mut self) -> Result<PageHandle> {
        if let Some(Reverse(index)) = self.vacant.pop() {
            return Ok(PageHandle(index));
        }
        let index = self.len_in_pages;
        self.file.set_len((index + 1) * self.page_size).map_err(|error| os::error("ftruncate", error))?;
        self.len_in_pages += 1;
        Ok(PageHandle(index))
    }

    pub fn release(&mut self, page: PageHandle) -> Result<()> {
        os::punch_hole(&self.file, page.0 * self.page_size, self.page_size)?;
        self.vacant.push(Reverse(page.0));
        Ok(())
    }

    /// Maps all the pages from `address` on, with one call for each run of neighbours in the file. On
    /// an error none is mapped, or the error is fatal.
    ///
    /// # Safety
    ///
    /// The addresses are reserved by the caller, with nothing mapped in them.
    pub unsafe fn map(&self, address: u64, pages: &[PageHandle]) -> Result<()> {
        let mut done = 0;
        for run in pages.chunk_by(|left, right| left.0 + 1 == right.0) {
            let (offset, len) = (run[0].0 * self.page_size, run.len() as u64 * self.page_size);
            // SAFETY: this is part of the caller's addresses.
            if let Err(error) = unsafe { os::map_file(address + done, len, &self.file, offset) } {
                // SAFETY: so is this, and no work knows of these pages yet.
                if done > 0 && unsafe { os::map_nothing(address, done) }.is_err() {
                    return Err(BackendError::Lost(format!("a failed mapping could not be undone: {error}")));
                }
                return Err(error);
            }
            done += len;
        }
        Ok(())
    }
}
