//! The streams that PyTorch has named on one device.

use devheap::cuda::CudaHeapExt;
use devheap::cuda::cudarc::driver::sys::CUstream;
use devheap::{Heap, Result, Stream};
use devheap_raw::pytorch;

/// A program uses few streams, so a list is the quickest map.
#[derive(Default)]
pub struct Streams(Vec<(usize, Stream)>);

impl Streams {
    #[inline]
    pub fn get(&self, raw: CUstream) -> Option<&Stream> {
        self.0.iter().find(|(known, _)| *known == raw.addr()).map(|(_, stream)| stream)
    }

    pub fn adopt(&mut self, heap: &Heap, raw: CUstream) -> Result<Stream> {
        if let Some(stream) = self.get(raw) {
            return Ok(stream.clone());
        }
        // SAFETY: PyTorch never destroys its own streams. The owner of an external one is told in the guide to
        // keep it until `hand_back_unused` has let it go.
        let stream = unsafe { heap.adopt_raw_cuda_stream(raw, pytorch::stream_options()) }?;
        self.0.push((raw.addr(), stream.clone()));
        Ok(stream)
    }

    /// Hands back the others, but for the default stream, which nobody destroys.
    pub fn retain(&mut self, is_needed: impl Fn(&Stream) -> bool) {
        self.0.retain(|(raw, stream)| *raw == 0 || is_needed(stream));
    }
}
