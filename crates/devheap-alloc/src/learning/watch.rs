//! What each stream asked for in the last two steps, and when those bytes could be used again.
//!
//! A stream's clock counts its own requests, so the way in which threads and streams take turns does not matter.

use std::collections::BTreeMap;

use devheap_core::ExtentId;

use super::script::Script;
use crate::state::{ArenaId, Slot};

/// A longer step is not planned.
pub(super) const MAX_REQUESTS: usize = 100_000;

/// A step repeats the one before it if at most this fraction of its requests, and of their bytes, is new.
const NEW_SHARE: u128 = 32;

#[derive(Clone, Copy, Debug)]
struct Seen {
    size: u64,
    freed: Option<usize>,
    /// When its stream could use the bytes again, which is later if other streams used them.
    vacated: Option<usize>,
}

impl Seen {
    fn life(&self, born: usize) -> Option<Life> {
        let vacated = self.vacated?;
        let freed = self.freed.unwrap_or(vacated);
        Some(Life { held: freed - born, resting: vacated - freed })
    }
}

/// How long a block kept its bytes, in requests of its stream.
#[derive(Clone, Copy, Debug)]
pub(super) struct Life {
    /// Until it was freed, its own request included.
    pub held: usize,
    /// From then until other streams had finished with it.
    pub resting: usize,
}

/// One stream's requests. The clock reads `seen.len()`.
#[derive(Clone, Debug, Default)]
struct Log {
    seen: Vec<Seen>,
    previous_step: usize,
    step: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Watch {
    /// By slot.
    logs: Vec<Log>,
    /// The watched blocks that have not been vacated, with their slot and time.
    blocks: BTreeMap<(ArenaId, ExtentId), (usize, usize)>,
    requests_in_step: usize,
    pub steps: u32,
    pub peak_reserved: u64,
}

impl Watch {
    /// Returns whether the step is still short enough to plan.
    pub fn note_alloc(&mut self, block: (ArenaId, ExtentId), slot: Slot, size: u64) -> bool {
        let slot = usize::from(slot.0);
        self.logs.resize_with(self.logs.len().max(slot + 1), Log::default);
        self.blocks.insert(block, (slot, self.logs[slot].seen.len()));
        self.logs[slot].seen.push(Seen { size, freed: None, vacated: None });
        self.requests_in_step += 1;
        self.requests_in_step <= MAX_REQUESTS
    }

    pub fn note_freed(&mut self, block: (ArenaId, ExtentId)) {
        if let Some(&(slot, born)) = self.blocks.get(&block) {
            let seen = &mut self.logs[slot].seen;
            seen[born].freed = Some(seen.len());
        }
    }

    pub fn note_vacated(&mut self, block: (ArenaId, ExtentId)) {
        if let Some((slot, born)) = self.blocks.remove(&block) {
            let seen = &mut self.logs[slot].seen;
            seen[born].vacated = Some(seen.len());
        }
    }

    /// A copy to study, so that the watch can go on meanwhile.
    pub fn end_step(&mut self) -> Lesson {
        let lesson = Lesson(self.logs.clone());
        for log in &mut self.logs {
            (log.previous_step, log.step) = (log.step, log.seen.len());
        }
        (self.steps, self.requests_in_step) = (self.steps + 1, 0);
        lesson
    }
}

/// The logs at the end of a step.
#[derive(Debug)]
pub(crate) struct Lesson(Vec<Log>);

/// A request that is expected in every step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expected {
    pub(super) size: u64,
    /// `None` if it is not known: the request is new, or its block outlives the next step too.
    pub(super) life: Option<Life>,
    /// Whether its block is live between steps.
    pub(super) is_carried: bool,
}

impl Lesson {
    /// Each stream's requests in the last step, if that repeated the one before.
    pub fn repeated_requests(&self) -> Option<Vec<Vec<Expected>>> {
        let (mut all, mut new) = ([0u128; 2], [0u128; 2]);
        let mut study = |log: &Log| {
            let mut previous =
                Script::new(log.seen[log.previous_step..log.step].iter().map(|it| it.size).collect());
            let life_of = |born: usize| log.seen[born].life(born);
            (log.step..log.seen.len())
                .map(|born| {
                    let size = log.seen[born].size;
                    let twin = previous.follow(size).map(|line| log.previous_step + line);
                    for tally in [Some(&mut all), twin.is_none().then_some(&mut new)].into_iter().flatten() {
                        *tally = [tally[0] + 1, tally[1] + u128::from(size)];
                    }
                    // What is still live will last as long as its twin did, if that too outlived its step.
                    let outlived = |twin: usize| {
                        life_of(twin).filter(|life| twin + life.held + life.resting >= log.step)
                    };
                    let life = twin.and_then(|twin| life_of(born).or_else(|| outlived(twin)));
                    Expected { size, life, is_carried: life.is_some() && log.seen[born].freed.is_none() }
                })
                .collect::<Vec<_>>()
        };
        let requests: Vec<_> = self.0.iter().map(&mut study).collect();
        let repeats = new.iter().zip(all).all(|(new, all)| new * NEW_SHARE <= all);
        (repeats && requests.iter().flatten().any(|it| it.life.is_some())).then_some(requests)
    }
}
