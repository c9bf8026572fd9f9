use std::num::NonZeroU64;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand};
use devheap::DeviceName;

/// The memory runtime under an ML engine.
#[derive(Debug, Parser)]
#[command(name = "devheap", version, after_help = EXIT_STATUS)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Print one JSON object instead of a table
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

const EXIT_STATUS: &str =
    "Exit status: 0 done, 1 does not fit, 2 bad input or usage, 3 device failure or corruption found.";

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Replay an allocation trace through the heap, and print what it cost
    #[command(after_help = EXIT_STATUS)]
    Replay(ReplayArgs),
    /// List the devices that open, and why the other backends do not
    Devices,
}

#[derive(Debug, Args)]
pub(crate) struct ReplayArgs {
    /// A CSV trace, plain or gzipped, or - for standard input
    pub(crate) file: PathBuf,
    /// sim, host, cuda, xpu or vulkan, and which of its devices
    #[arg(long, value_name = "NAME[:N]", default_value = "sim")]
    pub(crate) backend: DeviceName,
    /// The most memory that the heap may hold, in bytes or with a unit, such as 80GiB
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    pub(crate) capacity: Option<u64>,
    /// Also search for the smallest capacity that the trace fits
    #[arg(long)]
    pub(crate) min_capacity: bool,
    /// Grow by segments instead of mapping pages
    #[arg(long)]
    pub(crate) no_virtual_memory: bool,
    /// Also measure the CPU time of an operation
    #[arg(long)]
    pub(crate) time: bool,
    /// Put real bytes in every block and check them
    #[arg(long)]
    pub(crate) verify: bool,
    /// Divide every size in the trace by N, rounding up; --capacity is not divided
    #[arg(long, value_name = "N", default_value = "1", value_parser = divisor, allow_negative_numbers = true)]
    pub(crate) scale: NonZeroU64,
    /// Write `id,address` for each allocation, in order
    #[arg(long, value_name = "OUT.csv")]
    pub(crate) placements: Option<PathBuf>,
}

fn size(text: &str) -> Result<u64, &'static str> {
    match text.trim().parse() {
        // The parser saturates at the largest value.
        Ok(ByteSize(bytes)) if 0 < bytes && bytes < u64::MAX => Ok(bytes),
        _ => Err("expected a size above 0 and below 16EiB, in bytes or with a unit, such as 1.5GB or 80GiB"),
    }
}

fn divisor(text: &str) -> Result<NonZeroU64, &'static str> {
    text.parse().map_err(|_| "expected a whole number of at least 1")
}
