//! What both generations of the XPU runtime have in common.

use std::cell::Cell;
use std::sync::LazyLock;

use devheap_standin_core::{
    Clock, Controls, DEVICES, Driver, Failure, Handles, Machine, Origin, Out, Outcome, Outstanding, StreamId,
    Vendor, Work, entry_points, is_device_address, require, violation,
};

use crate::GENERATION;

const INVALID_DEVICE: i32 = -701;
const NOMEM: i32 = -705;
const NOCPUMEM: i32 = -706;
const INVALID_PARAM: i32 = -707;
const NOSUPPORT: i32 = -712;
const HOSTMEM_ALREADY_REGISTERED: i32 = -816;
const UNKNOWN: i32 = -999;

const MEMORY_MAIN: i32 = 0;
const MEMORY_L3: i32 = 1;
const MEMORY_MMAPPABLE: i32 = 16;
const MEMORY_HUGE: i32 = 17;

const DEVICE_TO_HOST: i32 = 0;
const HOST_TO_DEVICE: i32 = 1;
const DEVICE_TO_DEVICE: i32 = 2;

/// The vendor documents none; this is the least that its callers count on.
const ALIGNMENT: u64 = 64;
const REGION: u64 = 4 << 30;
const LARGEST_HOST_COPY: u64 = 340_000_000;
const SIMULATOR_OFFSET: i32 = 64;

pub(crate) struct Generation {
    pub(crate) version: (u32, u32),
    pub(crate) model: u64,
    /// Known of KL2's kernel driver only. Otherwise a wait covers the last record alone.
    pub(crate) host_wait_covers_every_record: bool,
    /// The lasting answers that [`Vendor`] names.
    pub(crate) forked: i32,
    pub(crate) shut_down: i32,
    pub(crate) lost: i32,
    pub(crate) faulted: i32,
}

pub(crate) static DRIVER: LazyLock<Driver<Xpu>> = LazyLock::new(Driver::default);

#[unsafe(no_mangle)]
fn devheap_standin() -> &'static dyn Controls {
    &*DRIVER
}

thread_local!(static CURRENT_DEVICE: Cell<usize> = const { Cell::new(0) });

pub(crate) struct Event {
    device: usize,
    last_record: Option<Clock>,
    pub(crate) awaited_by_host: Clock,
}

/// Freed memory that cannot be allocated again until the work that was queued at the time has ended.
///
/// The vendor does not say why Paddle waits and then repeats a failed allocation. This is the worst reason.
struct LateFree {
    device: usize,
    len: u64,
    after: Clock,
}

pub(crate) struct Xpu {
    streams: Handles<StreamId>,
    default_streams: [Option<StreamId>; DEVICES],
    events: Handles<Event>,
    late_frees: Vec<LateFree>,
}

impl Default for Xpu {
    fn default() -> Self {
        Self {
            streams: Handles::new("stream", 0x51, INVALID_PARAM),
            default_streams: [None; DEVICES],
            events: Handles::new("event", 0x52, INVALID_PARAM),
            late_frees: Vec::new(),
        }
    }
}

impl Vendor for Xpu {
    const LIBRARY: u64 = GENERATION.version.0 as u64;
    const INVALID_ARGUMENT: i32 = INVALID_PARAM;
    const FORKED: i32 = GENERATION.forked;
    const NOT_PERMITTED: i32 = NOSUPPORT;
    const SHUT_DOWN: i32 = GENERATION.shut_down;
    const LOST: i32 = GENERATION.lost;
    const FAULTED: i32 = GENERATION.faulted;

    fn queue(machine: &mut Machine<Self>, handle: u64, work: Work) -> Outcome {
        let stream = stream_on_any_device(machine, handle)?;
        machine.submit(stream, work)
    }

    fn count(&self, outstanding: &mut Outstanding) {
        outstanding.streams = self.streams.count();
        outstanding.events = self.events.count();
    }
}

fn device(ordinal: i32) -> Outcome<usize> {
    usize::try_from(ordinal).ok().filter(|&device| device < DEVICES).ok_or(Failure::Code(INVALID_DEVICE))
}

fn require_current(device: usize, what: &str) -> Outcome {
    match CURRENT_DEVICE.get() {
        current if current == device => Ok(()),
        current => Err(violation(
            INVALID_DEVICE,
            format!("the {what} is on device {device}, but the current device is {current}"),
        )),
    }
}

