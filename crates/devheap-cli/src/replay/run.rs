//! One replay from an empty heap, with the program's work queued and the device's checks on.

use devheap::{Error, OutOfMemory, Stats};
use devheap_trace::{Row, Trace};

use super::rig::Rig;
use super::work::{Block, Work};
use crate::status::{Failure, Result};
use crate::terminal;
use crate::verification::Findings;

const ROWS_PER_PROGRESS_UPDATE: usize = 256;

/// What a replay cost, up to the end of the trace or the row that did not fit.
#[derive(Debug)]
pub(super) struct Run {
    pub(super) peak_reserved_bytes: u64,
    /// The peak until the first `oom` row was tried, if one was.
    pub(super) peak_reserved_before_oom: Option<u64>,
    pub(super) costs: Costs,
    pub(super) last_step: Option<Costs>,
    /// The heap's own counters.
    pub(super) stats: Stats,
    /// The most requests in a step that the heap plans, if a step had more.
    pub(super) exceeded_step_limit: Option<usize>,
    pub(super) findings: Findings,
    pub(super) out_of_memory: Option<Refusal>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Costs {
    pub(super) driver_calls: u64,
    pub(super) remapped_bytes: u64,
    pub(super) stream_waits: u64,
    pub(super) host_waits: u64,
    pub(super) plan_hits: u64,
    pub(super) plan_misses: u64,
}

/// Where the heap put things, up to the end of the trace or the row that did not fit.
#[derive(Debug, Default)]
pub(super) struct Observations {
    /// One for each `alloc` row.
    pub(super) addresses: Vec<u64>,
    /// A row, and the reserved bytes from that row on.
    pub(super) reserved: Vec<(usize, u64)>,
}

/// The row that did not fit.
#[derive(Debug)]
pub(super) struct Refusal {
    pub(super) row: usize,
    pub(super) error: Box<OutOfMemory>,
}

impl Costs {
    pub(super) fn so_far(rig: &Rig) -> Self {
        let (usage, stats) = (rig.backend().usage(), rig.heap.stats());
        Self {
            driver_calls: usage.driver_calls,
            remapped_bytes: usage.remapped_bytes,
            stream_waits: stats.stream_waits,
            host_waits: stats.host_waits,
            plan_hits: stats.plan_hits,
            plan_misses: stats.plan_misses,
        }
    }

    /// Whether a plan served most requests, with no help from the driver.
    pub(super) fn went_as_planned(self) -> bool {
        self.plan_hits > self.plan_misses && self.driver_calls == 0
    }

    pub(super) fn since(self, earlier: Self) -> Self {
        Self {
            driver_calls: self.driver_calls - earlier.driver_calls,
            remapped_bytes: self.remapped_bytes - earlier.remapped_bytes,
            stream_waits: self.stream_waits - earlier.stream_waits,
            host_waits: self.host_waits - earlier.host_waits,
            plan_hits: self.plan_hits - earlier.plan_hits,
            plan_misses: self.plan_misses - earlier.plan_misses,
        }
    }
}

/// Replays the trace, and fills `observations` on the way.
pub(super) fn replay(
    trace: &Trace,
    rig: &Rig,
    task: &str,
    observations: Option<&mut Observations>,
) -> Result<Run> {
    let progress = terminal::progress(task, trace.rows().len() as u64);
    let mut player = Player {
        rig,
        work: Work::new(trace, rig)?,
        blocks: std::iter::repeat_with(|| None).take(trace.slots()).collect(),
        observations,
        peak_reserved_before_oom: None,
        steps_left: trace.steps(),
        last_step_start: None,
        last_step: None,
    };
    let mut out_of_memory = None;
    for (index, &row) in trace.rows().iter().enumerate() {
        if index % ROWS_PER_PROGRESS_UPDATE == 0 {
            progress.set_position(index as u64);
        }
        out_of_memory = player.play(index, row).map_err(|failure| failure.at(describe(trace, index)))?;
        player.observe_reserved(index);
        if out_of_memory.is_some() {
            break;
        }
    }
    player.finish(out_of_memory)
}

/// Names a row for people. It takes time in proportion to the index.
pub(super) fn describe(trace: &Trace, row: usize) -> String {
    let event = trace.events().nth(row).expect("the row is in the trace");
    match trace.line_of(row) {
        Some(line) => format!("line {line} ({event})"),
        None => format!("row {} ({event})", row + 1),
    }
}

struct Player<'a> {
    rig: &'a Rig,
    work: Work<'a>,
    blocks: Vec<Option<Block>>,
    observations: Option<&'a mut Observations>,
    peak_reserved_before_oom: Option<u64>,
    steps_left: u64,
    last_step_start: Option<Costs>,
    last_step: Option<Costs>,
}

