//! Stream-ordered allocation from each device's default pool.

use devheap_standin_core::{
    Charge, Clock, DEVICES, Failure, Mapping, Origin, Out, Outcome, entry_points, require, violation,
};

use crate::codes::{INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY};
use crate::memory::ALIGNMENT;
use crate::stream::{self, Stream};
use crate::{Call, State, device};

const FIRST_HANDLE: u64 = 0xC8 << 32;

const RELEASE_THRESHOLD: i32 = 4;
const RESERVED_MEM_CURRENT: i32 = 5;
const USED_MEM_CURRENT: i32 = 7;

#[derive(Default)]
pub(crate) struct Pool {
    used: u64,
    reserved: u64,
    charge: Option<Charge>,
    release_threshold: u64,
    /// Freed addresses, each with the work that may still use it.
    retiring: Vec<(u64, Clock)>,
}

impl Pool {
    pub(crate) fn take_back(&mut self, len: u64) {
        self.used -= len;
    }
}

fn find(handle: u64) -> Outcome<usize> {
    let device = handle.wrapping_sub(FIRST_HANDLE) as usize;
    if device < DEVICES {
        Ok(device)
    } else {
        Err(violation(INVALID_VALUE, format!("{handle:#x} is not a pool")))
    }
}

fn resize(state: &mut State, device: usize, reserved: u64) {
    state.vendor.pools[device].charge = None;
    state.vendor.pools[device].charge = state.charge(device, reserved);
    state.vendor.pools[device].reserved = reserved;
}

fn trim(state: &mut State, device: usize, keep: u64) {
    let pool = &mut state.vendor.pools[device];
    for (address, _) in pool.retiring.extract_if(.., |(_, work)| state.streams.has_finished(work)) {
        state.memory.free(address);
    }
    let reserved = pool.reserved.min(keep).max(pool.used);
    resize(state, device, reserved);
}

/// Waits for `work`. A wait is also when pools give back what they hold beyond their thresholds.
pub(crate) fn synchronize(call: &mut Call, work: &Clock) -> Outcome {
    call.wait(work)?;
    for device in 0..DEVICES {
        let keep = call.vendor.pools[device].release_threshold;
        trim(call, device, keep);
    }
    Ok(())
}

fn uncaptured_stream(state: &mut State, handle: u64) -> Outcome<Stream> {
    let stream = stream::find_current(state, handle)?;
    match state.vendor.captures.of(stream) {
        Some(_) => Err(violation(NOT_SUPPORTED, "graph memory nodes are not modelled")),
        None => Ok(stream),
    }
}

fn allocate(state: &mut State, out: Out<u64>, device: usize, len: u64) -> Outcome {
    if len == 0 {
        return out.set(0);
    }
    let Pool { used, reserved, .. } = state.vendor.pools[device];
    if len > reserved - used + state.free_bytes(device) {
        return Err(Failure::Code(OUT_OF_MEMORY));
    }
    let address = state
        .memory
        .allocate(device, len, ALIGNMENT, Origin::Pooled, None)
        .ok_or(Failure::Code(OUT_OF_MEMORY))?;
    state.vendor.pools[device].used += len;
    resize(state, device, reserved.max(used + len));
    out.set(address)
}

entry_points! {
    fn cuDeviceGetDefaultMemPool(call, out: Out<u64>, ordinal: i32) {
        out.set(FIRST_HANDLE + device::find(call, ordinal)? as u64)
    }

    fn cuDeviceGetMemPool(call, out: Out<u64>, ordinal: i32) {
        out.set(FIRST_HANDLE + device::find(call, ordinal)? as u64)
    }

    fn cuMemPoolSetAttribute(call, handle: u64, attribute: i32, value: Out<u64>) {
        require(attribute == RELEASE_THRESHOLD, "only the release threshold is modelled")?;
        call.vendor.pools[find(handle)?].release_threshold = value.get()?;
        Ok(())
    }

    fn cuMemPoolGetAttribute(call, handle: u64, attribute: i32, out: Out<u64>) {
        let pool = &call.vendor.pools[find(handle)?];
        out.set(match attribute {
            RELEASE_THRESHOLD => pool.release_threshold,
            RESERVED_MEM_CURRENT => pool.reserved,
            USED_MEM_CURRENT => pool.used,
            _ => return Err(Failure::Code(NOT_SUPPORTED)),
        })
    }

    fn cuMemPoolTrimTo(call, handle: u64, keep: u64) {
        find(handle).map(|device| trim(call, device, keep))
    }

    fn cuMemAllocAsync(call, out: Out<u64>, len: u64, stream: u64) {
        let device = uncaptured_stream(call, stream)?.context.device;
        allocate(call, out, device, len)
    }

    fn cuMemAllocFromPoolAsync(call, out: Out<u64>, len: u64, pool: u64, stream: u64) {
        uncaptured_stream(call, stream)?;
        allocate(call, out, find(pool)?, len)
    }

    // Takes plain allocations too. Every use must be ordered before the free, or known to have ended.
    fn cuMemFreeAsync(call, address: u64, handle: u64) {
        let stream = uncaptured_stream(call, handle)?;
        if address == 0 {
            return Ok(());
        }
        let earlier = stream::advance(call, stream)?;
        let State { memory, streams, vendor, .. } = &mut **call;
        let Mapping { origin, device, len, uses, .. } = memory.allocation(address)?;
        streams.check_ended(uses, &earlier, address)?;
        let pool = &mut vendor.pools[*device];
        if std::mem::replace(origin, Origin::Retiring) == Origin::Pooled {
            pool.take_back(*len);
        }
        pool.retiring.push((address, earlier));
        Ok(())
    }
}