fn stream_on_any_device(machine: &mut Machine<Xpu>, handle: u64) -> Outcome<StreamId> {
    if handle != 0 {
        return machine.vendor.streams.get(handle).copied();
    }
    let device = CURRENT_DEVICE.get();
    Ok(*machine.vendor.default_streams[device].get_or_insert_with(|| machine.streams.create(device)))
}

pub(crate) fn stream(machine: &mut Machine<Xpu>, handle: u64) -> Outcome<StreamId> {
    let stream = stream_on_any_device(machine, handle)?;
    require_current(machine.streams.device(stream), "stream")?;
    Ok(stream)
}

pub(crate) fn event(machine: &mut Machine<Xpu>, handle: u64) -> Outcome<&mut Event> {
    let event = machine.vendor.events.get(handle)?;
    require_current(event.device, "event")?;
    Ok(event)
}

pub(crate) fn copy(to: u64, from: u64, len: u64, kind: i32) -> Outcome<Work> {
    let actual = match (is_device_address(from), is_device_address(to)) {
        (true, false) => Some(DEVICE_TO_HOST),
        (false, true) => Some(HOST_TO_DEVICE),
        (true, true) => Some(DEVICE_TO_DEVICE),
        (false, false) => None,
    };
    require(actual == Some(kind), "the copy kind does not match the addresses")?;
    require(to.abs_diff(from) >= len, "the source and destination overlap")?;
    if kind != DEVICE_TO_DEVICE && len > LARGEST_HOST_COPY {
        return Err(violation(UNKNOWN, format!("a host copy of {len} bytes is too large")));
    }
    // SAFETY: the runtime obliges the caller to keep host memory valid until the copy has ended.
    Ok(unsafe { Work::copy(to, from, len) })
}

fn allocatable_bytes(machine: &mut Machine<Xpu>, device: usize) -> u64 {
    let Machine { vendor, streams, .. } = machine;
    vendor.late_frees.retain(|free| !streams.has_finished(&free.after));
    let late = vendor.late_frees.iter().filter(|free| free.device == device).map(|free| free.len).sum();
    machine.free_bytes(device).saturating_sub(late)
}

fn version(major: Out<u32>, minor: Out<u32>) -> Outcome {
    major.set(GENERATION.version.0)?;
    minor.set(GENERATION.version.1)
}