const LIVE: &str = "a trace names only live blocks";

impl Player<'_> {
    fn play(&mut self, index: usize, row: Row) -> Result<Option<Refusal>> {
        if let Some(simulator) = self.rig.device.simulator() {
            simulator.advance();
        }
        match row {
            Row::Alloc { slot, size, stream } => {
                let buffer = match self.rig.stream(stream).alloc(size) {
                    Ok(buffer) => buffer,
                    Err(Error::OutOfMemory(error)) => return Ok(Some(Refusal { row: index, error })),
                    Err(error) => return Err(Failure::from(error)),
                };
                if let Some(observations) = &mut self.observations {
                    observations.addresses.push(buffer.address());
                }
                self.blocks[slot as usize] = Some(self.work.begin(buffer, stream, index)?);
            }
            Row::Record { slot, stream } => {
                self.blocks[slot as usize].as_mut().expect(LIVE).record(self.rig, stream)?;
            }
            Row::Free { slot } => self.work.use_and_free(self.blocks[slot as usize].take().expect(LIVE))?,
            Row::Step => self.step()?,
            Row::Oom { size, stream } => {
                self.peak_reserved_before_oom.get_or_insert(self.rig.backend().usage().peak_reserved_bytes);
                match self.rig.stream(stream).alloc(size) {
                    Err(Error::OutOfMemory(error)) => return Ok(Some(Refusal { row: index, error })),
                    outcome => drop(outcome?),
                }
            }
        }
        Ok(None)
    }

    fn observe_reserved(&mut self, row: usize) {
        let Some(Observations { reserved, .. }) = &mut self.observations else { return };
        let bytes = self.rig.backend().usage().reserved_bytes;
        if reserved.last().is_none_or(|&(_, before)| before != bytes) {
            reserved.push((row, bytes));
        }
    }

    fn step(&mut self) -> Result<()> {
        self.rig.drain()?;
        self.rig.heap.mark_step();
        self.steps_left -= 1;
        match self.steps_left {
            1 => self.last_step_start = Some(Costs::so_far(self.rig)),
            0 => self.last_step = self.last_step_start.map(|start| Costs::so_far(self.rig).since(start)),
            _ => {}
        }
        Ok(())
    }

    /// Reads the costs, then ends the blocks that are still live so that they are checked too.
    fn finish(mut self, out_of_memory: Option<Refusal>) -> Result<Run> {
        let peak_reserved_bytes = self.rig.backend().usage().peak_reserved_bytes;
        let (costs, stats) = (Costs::so_far(self.rig), self.rig.heap.stats());
        self.blocks.into_iter().flatten().try_for_each(|block| self.work.use_and_free(block))?;
        let findings = self.work.finish()?;
        Ok(Run {
            peak_reserved_bytes,
            peak_reserved_before_oom: self.peak_reserved_before_oom,
            costs,
            last_step: self.last_step,
            stats,
            exceeded_step_limit: self.rig.heap.exceeded_step_limit()?,
            findings,
            out_of_memory,
        })
    }
}
