//! Green contexts: parts of a device's multiprocessors, which share all else with its primary context.

use devheap_standin_core::{Out, entry_points, require};

use crate::{context, device, stream};

const DEFAULT_STREAM: u32 = 1;

entry_points! {
    // Which multiprocessors it gets changes nothing here.
    fn cuGreenCtxCreate(call, out: Out<u64>, _resources: u64, ordinal: i32, flags: u32) {
        require(flags == DEFAULT_STREAM, "the flag for a default stream is required")?;
        let device = device::find(call, ordinal)?;
        let primary = context::retain_primary(call, device)?;
        out.set(call.vendor.green_contexts.insert(primary))
    }

    fn cuGreenCtxDestroy(call, handle: u64) {
        let primary = call.vendor.green_contexts.remove(handle)?;
        context::release_primary(call, primary)
    }

    fn cuGreenCtxStreamCreate(call, out: Out<u64>, handle: u64, flags: u32, priority: i32) {
        require(flags == stream::NON_BLOCKING, "a green context's streams are non-blocking")?;
        let primary = *call.vendor.green_contexts.get(handle)?;
        let context = call.vendor.contexts.find(primary)?;
        out.set(stream::create_in(call, context, handle, flags, priority)?)
    }
}
