//! Whether the job fits, in plain words.

use devheap_trace::{Format, History, RecordedFailure, Row};

use super::report::Report;
use super::rig::{Rig, Settings};
use super::run::{self, Refusal};
use crate::device::MAX_SIMULATED_CAPACITY;
use crate::frames;
use crate::status::Result;
use crate::terminal::{counted, escaped, size};

/// Plain text, safe to print on a terminal.
pub(super) struct Verdict {
    pub(super) fits: bool,
    pub(super) headline: String,
    /// Whole sentences: the evidence, then what the file cannot know. The file's warnings are not among them.
    pub(super) details: Vec<String>,
}

/// A replay within the memory that PyTorch had when it last ran out.
pub(super) struct Retry {
    pub(super) capacity: u64,
    pub(super) refusal: Option<Refusal>,
    pub(super) hazards: Vec<String>,
}

impl Retry {
    /// None unless the history has a failure, and says what the driver had left then.
    pub(super) fn run(history: &History, settings: Settings) -> Result<Option<Self>> {
        let had = |failure: &RecordedFailure| failure.reserved_bytes.checked_add(failure.device_free_bytes?);
        let capacity = last_failure(history).and_then(had);
        let Some(capacity @ 1..=MAX_SIMULATED_CAPACITY) = capacity else { return Ok(None) };
        let rig = Rig::new(&history.trace, Settings { capacity: Some(capacity), ..settings })?;
        let run = run::replay(&history.trace, &rig, "Trying the memory that PyTorch had", None)?;
        Ok(Some(Self { capacity, refusal: run.out_of_memory, hazards: run.findings.first_hazards }))
    }
}

fn last_failure(history: &History) -> Option<&RecordedFailure> {
    history.recorded.as_ref()?.failures.last()
}

impl Report<'_> {
    pub(super) fn verdict(&self) -> Verdict {
        if self.history.trace.rows().is_empty() {
            let headline = "There is nothing to judge: the file records no allocation.".into();
            return Verdict { fits: true, headline, details: Vec::new() };
        }
        let (room, refusal) = match &self.retry {
            Some(retry) => (format!("the {} that PyTorch had", size(retry.capacity)), retry.refusal.as_ref()),
            None => (size(self.capacity), self.run.out_of_memory.as_ref()),
        };
        let recorded = self.history.recorded.as_ref();
        let is_partial = recorded.is_some_and(|recorded| recorded.is_partial);
        let job = if is_partial { "the recorded part of the job" } else { "the job" };
        let is_limited = self.is_limited();
        let headline = match refusal {
            Some(_) => format!("Does not fit: with devheap, {job} runs out of memory in {room}."),
            None if is_limited => {
                format!("Fits: with devheap, {job} runs in {room}.")
            }
            None => format!(
                "With no limit, devheap reserves {} for {job}{}.",
                size(self.run.peak_reserved_bytes),
                recorded.map_or(String::new(), |recorded| format!(
                    ", where PyTorch reserved {}",
                    size(recorded.peak_reserved_bytes)
                )),
            ),
        };
        let margin = match refusal {
            Some(refusal) => Some(self.shortfall(refusal)),
            None if is_limited => self.gain(),
            None => Some("Give --capacity to ask whether it fits a device.".into()),
        };
        let stop = refusal.and_then(|refusal| self.stop(refusal));
        let details = [margin, stop, self.recorded_failure(), self.unknowns()];
        Verdict { fits: refusal.is_none(), headline, details: details.into_iter().flatten().collect() }
    }

    /// None if there is no job, or no limit that it was held to.
    pub(super) fn fits(&self) -> Option<bool> {
        let fits = self.verdict().fits;
        ((self.is_limited() || !fits) && !self.history.trace.rows().is_empty()).then_some(fits)
    }

    fn is_limited(&self) -> bool {
        self.args.capacity.is_some() || self.retry.is_some()
    }

    /// Where in the program the replay ended, if the file has stacks.
    fn stop(&self, refusal: &Refusal) -> Option<String> {
        let (recorded, rows) = (self.history.recorded.as_ref()?, self.history.trace.rows());
        let stack = match recorded.failures.iter().find(|failure| failure.row == refusal.row) {
            Some(failure) => failure.stack,
            None => {
                let earlier = rows[..refusal.row].iter().filter(|row| matches!(row, Row::Alloc { .. }));
                recorded.stack_of_alloc[earlier.count()]
            }
        };
        let place = frames::label(Some(frames::source_line(&recorded.stacks[stack as usize])?));
        Some(format!(
            "It stops at a request for {}, from {}.",
            size(refusal.error.requested_bytes),
            escaped(place)
        ))
    }

    /// It may have fitted too: PyTorch keeps freed blocks until a device is full.
    fn gain(&self) -> Option<String> {
        let reserved = self.history.recorded.as_ref()?.peak_reserved_bytes;
        (reserved > self.args.capacity?)
            .then(|| format!("PyTorch reserved more than that: {}.", size(reserved)))
    }

    fn recorded_failure(&self) -> Option<String> {
        let trace = &self.history.trace;
        let Some((recorded, failure)) = self.history.recorded.as_ref().zip(last_failure(self.history)) else {
            let failures = counted(trace.ooms(), "request");
            return (trace.ooms() > 0)
                .then(|| format!("{failures} failed in the recording, and each was tried."));
        };
        let live = super::peak::live_bytes(trace).nth(failure.row)?;
        let times = match trace.ooms() {
            1 => ": it".into(),
            count => format!(" {}. The last time, it", counted(count, "time")),
        };
        let frame = frames::source_line(&recorded.stacks[failure.stack as usize]);
        let place = frame.map_or(String::new(), |_| format!(" at {}", escaped(frames::label(frame))));
        let free = failure.device_free_bytes.map(|free| format!(" The driver had {} left.", size(free)));
        Some(format!(
            "PyTorch ran out of memory{times} was asked for {}{place}, with {} live and {} reserved but unused.{}",
            size(failure.requested_bytes),
            size(live),
            size(failure.reserved_bytes.saturating_sub(live)),
            free.unwrap_or_default(),
        ))
    }

    /// Says whether the job is too large, or devheap wasted the room.
    fn shortfall(&self, refusal: &Refusal) -> String {
        let error = &refusal.error;
        let (needed, capacity) = (self.needed_bytes, error.budget_bytes);
        if error.requested_bytes > capacity {
            format!("One request, of {}, is larger than all of that memory.", size(error.requested_bytes))
        } else if needed > capacity {
            let (needed, excess) = (size(needed), size(needed - capacity));
            format!(
                "No allocator could fit it: its blocks need {needed} at once, which is {excess} too much."
            )
        } else {
            format!(
                "Its blocks need only {} at once, but devheap found no place for {}. --min-capacity finds a size \
                 that fits.",
                size(needed),
                size(error.requested_bytes),
            )
        }
    }

    fn unknowns(&self) -> Option<String> {
        let mut text = String::from(match self.history.format {
            Format::Snapshot => {
                "A snapshot cannot know the memory that the CUDA context, other libraries such as NCCL, or other \
                 processes hold. A device needs room for those too."
            }
            Format::RmmLog => {
                "An RMM log cannot know the memory that the CUDA context, other libraries or other processes \
                 hold. A device needs room for those too."
            }
            _ => return None,
        });
        if self.history.trace.ooms() > 0 {
            text += " Nor can it know what the job would have asked for had no request failed.";
        }
        if self.history.recorded.as_ref().is_some_and(|recorded| recorded.is_partial) {
            text += " The history is partial, so the job's true peak may be higher.";
        }
        Some(text)
    }
}
