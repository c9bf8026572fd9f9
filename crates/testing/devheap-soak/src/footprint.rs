//! Watches the host memory that the long-lived heap and the whole process take.

use std::fmt;

use anyhow::{Context, Error, Result, ensure};
use bytesize::ByteSize;
use devheap::Stats;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// Room for the system allocator's own ups and downs.
const RESIDENT_SLACK: u64 = 16 << 20;
/// Tables take this long to reach their working size, so a shorter run is not judged.
const LEAST_WARM_UP_ROUNDS: u64 = 30;

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    bookkeeping: u64,
    resident: u64,
}

pub struct Footprint {
    system: System,
    process: Pid,
    warm_up_rounds: u64,
    warm: Option<Sample>,
}

impl Footprint {
    /// The first tenth of the rounds sets the level, so anything that grows with the work ends up tenfold.
    pub fn new(rounds: u64) -> Result<Self> {
        let process = sysinfo::get_current_pid().map_err(Error::msg)?;
        let warm_up_rounds = (rounds / 10).max(LEAST_WARM_UP_ROUNDS);
        Ok(Self { system: System::new(), process, warm_up_rounds, warm: None })
    }

    pub fn sample(&mut self, round: u64, stats: &Stats) -> Result<Sample> {
        let memory = ProcessRefreshKind::nothing().with_memory();
        self.system.refresh_processes_specifics(ProcessesToUpdate::Some(&[self.process]), false, memory);
        let resident = self.system.process(self.process).context("cannot read resident memory")?.memory();
        let now = Sample { bookkeeping: stats.bookkeeping_bytes, resident };
        if round >= self.warm_up_rounds {
            let warm = *self.warm.get_or_insert(now);
            ensure!(now.is_level_with(warm), "host memory grew from {warm:?} to {now:?}");
        }
        Ok(now)
    }

    pub fn verdict(&self, rounds: u64) -> &'static str {
        if rounds >= 2 * self.warm_up_rounds {
            "host memory stayed flat"
        } else {
            "too short to judge host memory"
        }
    }
}

impl Sample {
    /// A rare peak may double each table once.
    fn is_level_with(self, warm: Self) -> bool {
        self.bookkeeping <= 2 * warm.bookkeeping && self.resident <= warm.resident + RESIDENT_SLACK
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>12} {:>12}", ByteSize(self.bookkeeping), ByteSize(self.resident))
    }
}
