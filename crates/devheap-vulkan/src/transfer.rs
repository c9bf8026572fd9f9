//! Uploads, downloads, copies and fills. The `unsafe` methods here have the rules of their namesakes in
//! [`DeviceBackend`](devheap_backend::DeviceBackend).

use std::ops::Range;
use std::sync::Arc;

use ash::vk;
use devheap_backend::internal::lock;
use devheap_backend::{HostSpan, Result, Span};

use crate::VulkanDevice;
use crate::memory::{HostBuffer, Memory, Purpose};
use crate::readbacks::Readback;
use crate::staging::Staging;
use crate::streams::Stream;

/// `vkCmdFillBuffer` writes only whole, aligned words.
const WORD: u64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Upload,
    Download,
}

/// A word of each byte value, from which a fill copies its ragged edges.
pub(crate) fn fill_words(memory: &Memory) -> Result<HostBuffer> {
    let words = memory.host_buffer(Purpose::Staging, 256 * WORD)?;
    for byte in 0..=u8::MAX {
        // SAFETY: the buffer is new, and has 256 words.
        unsafe { words.at(u64::from(byte) * WORD).write_bytes(byte, WORD as usize) };
    }
    words.flush(0..words.len).map(|()| words)
}

impl VulkanDevice {
    pub(crate) unsafe fn transfer(
        &self,
        stream: &Arc<Stream>,
        direction: Direction,
        span: Span,
        host: HostSpan,
    ) -> Result<()> {
        let stage = |part: Range<u64>| {
            let start = host.start.wrapping_add(part.start as usize);
            // SAFETY: the caller's promise covers every part.
            unsafe { self.stage(stream, direction, span.part(part.start, part.end - part.start), start) }
        };
        let Some((handle, offset)) = host.pinned.filter(|_| !self.stages_all_transfers) else {
            return stage(0..span.len);
        };
        let pinned = self.pinned.get(handle.0)?;
        // Flushing or invalidating an atom could undo a neighbour's writes, so shared atoms are staged.
        let own = pinned.own_atoms(offset..offset + span.len);
        let (first, end) = (own.start - offset, own.end - offset);
        stage(0..first)?;
        stage(end..span.len)?;
        if !own.is_empty() {
            // SAFETY: the caller's promise.
            unsafe { self.exchange(stream, direction, span.part(first, end - first), &pinned, own, None) }?;
        }
        Ok(())
    }

    unsafe fn stage(
        &self,
        stream: &Arc<Stream>,
        direction: Direction,
        span: Span,
        host: *mut u8,
    ) -> Result<()> {
        if span.len == 0 {
            return Ok(());
        }
        let mut staging = lock(&stream.staging);
        let staging = match &mut *staging {
            Some(staging) => staging,
            none => none.insert(Staging::new(&self.memory)?),
        };
        let mut done = 0;
        while done < span.len {
            let slot = staging.slot(span.len - done, |value| self.wait(stream, value, None).map(drop))?;
            let (len, start) = (slot.end - slot.start, host.wrapping_add(done as usize));
            if direction == Direction::Upload {
                // SAFETY: the caller's bytes are valid, and the slot is free.
                unsafe { staging.buffer.at(slot.start).copy_from_nonoverlapping(start, len as usize) };
            }
            let onward = Some(HostSpan { start, pinned: None });
            // SAFETY: the caller's promise, and the slot is held until the copy has ended.
            let value = unsafe {
                self.exchange(stream, direction, span.part(done, len), &staging.buffer, slot, onward)
            }?;
            staging.hold_until(value);
            done += len;
        }
        Ok(())
    }

    /// Queues a copy between the device and mapped bytes that have their atoms to themselves. A download's
    /// bytes then go on to the `destination`, if any.
    unsafe fn exchange(
        &self,
        stream: &Arc<Stream>,
        direction: Direction,
        span: Span,
        host: &Arc<HostBuffer>,
        bytes: Range<u64>,
        destination: Option<HostSpan>,
    ) -> Result<u64> {
        // A download needs it too: lines that are dirty in the host's cache could later overwrite its bytes.
        host.flush(bytes.clone())?;
        let (on_device, on_host) =
            ((self.memory.buffer_of(span)?, span.offset), (host.buffer.raw, bytes.start));
        // SAFETY: the caller's promise.
        let (value, ()) = unsafe {
            self.run(stream, |commands| match direction {
                Direction::Upload => self.record_copy(commands, on_device, on_host, span.len),
                Direction::Download => {
                    self.record_copy(commands, on_host, on_device, span.len);
                    self.record_host_barrier(commands);
                }
            })
        }?;
        if direction == Direction::Download && (host.atom.is_some() || destination.is_some()) {
            self.readbacks.add(stream, Readback { value, buffer: host.clone(), bytes, destination });
        }
        Ok(value)
    }

    pub(crate) unsafe fn copy_within(&self, stream: &Stream, to: Span, from: Span) -> Result<()> {
        let (target, source) =
            ((self.memory.buffer_of(to)?, to.offset), (self.memory.buffer_of(from)?, from.offset));
        // SAFETY: the caller's promise.
        unsafe { self.run(stream, |commands| self.record_copy(commands, target, source, to.len)) }.map(drop)
    }

    pub(crate) unsafe fn fill_bytes(&self, stream: &Stream, to: Span, byte: u8) -> Result<()> {
        let (buffer, end) = (self.memory.buffer_of(to)?, to.offset + to.len);
        let words_start = to.offset.next_multiple_of(WORD).min(end);
        let words_end = (end - end % WORD).max(words_start);
        let word = (self.fill_words.buffer.raw, u64::from(byte) * WORD);
        let record = |commands| {
            if words_start < words_end {
                let (len, pattern) = (words_end - words_start, u32::from_ne_bytes([byte; 4]));
                // SAFETY: these are whole words inside the span.
                unsafe { self.context.device.cmd_fill_buffer(commands, buffer, words_start, len, pattern) };
            }
            for edge in [to.offset..words_start, words_end..end].into_iter().filter(|edge| !edge.is_empty()) {
                // SAFETY: an edge is inside the span, and shorter than a word.
                unsafe { self.record_copy(commands, (buffer, edge.start), word, edge.end - edge.start) };
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.run(stream, record) }.map(drop)
    }

    unsafe fn record_copy(
        &self,
        commands: vk::CommandBuffer,
        (to, dst_offset): (vk::Buffer, u64),
        (from, src_offset): (vk::Buffer, u64),
        size: u64,
    ) {
        let region = vk::BufferCopy { src_offset, dst_offset, size };
        // SAFETY: the commands are being recorded, and the caller keeps both sides in bounds and apart.
        unsafe { self.context.device.cmd_copy_buffer(commands, from, to, &[region]) };
    }

    /// A semaphore alone does not make the device's writes available to the host.
    unsafe fn record_host_barrier(&self, commands: vk::CommandBuffer) {
        let barrier = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::TRANSFER_WRITE)
            .dst_access_mask(vk::AccessFlags::HOST_READ | vk::AccessFlags::HOST_WRITE);
        let (from, to) = (vk::PipelineStageFlags::TRANSFER, vk::PipelineStageFlags::HOST);
        // SAFETY: the commands are being recorded.
        unsafe {
            self.context.device.cmd_pipeline_barrier(
                commands,
                from,
                to,
                vk::DependencyFlags::empty(),
                &[barrier],
                &[],
                &[],
            );
        }
    }
}
