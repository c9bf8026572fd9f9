//! The bundled traces, carried inside the program.

use anyhow::Result;
use devheap_trace::Trace;

pub struct Bundled {
    pub name: &'static str,
    file: &'static [u8],
}

pub const ONE_STREAM: Bundled = Bundled {
    name: "gpt2-train",
    file: include_bytes!("../../../crates/devheap-cli/examples/traces/gpt2-train.csv.gz"),
};

pub const THREE_STREAMS: Bundled = Bundled {
    name: "gpt2-ddp-streams",
    file: include_bytes!("../../../crates/devheap-cli/examples/traces/gpt2-ddp-streams.csv.gz"),
};

/// Far enough into the first backward pass that every stream is at work.
const QUICK_ROWS: usize = 4000;

/// What `--quick` divides sizes by.
pub const QUICK_SCALE: u64 = 4096;

impl Bundled {
    pub fn read(&self, quick: bool) -> Result<Trace> {
        let trace = Trace::read(self.file)?;
        Ok(if quick { Trace::from_events(trace.events().take(QUICK_ROWS))? } else { trace })
    }
}
