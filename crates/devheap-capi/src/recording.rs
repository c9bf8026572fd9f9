//! Recording a heap to a trace file.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use crate::arguments::string;
use crate::error::{failure, guard, invalid};
use crate::handles::Object;
use crate::{CHeap, DEVHEAP_ERROR_FILE, Status};

/// Starts writing every allocation, free, recorded use and step to a file that `devheap replay` reads. It is
/// gzipped if its name ends in ".gz". A heap has one recording at a time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn devheap_recording_start(heap: *mut CHeap, path: *const c_char) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        let (heap, path) = unsafe { (CHeap::find(heap)?, string(path, "path")?) };
        let mut recording = heap.recording.lock()?;
        if recording.is_some() {
            return Err(invalid("the heap is being recorded already"));
        }
        *recording = Some(devheap::record_to_file(&heap.heap, OsStr::from_bytes(path.to_bytes()))?);
        Ok(())
    })
}

/// Ends the recording, and reports any write that failed since it started.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn devheap_recording_finish(heap: *mut CHeap) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        let heap = unsafe { CHeap::find(heap) }?;
        let recording =
            heap.recording.lock()?.take().ok_or_else(|| invalid("the heap is not being recorded"))?;
        let incomplete =
            |why| failure(DEVHEAP_ERROR_FILE, format_args!("the recording is incomplete: {why}"));
        recording.finish().map_err(incomplete)
    })
}

/// Marks the end of one iteration of the job, for a recording and for DEVHEAP_HEAP_LEARN.
///
/// A mark at which the heap takes up a plan or drops one takes longer: it packs the step, waits up to two
/// seconds for queued work, and moves idle memory. Other threads can allocate meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn devheap_heap_mark_step(heap: *mut CHeap) -> Status {
    // SAFETY: the caller's promise.
    guard(|| unsafe { CHeap::find(heap) }.map(|heap| heap.heap.mark_step()))
}
