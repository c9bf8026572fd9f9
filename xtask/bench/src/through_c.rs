//! `devheap replay --time`, through the functions that libdevheap exports.

use std::ffi::{CStr, c_void};
use std::hint::black_box;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, anyhow};
use devheap::sim::SimDevice;
use devheap_capi::*;
use devheap_trace::{Row, Trace};

use crate::timing;

/// Calls go through pointers that the compiler cannot see through, as they do into a shared library.
struct Player {
    alloc: unsafe extern "C" fn(*mut CStream, usize, *mut *mut c_void) -> Status,
    free: unsafe extern "C" fn(*mut CHeap, *mut c_void) -> Status,
    record_use: unsafe extern "C" fn(*mut CHeap, *const c_void, *mut CStream) -> Status,
    heap: *mut CHeap,
    streams: Vec<*mut CStream>,
    blocks: Vec<*mut c_void>,
}

/// The heap stays open, since the process ends with the measurement.
pub fn ns_per_op(trace: &Trace) -> Result<f64> {
    let mut player = black_box(Player::new(trace)?);
    // SAFETY: the heap is never closed.
    let heap = unsafe { CHeap::to_rust(player.heap) }.context("the heap is not open")?;
    let simulator = heap.backend_as::<SimDevice>().context("the device is not the simulator")?;
    timing::warm_median_ns(trace.ops(), || {
        let time = timing::cpu_time(|| player.play(trace.rows(), simulator))?;
        player.rewind()?;
        simulator.drain();
        Ok(time)
    })
}

impl Player {
    fn new(trace: &Trace) -> Result<Self> {
        let (mut heap, mut streams) = (null_mut(), vec![null_mut(); trace.stream_ids().len()]);
        // SAFETY: the name is a string, and the result has a place.
        check(unsafe { devheap_heap_open(c"sim".as_ptr(), null(), &mut heap) })?;
        // SAFETY: each result has a place.
        streams.iter_mut().try_for_each(|stream| check(unsafe { devheap_stream_create(heap, 0, stream) }))?;
        let blocks = vec![null_mut(); trace.slots()];
        Ok(Self {
            alloc: devheap_alloc,
            free: devheap_free,
            record_use: devheap_record_use,
            heap,
            streams,
            blocks,
        })
    }

    /// The timed loop. Whatever is added here is charged to the heap.
    #[inline(never)]
    fn play(&mut self, rows: &[Row], simulator: &SimDevice) -> Result<()> {
        for &row in rows {
            simulator.advance();
            // Two tests are cheaper than the jump table that one `match` becomes.
            if let Row::Alloc { slot, size, stream } = row {
                let (stream, block) = (self.streams[usize::from(stream)], &mut self.blocks[slot as usize]);
                // SAFETY: the result has a place.
                check(unsafe { (self.alloc)(stream, size as usize, block) })?;
            } else if let Row::Free { slot } = row {
                self.free(slot as usize)?;
            } else {
                self.play_rare(row, simulator)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn play_rare(&self, row: Row, simulator: &SimDevice) -> Result<()> {
        let Row::Record { slot, stream } = row else {
            simulator.drain();
            return Ok(());
        };
        // SAFETY: no handle is ever destroyed.
        check(unsafe {
            (self.record_use)(self.heap, self.blocks[slot as usize], self.streams[usize::from(stream)])
        })
    }

    #[inline(always)]
    fn free(&mut self, slot: usize) -> Result<()> {
        // SAFETY: no handle is ever destroyed, and no work touches the block.
        check(unsafe { (self.free)(self.heap, std::mem::take(&mut self.blocks[slot])) })
    }

    /// Frees what the trace left live.
    fn rewind(&mut self) -> Result<()> {
        (0..self.blocks.len())
            .try_for_each(|slot| if self.blocks[slot].is_null() { Ok(()) } else { self.free(slot) })
    }
}

#[inline(always)]
fn check(status: Status) -> Result<()> {
    if status == DEVHEAP_OK { Ok(()) } else { Err(last_error()) }
}

#[cold]
fn last_error() -> anyhow::Error {
    // SAFETY: the message is a string, which lives until this thread fails again.
    anyhow!("{}", unsafe { CStr::from_ptr(devheap_last_error_message()) }.to_string_lossy())
}
