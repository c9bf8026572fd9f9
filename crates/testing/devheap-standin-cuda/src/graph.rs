//! Captured graphs. A launch runs the nodes one after another, on the addresses that were captured.

use devheap_standin_core::{Clock, Out, Work, entry_points};

use crate::{context, stream};

pub(crate) struct Executable {
    nodes: Vec<Work>,
    /// Launches of one executable graph never overlap, even on different streams.
    last_launch: Clock,
}

entry_points! {
    fn cuGraphInstantiateWithFlags(call, out: Out<u64>, graph: u64, _flags: u64) {
        context::current(call)?;
        let nodes = call.vendor.graphs.get(graph)?.clone();
        out.set(call.vendor.executables.insert(Executable { nodes, last_launch: Clock::default() }))
    }

    fn cuGraphUpload(call, handle: u64, stream_handle: u64) {
        stream::find_current(call, stream_handle)?;
        call.vendor.executables.get(handle).map(drop)
    }

    fn cuGraphLaunch(call, handle: u64, stream_handle: u64) {
        let stream = stream::find_current(call, stream_handle)?;
        let executable = call.vendor.executables.get(handle)?;
        let (nodes, last_launch) = (executable.nodes.clone(), executable.last_launch.clone());
        call.streams.order(stream.id, &last_launch);
        nodes.into_iter().try_for_each(|node| stream::queue(call, stream, node))?;
        call.vendor.executables.get(handle)?.last_launch = call.streams.tail(stream.id);
        Ok(())
    }

    fn cuGraphExecDestroy(call, handle: u64) {
        call.vendor.executables.remove(handle).map(drop)
    }

    fn cuGraphDestroy(call, handle: u64) {
        call.vendor.graphs.remove(handle).map(drop)
    }
}
