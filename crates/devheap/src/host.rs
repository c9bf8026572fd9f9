//! A device made of ordinary RAM, whose streams are threads and whose kernels are closures.
//!
//! ```
//! use devheap::Heap;
//! use devheap::host::{HostDevice, HostJobExt};
//!
//! let heap = Heap::builder(HostDevice::new()?).build()?;
//! let stream = heap.stream()?;
//! let mut out = stream.alloc(3)?;
//! stream.submit(&[], &mut [&mut out], |job| job.host_launch(|_, writes| writes[0].fill(7)))??;
//! assert_eq!(*stream.download(&out, heap.pinned(3)?)?.wait()?, [7; 3]);
//! # Ok::<(), devheap::Error>(())
//! ```

use std::slice;

use devheap_backend::{BackendError, Span};
pub use devheap_host::*;

use crate::extension::{Sealed, required};
use crate::{Job, Result};

/// What the device gives every buffer.
const ALIGNMENT: usize = 256;

/// Launching kernels inside [`Stream::submit`](crate::Stream::submit). On another device, this fails.
pub trait HostJobExt: Sealed {
    /// Queues `kernel`, as [`HostDevice::launch`] does. It is given the bytes of the job's reads and of its writes, in
    /// order, aligned as on the device.
    ///
    /// A read that shares bytes with a write is a copy, made when the kernel starts. Writes that share bytes are refused.
    fn host_launch(&self, kernel: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) + Send + 'static) -> Result<()>;
}

impl HostJobExt for Job<'_> {
    fn host_launch(&self, kernel: impl FnOnce(&[&[u8]], &mut [&mut [u8]]) + Send + 'static) -> Result<()> {
        let device: &HostDevice = required(self.backend_as(), "host kernels")?;
        let (reads, writes) = (self.reads().to_vec(), self.writes().to_vec());
        if writes.iter().enumerate().any(|(at, write)| overlaps(write, &writes[..at])) {
            return Err(BackendError::Unsupported("a kernel with two writes of the same bytes").into());
        }
        let run = move || {
            let mut spares = vec![Vec::new(); reads.len()];
            let reads = Vec::from_iter(reads.iter().zip(&mut spares).map(|(read, spare)| {
                // SAFETY: until the job's work has ended, its bytes stay in place and no other work writes them. The
                // kernel does not either, unless it gets the copy.
                let bytes = unsafe { slice::from_raw_parts(start(read), read.len as usize) };
                if overlaps(read, &writes) { aligned_copy(bytes, spare) } else { bytes }
            }));
            // SAFETY: likewise, and no other work reads these bytes, nor does any other slice here cover them.
            let lend = |write: &Span| unsafe { slice::from_raw_parts_mut(start(write), write.len as usize) };
            kernel(&reads, &mut Vec::from_iter(writes.iter().map(lend)));
        };
        Ok(device.launch(self.stream(), run)?)
    }
}

/// An empty buffer has no address, but its slice needs one.
fn start(span: &Span) -> *mut u8 {
    (span.address as usize).max(ALIGNMENT) as *mut u8
}

fn overlaps(span: &Span, others: &[Span]) -> bool {
    let end = |span: &Span| span.address + span.len;
    others.iter().any(|other| span.address.max(other.address) < end(span).min(end(other)))
}

fn aligned_copy<'a>(bytes: &[u8], spare: &'a mut Vec<u8>) -> &'a [u8] {
    spare.reserve(ALIGNMENT + bytes.len());
    let padding = bytes.as_ptr().addr().wrapping_sub(spare.as_ptr().addr()) % ALIGNMENT;
    spare.resize(padding, 0);
    spare.extend_from_slice(bytes);
    &spare[padding..]
}
