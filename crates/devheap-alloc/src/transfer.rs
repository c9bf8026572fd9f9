//! Fills and copies. Each runs inside [`Stream::submit`], which keeps its device bytes mapped and orders
//! every conflicting use with it: that is what the backend's calls require of their spans.

use std::sync::Arc;

use devheap_backend::{DeviceBackend, HostSpan};

use crate::driver::Marker;
use crate::{Error, InvalidRequest, Job, Pinned, Readable, Result, Stream, Writable};

impl Stream {
    /// Queues setting every byte.
    pub fn fill(&self, to: &mut impl Writable, byte: u8) -> Result<()> {
        self.submit(&[], &mut [to], |job| {
            // SAFETY: see the module.
            self.call_unless(job.write(0).len == 0, |backend| unsafe {
                backend.fill(job.stream(), job.write(0), byte)
            })
        })?
    }

    /// Queues a copy between two buffers of this heap, or views of them, that have one length.
    pub fn copy(&self, to: &mut impl Writable, from: &impl Readable) -> Result<()> {
        ensure_same_length(from.bytes().len(), to.bytes().len())?;
        self.submit(&[from], &mut [to], |job| {
            let (to, from) = (job.write(0), job.read(0));
            // SAFETY: see the module. `to` is borrowed exclusively, so `from` is another buffer.
            self.call_unless(to.len == 0, |backend| unsafe { backend.copy(job.stream(), to, from) })
        })?
    }

    /// Queues a copy from the host, of one length on both sides. The ticket gives the pinned memory back.
    pub fn upload(&self, to: &mut impl Writable, from: Pinned) -> Result<Ticket, TransferError> {
        let lengths = ensure_same_length(from.len() as u64, to.bytes().len());
        self.transfer(from, |host, is_empty| {
            lengths?;
            self.submit(&[], &mut [to], |job: &Job<'_>| {
                // SAFETY: see the module. `transfer` keeps the host bytes untouched until the copy has ended.
                self.call_unless(is_empty, |backend| unsafe {
                    backend.upload(job.stream(), job.write(0), host)
                })
            })
        })
    }

    /// Queues a copy to the host, of one length on both sides. The ticket gives the pinned memory back, filled.
    pub fn download(&self, from: &impl Readable, to: Pinned) -> Result<Ticket, TransferError> {
        let lengths = ensure_same_length(from.bytes().len(), to.len() as u64);
        self.transfer(to, |host, is_empty| {
            lengths?;
            self.submit(&[from], &mut [], |job: &Job<'_>| {
                // SAFETY: see the module. `transfer` keeps the host bytes untouched until the copy has ended.
                self.call_unless(is_empty, |backend| unsafe {
                    backend.download(job.stream(), host, job.read(0))
                })
            })
        })
    }

    /// Holds on to pinned memory for a copy. An outer error from `queue` means that nothing was queued.
    fn transfer(
        &self,
        pinned: Pinned,
        queue: impl FnOnce(HostSpan, bool) -> Result<Result<()>>,
    ) -> Result<Ticket, TransferError> {
        let allowed = self
            .shared()
            .lock()
            .and_then(|state| state.ensure_not_captured(self.slot(), "an upload or download"));
        let queued = match allowed
            .and_then(|()| queue(pinned.host_span_for(&self.shared().driver), pinned.is_empty()))
        {
            Ok(queued) => queued,
            Err(error) => return Err(TransferError { error, pinned: Some(pinned) }),
        };
        let marker = queued.and_then(|()| {
            let timeline = &mut self.shared().lock()?.timelines[self.slot()];
            let now = timeline.now();
            Ok(timeline.marker_for(now)?)
        });
        match marker {
            Ok(marker) => Ok(Ticket { marker: marker.map(|(_, marker)| marker), pinned: Some(pinned) }),
            // Part of the copy may be queued.
            Err(error) if self.synchronize().or_else(|_| self.synchronize()).is_ok() => {
                Err(TransferError { error, pinned: Some(pinned) })
            }
            Err(error) => {
                pinned.leak();
                Err(TransferError { error, pinned: None })
            }
        }
    }

    fn call_unless(
        &self,
        is_empty: bool,
        call: impl FnOnce(&dyn DeviceBackend) -> devheap_backend::Result<()>,
    ) -> Result<()> {
        if is_empty { Ok(()) } else { Ok(self.shared().driver.call(call)?) }
    }
}

pub(crate) fn ensure_same_length(from: u64, to: u64) -> Result<()> {
    if from == to { Ok(()) } else { Err(InvalidRequest::LengthMismatch { from, to }.into()) }
}

/// An upload or download in flight, which holds its pinned memory.
///
/// Dropping it does not wait: the memory is released once the copy has ended.
#[derive(Debug)]
pub struct Ticket {
    /// `None` once the copy is known to have ended.
    marker: Option<Arc<Marker>>,
    pinned: Option<Pinned>,
}

impl Ticket {
    /// Whether the copy has ended. It does not block.
    pub fn is_done(&self) -> Result<bool> {
        Ok(self.marker.as_ref().map_or(Ok(true), |marker| marker.has_passed())?)
    }

    /// Blocks until the copy has ended, and gives the pinned memory back.
    pub fn wait(mut self) -> Result<Pinned> {
        while let Some(marker) = &self.marker
            && !marker.wait(None)?
        {}
        Ok(self.pinned.take().expect("only this and drop take it"))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let (Some(pinned), Some(marker)) = (self.pinned.take(), self.marker.take()) {
            pinned.drop_after(marker);
        }
    }
}

/// An upload or download that failed. `?` turns it into an [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct TransferError {
    /// What went wrong.
    pub error: Error,
    /// The pinned memory, unless the device failed in a way that leaves it unsafe to touch.
    pub pinned: Option<Pinned>,
}

impl From<TransferError> for Error {
    fn from(failed: TransferError) -> Self {
        failed.error
    }
}
