//! Where PyTorch's releases put things in a snapshot.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Problem;
use super::record::{Field, Reader};
use super::stacks::{self, Stacks};
use crate::limits::MAX_SNAPSHOT_EVENTS;
use crate::pickle::{Id, Value};

/// What a snapshot holds of one device.
pub(super) struct Device {
    pub(super) number: usize,
    /// Every device that has memory or events.
    pub(super) all_numbers: Vec<usize>,
    /// The sum of the sizes of its segments at the time of the dump.
    pub(super) final_reserved_bytes: u64,
    /// The blocks that could not be reused at that time, by address.
    pub(super) final_blocks: BTreeMap<u64, Block>,
    /// Its history, oldest first.
    pub(super) entries: Vec<Entry>,
}

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) address: u64,
    /// The bytes requested, where the file has them.
    pub(super) size: u64,
    /// PyTorch's raw handle.
    pub(super) stream: u64,
    pub(super) stack: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Entry {
    Alloc(Block),
    FreeRequested(Block),
    FreeCompleted(Block),
    /// The allocator's reserve grew by these bytes, or shrank.
    Reserve(i128),
    Oom {
        size: u64,
        stream: u64,
        stack: u32,
        device_free_bytes: Option<u64>,
    },
}

#[derive(Clone, Copy)]
enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    Grow,
    Shrink,
    Oom,
}

impl Action {
    /// Markers, annotations and actions of the future change no memory, and give `None`.
    fn named(name: &Field<'_>) -> Result<Option<Self>, Problem> {
        Ok(Some(match name.text()? {
            b"alloc" => Self::Alloc,
            b"free_requested" => Self::FreeRequested,
            b"free_completed" => Self::FreeCompleted,
            b"segment_alloc" | b"segment_map" => Self::Grow,
            b"segment_free" | b"segment_unmap" => Self::Shrink,
            b"oom" => Self::Oom,
            _ => return Ok(None),
        }))
    }
}

/// How busy a device is. Events count first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Activity {
    events: usize,
    reserved_bytes: u64,
}

pub(super) struct Snapshot<'a> {
    root: Field<'a>,
}

impl<'a> Snapshot<'a> {
    pub(super) fn open(reader: &'a Reader<'a>, root: Id) -> Result<Self, Problem> {
        let root = reader.root(root);
        let has_any = |dict: &Field<'_>, keys| match dict.value() {
            Value::Dict(_) => {
                dict.fields::<2>(keys).map(|fields| fields.iter().any(|field| field.id().is_some()))
            }
            _ => Ok(false),
        };
        match root.value() {
            Value::Dict(_) if !has_any(&root, ["segments", "device_traces"])? => {
                Err(Problem::NotASnapshot("a dict with no `segments` or `device_traces`"))
            }
            Value::List(_) => match root.items()?.next() {
                Some(first) if !has_any(&first, ["total_size", "blocks"])? => {
                    Err(Problem::NotASnapshot("a list of something other than segments"))
                }
                _ => Ok(Self { root }),
            },
            Value::Dict(_) => Ok(Self { root }),
            other => Err(Problem::NotASnapshot(other.kind())),
        }
    }

    /// The device with this number, or else the busiest.
    pub(super) fn device(&self, asked: Option<usize>, stacks: &mut Stacks<'_>) -> Result<Device, Problem> {
        // `torch.cuda.memory_snapshot()` gives the segments alone.
        let (segments, traces) = match self.root.value() {
            Value::List(_) => (self.root, None),
            _ => self.root.fields(["segments", "device_traces"]).map(|[a, b]| (a, Some(b)))?,
        };
        let activity = survey(&segments, traces.as_ref())?;
        let all_numbers = Vec::from_iter(activity.keys().copied());
        let busiest = activity.iter().max_by_key(|&(number, activity)| (activity, Reverse(number)));
        let default = busiest.map_or(0, |(&number, _)| number);
        let number = asked.unwrap_or(default);
        if number != default && !activity.contains_key(&number) {
            return Err(Problem::NoSuchDevice { asked: number, known: all_numbers });
        }

        let Activity { events, reserved_bytes } = activity.get(&number).copied().unwrap_or_default();
        let mut entries = Vec::with_capacity(events);
        if let Some(traces) = &traces
            && let Some(trace) = traces.items()?.nth(number)
        {
            for entry in trace.items()? {
                entries.extend(read_entry(&entry, stacks)?);
            }
        }
        let mut final_blocks = BTreeMap::new();
        for segment in segments.items()? {
            read_segment(&segment, number, stacks, &mut final_blocks)?;
        }
        Ok(Device { number, all_numbers, final_reserved_bytes: reserved_bytes, final_blocks, entries })
    }
}

