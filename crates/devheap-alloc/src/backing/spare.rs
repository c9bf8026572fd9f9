//! Pages that are allocated and not mapped.

use std::collections::BTreeMap;

use crate::device::Page;

#[derive(Debug, Default)]
pub(super) struct SparePages {
    /// No list is empty.
    by_size: BTreeMap<u64, Vec<Page>>,
    bytes: u64,
}

impl SparePages {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The largest page that has at most `size` bytes.
    pub fn take(&mut self, size: u64) -> Option<Page> {
        let (&size, pages) = self.by_size.range_mut(..=size).next_back()?;
        let page = pages.pop();
        if pages.is_empty() {
            self.by_size.remove(&size);
        }
        self.bytes -= size;
        page
    }
}

impl Extend<Page> for SparePages {
    fn extend<I: IntoIterator<Item = Page>>(&mut self, pages: I) {
        for page in pages {
            self.bytes += page.size();
            self.by_size.entry(page.size()).or_default().push(page);
        }
    }
}
