//! What `--verify` has in common between commands: the bounds on its copies, and what it finds.

use std::ops::Range;

use indicatif::HumanCount;

use crate::device::Device;
use crate::terminal::{Table, size};

/// How far the host may run ahead of the device, in bytes and in copies.
pub(crate) const STAGING_BYTES: u64 = 32 << 20;
pub(crate) const MAX_COPIES: usize = 4096;

/// The largest copy.
pub(crate) const CHUNK_BYTES: u64 = 2 << 20;

/// How many hazards are described. All are counted.
pub(crate) const DESCRIBED: usize = 5;

/// `len` bytes, in pieces that staging can hold.
pub(crate) fn chunks(len: u64) -> impl Iterator<Item = Range<u64>> {
    (0..len).step_by(CHUNK_BYTES as usize).map(move |start| start..len.min(start + CHUNK_BYTES))
}

/// What the simulator's checker and the verification found.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// The simulator's hazards, and the copies that read back wrong bytes.
    pub(crate) hazards: u64,
    pub(crate) first_hazards: Vec<String>,
    pub(crate) verified_bytes: u64,
}

impl Findings {
    /// Adds what the device's own checker found, if it has one.
    pub(crate) fn add_hazards_of(&mut self, device: &Device) {
        if let Some(simulator) = device.simulator() {
            self.hazards += simulator.hazard_count();
            self.first_hazards.extend(simulator.hazards().iter().take(DESCRIBED).map(ToString::to_string));
        }
    }

    pub(crate) fn add_row(&self, table: &mut Table, verified: bool, simulated: bool) {
        let hazards = HumanCount(self.hazards);
        if verified {
            table.row("Hazards", hazards, format!("in {} read back", size(self.verified_bytes)));
        } else if simulated {
            table.row("Hazards", hazards, "");
        } else {
            table.row("Hazards", "-", "not checked without --verify");
        }
    }
}