entry_points! {
    fn xpu_get_runtime_version(_call, major: Out<u32>, minor: Out<u32>) {
        version(major, minor)
    }

    fn xpu_get_driver_version(_call, major: Out<u32>, minor: Out<u32>) {
        version(major, minor)
    }

    fn xpu_device_count(_call, out: Out<i32>) {
        out.set(DEVICES as i32)
    }

    fn xpu_set_device(_call, ordinal: i32) {
        device(ordinal).map(|device| CURRENT_DEVICE.set(device))
    }

    fn xpu_current_device(call, out: Out<i32>) {
        out.set(CURRENT_DEVICE.get() as i32 + if call.settings.simulator { SIMULATOR_OFFSET } else { 0 })
    }

    fn xpu_device_get_attr(call, out: Out<u64>, attribute: i32, ordinal: i32) {
        let device = device(ordinal)? as u64;
        out.set(match attribute {
            0 => (device + 1) << 8,      // PCI_ADDRESS
            1 => device,                 // DEVID
            4 => GENERATION.model,       // MODEL
            5 => call.settings.capacity, // MEM_MAIN_CAPACITY
            6 => 0,                      // MEM_L3_CAPACITY
            9 | 10 => 8,                 // NUM_DMACH, NUM_HWQ
            _ => return Err(Failure::Code(NOSUPPORT)),
        })
    }

    fn xpu_malloc(call, out: Out<u64>, len: u64, kind: i32) {
        require(len > 0, "the size is zero")?;
        let largest = match kind {
            MEMORY_MAIN | MEMORY_MMAPPABLE => REGION,
            MEMORY_HUGE => u64::MAX,
            MEMORY_L3 => 0,
            _ => return Err(format!("{kind} is not a memory kind").into()),
        };
        let device = CURRENT_DEVICE.get();
        let largest = largest.min(allocatable_bytes(call, device));
        let charge = call.charge(device, len).filter(|_| len <= largest).ok_or(Failure::Code(NOMEM))?;
        let address = call.memory.allocate(device, len, ALIGNMENT, Origin::Plain { owner: 0 }, Some(charge));
        out.set(address.ok_or(Failure::Code(NOMEM))?)
    }

    fn xpu_free(call, address: u64) {
        let (device, len) = call.memory.allocation(address).map(|it| (it.device, it.len))?;
        require_current(device, "memory")?;
        call.check_idle(address)?;
        call.memory.free(address);
        let after = call.streams.unfinished_on(device);
        call.vendor.late_frees.push(LateFree { device, len, after });
        Ok(())
    }

    fn xpu_host_alloc(call, out: Out<u64>, len: u64, flags: u32) {
        require(len > 0 && flags == 0, "the size is zero, or the flags are not")?;
        out.set(call.pinned.allocate(len, 0).ok_or(Failure::Code(NOCPUMEM))?)
    }

    fn xpu_host_free(call, address: u64) {
        let Machine { pinned, streams, .. } = &mut **call;
        Ok(pinned.free(address, streams)?)
    }

    fn xpu_host_register(call, address: u64, len: u64, flags: u32) {
        require(len > 0 && flags == 0, "the size is zero, or the flags are not")?;
        require(address != 0 && !is_device_address(address), "the address is not the host's")?;
        if call.pinned.register(address, len, 0) { Ok(()) } else { Err(Failure::Code(HOSTMEM_ALREADY_REGISTERED)) }
    }

    fn xpu_host_unregister(call, address: u64) {
        let Machine { pinned, streams, .. } = &mut **call;
        require(pinned.is_registered(address), "the memory is not registered")?;
        Ok(pinned.unpin(address, streams)?)
    }

    fn xpu_memcpy(call, to: u64, from: u64, len: u64, kind: i32) {
        call.run_now(CURRENT_DEVICE.get(), &copy(to, from, len, kind)?)
    }

    fn xpu_memcpy_peer(call, to_device: i32, to: u64, from_device: i32, from: u64, len: u64) {
        for (ordinal, address) in [(to_device, to), (from_device, from)] {
            let holder = call.memory.containing(address).map(|(_, mapping)| mapping.device);
            require(holder == Some(device(ordinal)?), "an address is not on the device named for it")?;
        }
        call.run_now(device(to_device)?, &copy(to, from, len, DEVICE_TO_DEVICE)?.across_devices())
    }

    fn xpu_stream_create(call, out: Out<u64>) {
        let stream = call.streams.create(CURRENT_DEVICE.get());
        out.set(call.vendor.streams.insert(stream))
    }

    fn xpu_stream_destroy(call, handle: u64) {
        stream(call, handle)?;
        call.vendor.streams.remove(handle).map(drop)
    }

    fn xpu_wait(call, handle: u64) {
        let stream = stream(call, handle)?;
        let work = call.streams.tail(stream);
        call.wait(&work)
    }

    fn xpu_event_create(call, out: Out<u64>) {
        let event = Event { device: CURRENT_DEVICE.get(), last_record: None, awaited_by_host: Clock::default() };
        out.set(call.vendor.events.insert(event))
    }

    fn xpu_event_destroy(call, handle: u64) {
        event(call, handle)?;
        call.vendor.events.remove(handle).map(drop)
    }

    fn xpu_event_record(call, event_handle: u64, stream_handle: u64) {
        let stream = stream(call, stream_handle)?;
        let work = call.streams.tail(stream);
        let event = event(call, event_handle)?;
        if !GENERATION.host_wait_covers_every_record {
            event.awaited_by_host = Clock::default();
        }
        event.awaited_by_host.join(&work);
        event.last_record = Some(work);
        Ok(())
    }

    fn xpu_event_wait(call, handle: u64) {
        let work = event(call, handle)?.awaited_by_host.clone();
        call.wait(&work)
    }

    fn xpu_stream_wait_event(call, stream_handle: u64, event_handle: u64) {
        let stream = stream(call, stream_handle)?;
        let work = event(call, event_handle)?.last_record.clone();
        call.streams.order(stream, &work.ok_or_else(|| violation(INVALID_PARAM, "the event was never recorded"))?);
        Ok(())
    }
}
