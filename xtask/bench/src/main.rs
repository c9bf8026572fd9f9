//! The in-process measurements behind `cargo xtask bench`. Each prints one JSON object.

mod counting_allocator;
mod dispatch;
mod generate;
mod heap;
#[cfg(feature = "hold-times")]
mod holds;
mod inert;
mod packing;
mod peers;
mod reading;
mod replay;
mod scaling;
mod threads;
mod through_c;
mod timing;
mod varlen;

use std::fs::File;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use devheap::exec::Options;
use devheap_trace::Trace;
use devheap_trace::graph::OpGraph;
use serde_json::{Value, json};

use crate::peers::{OffsetAllocator, Peer};

/// The in-process measurements behind `cargo xtask bench`
#[derive(Parser)]
enum Command {
    /// The most memory that a peer holds during a trace
    Footprint { peer: PeerName, trace: PathBuf },
    /// A peer's time per operation on a trace
    Time { peer: PeerName, trace: PathBuf },
    /// The heap's time per operation on a trace, through the C interface
    ThroughC { trace: PathBuf },
    /// Time per operation when threads share one allocator
    Threads { allocator: SharedName, threads: NonZeroUsize, trace: PathBuf },
    /// The heap's time per operation and bookkeeping with a number of live blocks
    Scaling {
        pattern: scaling::Pattern,
        blocks: NonZeroUsize,
        /// Also time the fetch of each handle from the caller's array
        #[arg(long)]
        cold_handles: bool,
    },
    /// The longest hold of the heap's lock, in a case with many blocks
    #[cfg(feature = "hold-times")]
    Holds { case: holds::Case },
    /// The host's time to dispatch an op of a graph: with no executor, with no budget, and at half the peak
    Dispatch { graph: PathBuf },
    /// The time and memory that one reading of a snapshot takes
    Reading { snapshot: PathBuf },
    /// The height, time and memory of one packing of a list of buffers
    Packing {
        list: PathBuf,
        #[command(flatten)]
        settings: packing::Settings,
    },
    /// Write a family of generated traces into a folder
    Generate {
        family: generate::Family,
        folder: PathBuf,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum PeerName {
    OffsetAllocator,
    #[cfg(feature = "gpu-allocator")]
    GpuAllocator,
}

#[derive(Clone, Copy, ValueEnum)]
enum SharedName {
    Devheap,
    OffsetAllocator,
}

fn main() -> Result<()> {
    let figures = match Command::parse() {
        Command::Footprint { peer, trace } => match peer {
            PeerName::OffsetAllocator => footprint::<OffsetAllocator>(&read(&trace)?)?,
            #[cfg(feature = "gpu-allocator")]
            PeerName::GpuAllocator => footprint::<peers::GpuAllocator>(&read(&trace)?)?,
        },
        Command::Time { peer, trace } => match peer {
            PeerName::OffsetAllocator => time::<OffsetAllocator>(&read(&trace)?)?,
            #[cfg(feature = "gpu-allocator")]
            PeerName::GpuAllocator => time::<peers::GpuAllocator>(&read(&trace)?)?,
        },
        Command::ThroughC { trace } => json!({ "ns_per_op": through_c::ns_per_op(&read(&trace)?)? }),
        Command::Threads { allocator, threads, trace } => share(allocator, threads.get(), &read(&trace)?)?,
        Command::Scaling { pattern, blocks, cold_handles } => {
            let cost = scaling::measure(pattern, blocks.get(), cold_handles)?;
            json!({ "ns_per_op": cost.ns_per_op, "bookkeeping_bytes_per_block": cost.bytes_per_block })
        }
        #[cfg(feature = "hold-times")]
        Command::Holds { case } => {
            let (call, hold) = holds::measure(case)?;
            json!({ "call_micros": call.as_secs_f64() * 1e6, "longest_hold_micros": hold.as_secs_f64() * 1e6 })
        }
        Command::Dispatch { graph } => dispatch(&read_with(&graph, OpGraph::read)?)?,
        Command::Reading { snapshot } => {
            let cost = read_with(&snapshot, reading::measure)?;
            json!({ "millis": cost.time.as_secs_f64() * 1e3, "peak_bytes": cost.peak_bytes })
        }
        Command::Packing { list, settings } => read_with(&list, |file| packing::measure(file, &settings))?,
        Command::Generate { family, folder, seed } => {
            json!({ "traces": generate::write_all(family, &folder, seed)? })
        }
    };
    println!("{figures}");
    Ok(())
}

fn read(path: &Path) -> Result<Trace> {
    read_with(path, Trace::read)
}

fn read_with<T, E: Into<anyhow::Error>>(path: &Path, parse: impl FnOnce(File) -> Result<T, E>) -> Result<T> {
    let read = || parse(File::open(path)?).map_err(E::into);
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn dispatch(graph: &OpGraph) -> Result<Value> {
    Ok(json!({
        "submit_ns_per_op": dispatch::submit_ns(graph)?,
        "whole_ns_per_op": dispatch::executor_ns(graph, Options::new())?,
        "half_ns_per_op": dispatch::executor_ns(graph, Options::new().budget(graph.peak_live_bytes() / 2))?,
    }))
}

fn footprint<P: Peer>(trace: &Trace) -> Result<Value> {
    let peak = peers::peak_footprint(&P::with_room_for(trace.slots())?, trace)?;
    Ok(json!({ "peak_live_bytes": trace.peak_live_bytes(), "peak_reserved_bytes": peak }))
}

fn time<P: Peer>(trace: &Trace) -> Result<Value> {
    Ok(json!({ "ns_per_op": replay::ns_per_op(&P::with_room_for(trace.slots())?, trace)? }))
}

fn share(allocator: SharedName, threads: usize, trace: &Trace) -> Result<Value> {
    let cost = match allocator {
        SharedName::Devheap => {
            let heap = heap::simulated()?;
            let streams = (0..threads).map(|_| heap.stream()).collect::<Result<Vec<_>, _>>()?;
            threads::measure(&Vec::from_iter(&streams), trace)?
        }
        SharedName::OffsetAllocator => {
            let shared = OffsetAllocator::with_room_for(threads * trace.slots())?;
            threads::measure(&vec![&shared; threads], trace)?
        }
    };
    Ok(json!({ "wall_ns_per_op": cost.wall_ns, "cpu_ns_per_op": cost.cpu_ns }))
}
