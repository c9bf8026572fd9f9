//! Events.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use devheap_standin_core::{Clock, Failure, Out, Outcome, Work, entry_points, require, violation};

use crate::codes::{CAPTURED_EVENT, INVALID_HANDLE, NOT_READY};
use crate::context::{self, Context};
use crate::{State, capture, pool, stream};

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;
const ALL_FLAGS: u32 = 7;

#[derive(Clone)]
pub(crate) enum Record {
    Never,
    Queued(Clock),
    /// Stands for nodes of a graph, not for work that runs.
    Captured {
        capture: u64,
        nodes: Clock,
    },
}

pub(crate) struct Event {
    pub(crate) context: Context,
    record: Record,
    is_timed: bool,
    reached_at: Arc<OnceLock<Instant>>,
}

/// The work that the host must see ended to call the event complete.
fn awaited(state: &mut State, handle: u64) -> Outcome<Clock> {
    let work = match state.vendor.events.get(handle)?.record.clone() {
        Record::Never => Clock::default(),
        Record::Queued(work) => work,
        Record::Captured { capture, .. } => {
            state.vendor.captures.invalidate(|open| open.id == capture);
            return Err(violation(CAPTURED_EVENT, "the event was last recorded in a capture"));
        }
    };
    capture::check_unsafe_call(state)?;
    Ok(work)
}

fn record(state: &mut State, handle: u64, stream_handle: u64) -> Outcome {
    let stream = stream::find_current(state, stream_handle)?;
    let &mut Event { context, is_timed, .. } = state.vendor.events.get(handle)?;
    if context != stream.context {
        return Err(violation(INVALID_HANDLE, "the event and the stream belong to different contexts"));
    }
    let reached_at = Arc::new(OnceLock::new());
    let record = if let Some(capture) = state.vendor.captures.of(stream) {
        capture.record(stream)?
    } else {
        if is_timed {
            let stamp = Arc::clone(&reached_at);
            stream::queue(state, stream, Work::new(Vec::new(), move |_| _ = stamp.set(Instant::now())))?;
        }
        Record::Queued(stream::advance(state, stream)?)
    };
    *state.vendor.events.get(handle)? = Event { context, record, is_timed, reached_at };
    Ok(())
}

fn elapsed(state: &mut State, out: Out<f32>, start: u64, end: u64) -> Outcome {
    context::current(state)?;
    let mut reached_at = |handle| {
        awaited(state, handle)?;
        match state.vendor.events.get(handle)? {
            Event { is_timed: true, record: Record::Queued(_), reached_at, .. } => {
                Ok(reached_at.get().copied())
            }
            _ => Err(violation(INVALID_HANDLE, "the event is untimed or was never recorded")),
        }
    };
    let (start, end) = reached_at(start)?.zip(reached_at(end)?).ok_or(Failure::Code(NOT_READY))?;
    // One of the two differences is zero.
    out.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
}

entry_points! {
    fn cuEventCreate(call, out: Out<u64>, flags: u32) {
        let context = context::current(call)?;
        let is_timed = flags & DISABLE_TIMING == 0;
        require(flags <= ALL_FLAGS && !(is_timed && flags & INTERPROCESS != 0), "the flags are invalid")?;
        out.set(call.vendor.events.insert(Event { context, record: Record::Never, is_timed, reached_at: Arc::default() }))
    }

    fn cuEventDestroy_v2(call, handle: u64) {
        context::current(call)?;
        call.vendor.events.remove(handle).map(drop)
    }

    fn cuEventRecord(call, handle: u64, stream: u64) {
        record(call, handle, stream)
    }

    fn cuEventRecordWithFlags(call, handle: u64, stream: u64, flags: u32) {
        require(flags == 0, "external event nodes are not modelled")?;
        record(call, handle, stream)
    }

    fn cuEventQuery(call, handle: u64) {
        let work = awaited(call, handle)?;
        if call.streams.report(&work) { Ok(()) } else { Err(Failure::Code(NOT_READY)) }
    }

    fn cuEventSynchronize(call, handle: u64) {
        context::current(call)?;
        let work = awaited(call, handle)?;
        pool::synchronize(call, &work)
    }

    fn cuEventElapsedTime(call, out: Out<f32>, start: u64, end: u64) {
        elapsed(call, out, start, end)
    }

    fn cuEventElapsedTime_v2(call, out: Out<f32>, start: u64, end: u64) {
        elapsed(call, out, start, end)
    }

    // The event may be another context's or device's.
    fn cuStreamWaitEvent(call, stream_handle: u64, handle: u64, flags: u32) {
        require(flags == 0, "external event nodes are not modelled")?;
        let stream = stream::find_current(call, stream_handle)?;
        match call.vendor.events.get(handle)?.record.clone() {
            Record::Never => Ok(()),
            Record::Captured { capture, nodes } => capture::join(call, stream, capture, &nodes),
            Record::Queued(work) => {
                capture::forbid_outside_dependency(call, stream)?;
                stream::advance(call, stream)?;
                call.streams.order(stream.id, &work);
                Ok(())
            }
        }
    }
}
