//! The one heap of host memory, which arrays and CPU tensors share. It is never dropped.

use std::sync::{Arc, OnceLock};

use devheap::host::PrivateDevice;
use devheap::{Heap, Result, Stream};
use devheap_raw::AddressBook;

use crate::installed;

pub struct Host {
    stream: Stream,
    book: Arc<AddressBook>,
}

static HOST: OnceLock<Result<Host>> = OnceLock::new();

/// The heap, which the first call makes.
pub fn get() -> Result<&'static Host, &'static devheap::Error> {
    let open = || {
        let heap = Heap::builder(PrivateDevice::new()).build()?;
        let stream = heap.stream()?;
        installed::add("cpu", &heap);
        Ok(Host { stream, book: AddressBook::new() })
    };
    HOST.get_or_init(open).as_ref()
}

impl Host {
    /// Allocates at a multiple of 64 bytes. A length of 0 gets one byte, so that every address is distinct.
    pub fn alloc(&self, len: usize) -> Result<*mut u8> {
        let address = self.book.insert(self.stream.alloc(len.max(1) as u64)?);
        Ok(std::ptr::with_exposed_provenance_mut(address as usize))
    }

    /// Frees a buffer, and says whether the pointer was this heap's.
    pub fn free(&self, pointer: *mut u8) -> bool {
        self.book.remove(pointer.addr() as u64).is_some()
    }

    /// The length of the buffer that starts at the pointer.
    pub fn len_of(&self, pointer: *mut u8) -> Option<usize> {
        self.book.len_of(pointer.addr() as u64).map(|len| len as usize)
    }
}
