//! Streams, and the implicit order between the legacy stream and the blocking ones.

use devheap_standin_core::{
    Clock, Failure, Out, Outcome, StreamId, Work, current_thread, entry_points, require, violation,
};

use crate::codes::{INVALID_VALUE, NOT_READY, NOT_SUPPORTED};
use crate::context::{self, Context};
use crate::{Call, State, capture, pool};

pub(crate) const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;
pub(crate) const NON_BLOCKING: u32 = 1;
const LEAST_PRIORITY: i32 = 0;
const GREATEST_PRIORITY: i32 = -5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Legacy,
    /// Orders itself with the legacy stream, as per-thread streams do too.
    Blocking,
    NonBlocking,
}

#[derive(Clone, Copy)]
pub(crate) struct Stream {
    pub(crate) id: StreamId,
    pub(crate) context: Context,
    pub(crate) kind: Kind,
    priority: i32,
    /// The handle of its green context, whose primary context is `context`, or 0.
    green: u64,
}

fn start(state: &mut State, context: Context, kind: Kind, priority: i32) -> Stream {
    let stream = Stream { id: state.streams.create(context.device), context, kind, priority, green: 0 };
    state.vendor.every_stream.push(stream);
    stream
}

/// The stream behind `handle`. The default streams are those of the current context.
pub(crate) fn find(state: &mut State, handle: u64) -> Outcome<Stream> {
    let (kind, thread) = match handle {
        0 | LEGACY => (Kind::Legacy, None),
        PER_THREAD => (Kind::Blocking, Some(current_thread())),
        _ => return state.vendor.streams.get(handle).copied(),
    };
    let context = context::current(state)?;
    if let Some(&stream) = state.vendor.default_streams.get(&(context.id, thread)) {
        return Ok(stream);
    }
    let stream = start(state, context, kind, LEAST_PRIORITY);
    state.vendor.default_streams.insert((context.id, thread), stream);
    Ok(stream)
}

/// Like [`find`], for a call that needs the stream's context to be current.
pub(crate) fn find_current(state: &mut State, handle: u64) -> Outcome<Stream> {
    let stream = find(state, handle)?;
    context::require_current(state, stream.context.id, "stream")?;
    Ok(stream)
}

/// Applies the implicit ordering, and returns all that the stream's next action comes after.
pub(crate) fn advance(state: &mut State, stream: Stream) -> Outcome<Clock> {
    let partner = match stream.kind {
        Kind::NonBlocking => return Ok(state.streams.tail(stream.id)),
        Kind::Blocking => Kind::Legacy,
        Kind::Legacy => {
            capture::forbid_legacy_stream(state, stream.context)?;
            Kind::Blocking
        }
    };
    for other in state
        .vendor
        .every_stream
        .iter()
        .filter(|other| other.context == stream.context && other.kind == partner)
    {
        let earlier = state.streams.tail(other.id);
        state.streams.order(stream.id, &earlier);
    }
    Ok(state.streams.tail(stream.id))
}

/// Queues `work`, or adds it to the graph that the stream is capturing.
pub(crate) fn queue(state: &mut State, stream: Stream, work: Work) -> Outcome {
    if state.vendor.captures.of(stream).is_some() {
        state.validate(stream.context.device, &work)?;
        return capture::add(state, stream, work);
    }
    advance(state, stream)?;
    state.submit(stream.id, work)
}

/// The work that the host must see ended to call the stream idle.
fn awaited(state: &mut State, stream: Stream) -> Outcome<Clock> {
    capture::forbid_on_stream(state, stream)?;
    if stream.kind == Kind::Legacy { advance(state, stream) } else { Ok(state.streams.tail(stream.id)) }
}

pub(crate) fn synchronize(call: &mut Call, stream: Stream) -> Outcome {
    let work = awaited(call, stream)?;
    capture::check_unsafe_call(call)?;
    pool::synchronize(call, &work)
}

fn create(state: &mut State, out: Out<u64>, flags: u32, priority: i32) -> Outcome {
    let context = context::current(state)?;
    out.set(create_in(state, context, 0, flags, priority)?)
}

pub(crate) fn create_in(
    state: &mut State,
    context: Context,
    green: u64,
    flags: u32,
    priority: i32,
) -> Outcome<u64> {
    require(flags <= NON_BLOCKING, "the flags are unknown")?;
    let kind = if flags == NON_BLOCKING { Kind::NonBlocking } else { Kind::Blocking };
    let stream = start(state, context, kind, priority.clamp(GREATEST_PRIORITY, LEAST_PRIORITY));
    Ok(state.vendor.streams.insert(Stream { green, ..stream }))
}

entry_points! {
    fn cuCtxGetStreamPriorityRange(call, least: Out<i32>, greatest: Out<i32>) {
        context::current(call)?;
        least.offer(LEAST_PRIORITY)?;
        greatest.offer(GREATEST_PRIORITY)
    }

    fn cuStreamCreate(call, out: Out<u64>, flags: u32) {
        create(call, out, flags, LEAST_PRIORITY)
    }

    fn cuStreamCreateWithPriority(call, out: Out<u64>, flags: u32, priority: i32) {
        create(call, out, flags, priority)
    }

    // Returns at once. The work goes on, and the host learns nothing of it.
    fn cuStreamDestroy_v2(call, handle: u64) {
        let stream = find_current(call, handle)?;
        capture::forbid_on_stream(call, stream)?;
        call.vendor.streams.remove(handle).map(drop)
    }

    fn cuStreamGetPriority(call, handle: u64, out: Out<i32>) {
        out.set(find(call, handle)?.priority)
    }

    fn cuStreamGetFlags(call, handle: u64, out: Out<u32>) {
        out.set((find(call, handle)?.kind == Kind::NonBlocking).into())
    }

    fn cuStreamGetCtx(call, handle: u64, out: Out<u64>) {
        match find(call, handle)? {
            Stream { context, green: 0, .. } => out.set(call.vendor.contexts.handle(context)),
            _ => Err(Failure::Code(NOT_SUPPORTED)),
        }
    }

    fn cuStreamGetCtx_v2(call, handle: u64, out: Out<u64>, green: Out<u64>) {
        let stream = find(call, handle)?;
        out.offer(call.vendor.contexts.handle(stream.context))?;
        green.offer(stream.green)
    }

    fn cuStreamGetDevice(call, handle: u64, out: Out<i32>) {
        out.set(find(call, handle)?.context.device as i32)
    }

    // Undocumented during a capture, where NVIDIA's own libraries avoid it.
    fn cuStreamGetId(call, handle: u64, out: Out<u64>) {
        let stream = find(call, handle)?;
        capture::forbid_on_stream(call, stream)?;
        out.set(stream.id as u64 + 1)
    }

    fn cuStreamSynchronize(call, handle: u64) {
        let stream = find_current(call, handle)?;
        synchronize(call, stream)
    }

    fn cuStreamQuery(call, handle: u64) {
        let stream = find_current(call, handle)?;
        let work = awaited(call, stream)?;
        capture::check_unsafe_call(call)?;
        if call.streams.report(&work) { Ok(()) } else { Err(Failure::Code(NOT_READY)) }
    }

    fn cuLaunchHostFunc(call, handle: u64, function: Option<extern "C" fn(usize)>, data: usize) {
        let stream = find_current(call, handle)?;
        let function = function.ok_or_else(|| violation(INVALID_VALUE, "the function is null"))?;
        queue(call, stream, Work::callback(move || function(data)))
    }
}
