//! A step, as a list of ops on keys.

use std::collections::HashMap;
use std::time::Duration;

use devheap_plan::offload;

use super::keys::Keys;
use crate::runtime::{Course, guess_duration};
use crate::tensor::Kind;
use crate::{Activity, ActivityKind, Result};

/// The ops of a step, which a scheduler plans for. It records its own, unless you
/// [set](crate::Scheduler::set_script) one.
#[derive(Clone, Debug, Default)]
pub struct Script {
    pub(super) lines: Vec<Line>,
}

#[derive(Clone, Debug)]
pub(super) struct Line {
    pub name: String,
    pub reads: Vec<u64>,
    pub writes: Vec<u64>,
    /// Of each read and then each write.
    pub lens: Vec<u64>,
    pub duration: Option<Duration>,
    /// The keys that are released after it.
    pub releases: Vec<u64>,
}

impl Line {
    pub fn new(name: &str, reads: &[u64], writes: &[u64], lens: &[u64]) -> Self {
        let (name, reads, writes, lens) = (name.into(), reads.into(), writes.into(), lens.into());
        Self { name, reads, writes, lens, duration: None, releases: Vec::new() }
    }

    pub fn is(&self, name: &str, reads: &[u64], writes: &[u64], lens: &[u64]) -> bool {
        self.name == name && self.reads == reads && self.writes == writes && self.lens == lens
    }
}

impl Script {
    /// A step with no ops.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an op, as [`Scheduler::before`](crate::Scheduler::before) will hear of it. A duration that is not given is
    /// guessed from its tensors' lengths.
    pub fn op(&mut self, name: &str, reads: &[u64], writes: &[u64], duration: Option<Duration>) -> &mut Self {
        self.lines.push(Line { duration, ..Line::new(name, reads, writes, &[]) });
        self
    }

    /// Adds a call of [`Scheduler::release`](crate::Scheduler::release).
    pub fn release(&mut self, key: u64) -> &mut Self {
        self.lines.last_mut().into_iter().for_each(|line| line.releases.push(key));
        self
    }

    pub(super) fn has_same_ops(&self, other: &Self) -> bool {
        self.lines.len() == other.lines.len()
            && (self.lines.iter().zip(&other.lines)).all(|(a, b)| a.is(&b.name, &b.reads, &b.writes, &b.lens))
    }

    /// Takes the lengths that the keys have now.
    pub(super) fn size(&mut self, keys: &Keys) -> Result<()> {
        for line in &mut self.lines {
            let lens = line.reads.iter().chain(&line.writes).map(|&key| Ok(keys.get(key)?.tensor.len));
            line.lens = lens.collect::<Result<_>>()?;
        }
        Ok(())
    }

    pub(super) fn take_durations(&mut self, profile: &[Activity]) {
        for activity in profile {
            if let ActivityKind::Op(index) = activity.kind
                && let Some(line) = self.lines.get_mut(index)
            {
                line.duration = Some(activity.end.saturating_sub(activity.start));
            }
        }
    }

    /// A key that is used again after its release is another tensor to the planner.
    pub(super) fn course(&self, keys: &Keys, link_speeds: [f64; 2]) -> Result<Course> {
        let (mut tensors, mut slots, mut ops) = (Vec::new(), Vec::new(), Vec::new());
        let mut live = HashMap::new();
        for (index, line) in self.lines.iter().enumerate() {
            let mut reads = Vec::new();
            for (at, (&key, &size)) in line.reads.iter().chain(&line.writes).zip(&line.lens).enumerate() {
                let known = keys.get(key)?;
                reads.push(*live.entry(key).or_insert_with(|| {
                    let (kind, kept_through) = match known.tensor.kind {
                        Kind::Persistent => (offload::Kind::Persistent, None),
                        _ if at < line.reads.len() => (offload::Kind::Input, Some(self.lines.len() - 1)),
                        _ => (offload::Kind::Temporary, Some(self.lines.len() - 1)),
                    };
                    tensors.push(offload::Tensor { size, kind, kept_through, offload: known.tensor.offload });
                    slots.push(known.slot);
                    tensors.len() - 1
                }));
            }
            let writes = reads.split_off(line.reads.len());
            let duration = line.duration.unwrap_or_else(|| guess_duration(line.lens.iter().copied()));
            ops.push(offload::Op { reads, writes, duration });
            for key in &line.releases {
                if let Some(kept_through) =
                    live.get(key).and_then(|&tensor| tensors[tensor].kept_through.as_mut())
                {
                    *kept_through = index;
                    live.remove(key);
                }
            }
        }
        let names = self.lines.iter().map(|line| line.name.clone()).collect();
        Ok(Course { step: offload::Step { tensors, ops }, slots, names, link_speeds, only_to_offload: true })
    }
}
