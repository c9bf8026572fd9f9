//! Streams data through an XPU: upload, a copy on the device, and download, each on a stream of its own.
//!
//! ```text
//! cargo run -p devheap --features xpu --example xpu_pipeline
//! ```
//!
//! The heap orders the three streams, and device buffers are dropped while their work is still queued. A few
//! pinned buffers go round and round. On XRE5 the stages overlap; on XRE4 each copy blocks, and the code is the same.

use std::collections::VecDeque;
use std::error::Error;

use devheap::xpu::XpuDevice;
use devheap::{Heap, Pinned, Ticket};

const CHUNK_LEN: u64 = 1 << 20;
const CHUNKS: u32 = 64;
const CHUNKS_IN_FLIGHT: usize = 3;

/// A chunk on its way. The tickets hold its pinned memory until the device has finished with it.
struct InFlight {
    chunk: u32,
    upload: Ticket,
    download: Ticket,
}

impl InFlight {
    /// Waits for the chunk, checks it, and gives back its two pinned buffers.
    fn land(self) -> Result<(Pinned, Pinned), Box<dyn Error>> {
        let (source, result) = (self.upload.wait()?, self.download.wait()?);
        if !result.iter().copied().eq(bytes_of(self.chunk)) {
            return Err(format!("chunk {} came back changed", self.chunk).into());
        }
        Ok((source, result))
    }
}

/// No two words of the whole input are equal, so a stale or misplaced byte shows.
fn bytes_of(chunk: u32) -> impl Iterator<Item = u8> {
    let words = CHUNK_LEN as u32 / 4;
    (chunk * words..(chunk + 1) * words).flat_map(u32::to_le_bytes)
}

/// Runs the pipeline on the first XPU.
pub fn main() -> Result<(), Box<dyn Error>> {
    let heap = Heap::builder(XpuDevice::open(0)?).budget(16 * CHUNK_LEN).build()?;
    let (uploads, compute, downloads) = (heap.stream()?, heap.stream()?, heap.stream()?);

    let mut in_flight = VecDeque::<InFlight>::new();
    for chunk in 0..CHUNKS {
        let oldest = if in_flight.len() == CHUNKS_IN_FLIGHT { in_flight.pop_front() } else { None };
        let (mut source, result) = match oldest {
            Some(oldest) => oldest.land()?,
            None => (heap.pinned(CHUNK_LEN)?, heap.pinned(CHUNK_LEN)?),
        };
        source.iter_mut().zip(bytes_of(chunk)).for_each(|(slot, byte)| *slot = byte);

        let (mut input, mut output) = (uploads.alloc(CHUNK_LEN)?, compute.alloc(CHUNK_LEN)?);
        let upload = uploads.upload(&mut input, source)?;
        compute.copy(&mut output, &input)?;
        let download = downloads.download(&output, result)?;
        in_flight.push_back(InFlight { chunk, upload, download });
    }
    in_flight.into_iter().try_for_each(|chunk| chunk.land().map(drop))?;

    let (name, peak) = (&heap.backend().info().name, heap.backend().usage().peak_reserved_bytes);
    println!("{CHUNKS} chunks of {CHUNK_LEN} bytes came back intact from {name}, which lent {peak} bytes");
    Ok(())
}