/// Finds the devices in use, and checks the limits before anything is made of what they count.
fn survey(segments: &Field<'_>, traces: Option<&Field<'_>>) -> Result<BTreeMap<usize, Activity>, Problem> {
    let mut activity = BTreeMap::<usize, Activity>::new();
    let mut all_blocks = 0;
    for segment in segments.items()? {
        let [device, size, blocks] = segment.fields(["device", "total_size", "blocks"])?;
        count(&mut all_blocks, &blocks, "blocks")?;
        let reserved = &mut activity.entry(device_number(&device)?).or_default().reserved_bytes;
        *reserved = reserved.checked_add(size.number()?).ok_or(Problem::ReservedOverflows)?;
    }
    let Some(traces) = traces else { return Ok(activity) };
    let mut all_events = 0;
    traces.items()?.try_for_each(|trace| count(&mut all_events, &trace, "events"))?;
    for (device, trace) in traces.items()?.enumerate() {
        let mut events = 0;
        for entry in trace.items()? {
            let [action] = entry.fields(["action"])?;
            events += usize::from(Action::named(&action)?.is_some());
        }
        if events > 0 {
            activity.entry(device).or_default().events = events;
        }
    }
    Ok(activity)
}

fn count(total: &mut usize, list: &Field<'_>, what: &'static str) -> Result<(), Problem> {
    *total += list.items()?.len();
    if *total > MAX_SNAPSHOT_EVENTS { Err(Problem::TooMany(what)) } else { Ok(()) }
}

fn device_number(device: &Field<'_>) -> Result<usize, Problem> {
    Ok(device.optional(Field::number)?.unwrap_or(0) as usize)
}

fn read_entry(entry: &Field<'_>, stacks: &mut Stacks<'_>) -> Result<Option<Entry>, Problem> {
    let [action, address, size, stream, frames, device_free] =
        entry.fields(["action", "addr", "size", "stream", "frames", "device_free"])?;
    let Some(action) = Action::named(&action)? else { return Ok(None) };
    let (size, stream) = (size.number()?, stream.optional(Field::pointer)?.unwrap_or(0));
    let block = |stack| address.pointer().map(|address| Block { address, size, stream, stack });
    Ok(Some(match action {
        Action::Alloc => Entry::Alloc(block(stacks.index_of(&frames)?)?),
        // The frames of a free do not say where its block came from.
        Action::FreeRequested => Entry::FreeRequested(block(stacks::EMPTY)?),
        Action::FreeCompleted => Entry::FreeCompleted(block(stacks::EMPTY)?),
        Action::Grow => Entry::Reserve(size.into()),
        Action::Shrink => Entry::Reserve(-i128::from(size)),
        Action::Oom => {
            let device_free_bytes = device_free.optional(Field::number)?;
            Entry::Oom { size, stream, stack: stacks.index_of(&frames)?, device_free_bytes }
        }
    }))
}

/// Adds the blocks of a segment that are in use, if it is on the `wanted` device.
fn read_segment(
    segment: &Field<'_>,
    wanted: usize,
    stacks: &mut Stacks<'_>,
    in_use: &mut BTreeMap<u64, Block>,
) -> Result<(), Problem> {
    let [device, address, stream, blocks] = segment.fields(["device", "address", "stream", "blocks"])?;
    if device_number(&device)? != wanted {
        return Ok(());
    }
    let stream = stream.optional(Field::pointer)?.unwrap_or(0);
    let mut next_address = address.pointer()?;
    for block in blocks.items()? {
        let [address, size, requested, state, frames, history] =
            block.fields(["address", "size", "requested_size", "state", "frames", "history"])?;
        // Older releases give no address, but blocks tile their segment.
        let address = address.optional(Field::pointer)?.unwrap_or(next_address);
        let rounded = size.number()?;
        next_address = address.wrapping_add(rounded);
        if !matches!(state.text()?, b"active_allocated" | b"active_pending_free" | b"active_awaiting_free") {
            continue;
        }
        // They also keep the request and its frames in a list of the block's owners, newest first.
        let owner = history.items()?.next();
        let older = owner.as_ref().map(|owner| owner.fields(["real_size", "frames"])).transpose()?;
        let [requested, frames] = match older {
            Some([real_size, older_frames]) => [requested.or(real_size), frames.or(older_frames)],
            None => [requested, frames],
        };
        let size = requested.optional(Field::number)?.unwrap_or(rounded);
        in_use.insert(address, Block { address, size, stream, stack: stacks.index_of(&frames)? });
    }
    Ok(())
}
