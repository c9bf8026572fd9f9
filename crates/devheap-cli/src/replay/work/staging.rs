//! Copies that run ahead of the host, through one ring of pinned memory.

use std::collections::VecDeque;
use std::sync::Arc;

use devheap::backend::{DeviceBackend, MarkerHandle, PinnedRegion, Result, Span};

use crate::pattern::Pattern;
use crate::replay::rig::Rig;
use crate::verification::{CHUNK_BYTES, DESCRIBED, MAX_COPIES, STAGING_BYTES};

/// Copies start on lines of their own, which no two streams then share.
const LINE_BYTES: u64 = 256;

/// A backend's marker, which the heap knows nothing of.
pub(super) struct Marker {
    backend: Arc<dyn DeviceBackend>,
    handle: MarkerHandle,
}

impl Marker {
    pub(super) fn record(rig: &Rig, stream: u16) -> Result<Self> {
        // SAFETY: the stream is this backend's, and lives as long as the rig.
        let handle = unsafe { rig.backend().record_marker(rig.stream(stream).handle()) }?;
        Ok(Self { backend: Arc::clone(rig.heap.backend()), handle })
    }

    /// Makes a stream of the same rig wait for the marker.
    pub(super) fn hold_back(&self, rig: &Rig, stream: u16) -> Result<()> {
        // SAFETY: the stream lives as long as the rig, and the marker as long as `self`.
        unsafe { self.backend.wait_on_stream(rig.stream(stream).handle(), self.handle) }
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the marker lives as long as `self`.
        unsafe { self.backend.wait_on_host(self.handle, None) }.map(drop)
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: `self` is the marker's only owner. If the release fails, the marker leaks.
        let _ = unsafe { self.backend.release_marker(self.handle) };
    }
}

/// What a download should bring.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub(super) pattern: Pattern,
    pub(super) position: u64,
}

/// How the downloads compared with what was expected.
#[derive(Default)]
pub(super) struct Checks {
    pub(super) bytes: u64,
    pub(super) failed: u64,
    pub(super) first_failures: Vec<Corruption>,
}

pub(super) struct Corruption {
    pub(super) row: usize,
    pub(super) position: u64,
    pub(super) stream: u16,
}

struct QueuedCopy {
    /// Counts on past the ring's end, so that later copies have higher starts.
    start: u64,
    len: u64,
    stream: u16,
    ended: Marker,
    expected: Option<Expected>,
}

pub(super) struct Staging<'a> {
    rig: &'a Rig,
    ring: PinnedRegion,
    next_start: u64,
    queued: VecDeque<QueuedCopy>,
    checks: Checks,
}

impl<'a> Staging<'a> {
    pub(super) fn new(rig: &'a Rig) -> Result<Self> {
        // SAFETY: the size is neither 0 nor above `isize::MAX`.
        let ring = unsafe { rig.backend().allocate_pinned(STAGING_BYTES) }?;
        Ok(Self { rig, ring, next_start: 0, queued: VecDeque::new(), checks: Checks::default() })
    }

    /// Queues a copy to the device of the bytes that `write` gives.
    ///
    /// # Safety
    ///
    /// `to` is valid, and nothing else touches it, until the copy has ended.
    pub(super) unsafe fn upload(
        &mut self,
        stream: u16,
        to: Span,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let start = self.make_room(to.len)?;
        let from = self.ring.at(start % STAGING_BYTES);
        // SAFETY: these bytes lie in the ring, and no queued copy uses them.
        write(unsafe { std::slice::from_raw_parts_mut(from.start, to.len as usize) });
        // SAFETY: the caller answers for `to`, and `from` is left alone until the copy has ended.
        unsafe { self.rig.backend().upload(self.rig.stream(stream).handle(), to, from) }?;
        self.track(start, to.len, stream, None)
    }

    /// Queues a copy from the device, which is checked some time after it has ended.
    ///
    /// # Safety
    ///
    /// `from` is valid, and nothing writes it, until the copy has ended.
    pub(super) unsafe fn download(
        &mut self,
        stream: u16,
        from: Span,
        expected: Option<Expected>,
    ) -> Result<()> {
        let start = self.make_room(from.len)?;
        let to = self.ring.at(start % STAGING_BYTES);
        // SAFETY: the caller answers for `from`, and `to` is left alone until the copy has ended.
        unsafe { self.rig.backend().download(self.rig.stream(stream).handle(), to, from) }?;
        self.track(start, from.len, stream, expected)
    }

    /// Waits for every copy.
    pub(super) fn finish(&mut self) -> Result<&Checks> {
        while !self.queued.is_empty() {
            self.end_oldest()?;
        }
        Ok(&self.checks)
    }

    fn make_room(&mut self, len: u64) -> Result<u64> {
        assert!(len <= CHUNK_BYTES);
        let wraps = self.next_start % STAGING_BYTES + len > STAGING_BYTES;
        let start = self.next_start.next_multiple_of(if wraps { STAGING_BYTES } else { 1 });
        self.next_start = start + len.next_multiple_of(LINE_BYTES);
        while self.queued.len() >= MAX_COPIES
            || self.queued.front().is_some_and(|oldest| self.next_start - oldest.start > STAGING_BYTES)
        {
            self.end_oldest()?;
        }
        Ok(start)
    }

    fn track(&mut self, start: u64, len: u64, stream: u16, expected: Option<Expected>) -> Result<()> {
        let ended = Marker::record(self.rig, stream)?;
        self.queued.push_back(QueuedCopy { start, len, stream, ended, expected });
        Ok(())
    }

    fn end_oldest(&mut self) -> Result<()> {
        let Some(copy) = self.queued.front() else { return Ok(()) };
        copy.ended.wait()?;
        if let Some(Expected { pattern, position }) = copy.expected {
            let start = self.ring.at(copy.start % STAGING_BYTES).start;
            // SAFETY: these bytes lie in the ring, and the one copy that uses them has ended.
            let bytes = unsafe { std::slice::from_raw_parts(start, copy.len as usize) };
            self.checks.bytes += copy.len;
            if let Some(position) = pattern.first_mismatch(position, bytes) {
                self.checks.failed += 1;
                if self.checks.first_failures.len() < DESCRIBED {
                    self.checks.first_failures.push(Corruption {
                        row: pattern.version,
                        position,
                        stream: copy.stream,
                    });
                }
            }
        }
        self.queued.pop_front();
        Ok(())
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        // Unless the device is known to be done with the ring, it leaks.
        if self.rig.drain().is_ok() {
            // SAFETY: every stream has drained, and `self` is the ring's only owner.
            let _ = unsafe { self.rig.backend().release_pinned(self.ring) };
        }
    }
}
