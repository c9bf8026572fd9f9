//! What each stream asked for in the last few steps, and when those bytes could be used again.
//!
//! Under the heap's lock, events are only appended to a list. They are studied at a mark, without the lock. A stream's
//! clock counts its own requests, so the way in which threads and streams take turns does not matter.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::sequence::Sequence;
use crate::space::BlockId;
use crate::streams::StreamIndex;

/// A longer step is not planned.
pub(crate) const MAX_REQUESTS: usize = 100_000;

/// This bounds the list also when most of its events are frees of blocks that cannot be planned.
const MAX_EVENTS: usize = 8 * MAX_REQUESTS;

/// Events are kept in chunks of this many, since a long list would be copied under the lock as it grew.
const CHUNK: usize = 4096;

/// A step repeats the one before it if at most this fraction of its requests, and of their bytes, is new.
const NEW_SHARE: u128 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) enum BlockEvent {
    Allocated {
        block: BlockId,
        stream: StreamIndex,
        size: u64,
    },
    Freed(BlockId),
    /// The block's home stream may use its bytes again, which is later than the free if other streams used them.
    Reusable(BlockId),
}

/// The events of one step, in chunks.
type Step = Vec<Vec<BlockEvent>>;

#[derive(Debug, Default)]
pub(super) struct Profiler {
    ended_steps: Vec<Arc<Step>>,
    step: Step,
    requests_in_step: usize,
    peak_reserved: u64,
}

impl Profiler {
    pub fn note(&mut self, event: BlockEvent) {
        self.requests_in_step += usize::from(matches!(event, BlockEvent::Allocated { .. }));
        if self.has_overflowed() {
            return;
        }
        if self.step.last().is_none_or(|chunk| chunk.len() == CHUNK) {
            self.step.push(Vec::with_capacity(CHUNK));
        }
        self.step.last_mut().into_iter().for_each(|chunk| chunk.push(event));
    }

    pub fn note_reserved(&mut self, bytes: u64) {
        self.peak_reserved = self.peak_reserved.max(bytes);
    }

    pub fn has_overflowed(&self) -> bool {
        self.requests_in_step > MAX_REQUESTS || self.step.len() > MAX_EVENTS / CHUNK
    }

    pub fn steps(&self) -> usize {
        self.ended_steps.len()
    }

    pub fn peak_reserved(&self) -> u64 {
        self.peak_reserved
    }

    /// Returns the steps so far, and goes on with the next.
    pub fn end_step(&mut self) -> Profile {
        self.ended_steps.push(Arc::new(std::mem::take(&mut self.step)));
        self.requests_in_step = 0;
        Profile(self.ended_steps.clone())
    }
}

/// One request, with its stream's clock at what became of its block.
#[derive(Clone, Copy, Debug)]
struct Seen {
    size: u64,
    freed: Option<usize>,
    reusable: Option<usize>,
}

impl Seen {
    fn life(&self, born: usize) -> Option<Life> {
        let reusable = self.reusable?;
        let freed = self.freed.unwrap_or(reusable);
        Some(Life { held: freed - born, pending: reusable - freed })
    }
}

/// How long a block kept its bytes, in requests of its stream.
#[derive(Clone, Copy, Debug)]
pub(super) struct Life {
    /// Until it was freed, its own request included.
    pub held: usize,
    /// From then until other streams had finished with it.
    pub pending: usize,
}

/// One stream's requests. The clock reads `seen.len()`.
#[derive(Clone, Debug, Default)]
struct Log {
    seen: Vec<Seen>,
    previous_step: usize,
    step: usize,
}

/// The events of each step that was watched.
#[derive(Debug)]
pub(crate) struct Profile(Vec<Arc<Step>>);

/// A request that is expected in every step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expected {
    pub(super) size: u64,
    /// `None` if it is not known: the request is new, or its block outlives the next step too.
    pub(super) life: Option<Life>,
    /// Whether its block is live between steps.
    pub(super) is_carried: bool,
}

impl Profile {
    /// By stream.
    fn logs(&self) -> Vec<Log> {
        let (mut logs, mut births) = (Vec::<Log>::new(), BTreeMap::new());
        for step in &self.0 {
            logs.iter_mut().for_each(|log| (log.previous_step, log.step) = (log.step, log.seen.len()));
            for &event in step.iter().flatten() {
                match event {
                    BlockEvent::Allocated { block, stream, size } => {
                        logs.resize_with(logs.len().max(stream.get() + 1), Log::default);
                        births.insert(block, (stream.get(), logs[stream.get()].seen.len()));
                        logs[stream.get()].seen.push(Seen { size, freed: None, reusable: None });
                    }
                    BlockEvent::Freed(block) => {
                        if let Some(&(stream, born)) = births.get(&block) {
                            logs[stream].seen[born].freed = Some(logs[stream].seen.len());
                        }
                    }
                    BlockEvent::Reusable(block) => {
                        if let Some((stream, born)) = births.remove(&block) {
                            logs[stream].seen[born].reusable = Some(logs[stream].seen.len());
                        }
                    }
                }
            }
        }
        logs
    }

    /// Each stream's requests in the last step, if that repeated the one before.
    pub fn repeated_requests(&self) -> Option<Vec<Vec<Expected>>> {
        let (mut all, mut new) = ([0u128; 2], [0u128; 2]);
        let mut study = |log: &Log| {
            let mut previous =
                Sequence::new(log.seen[log.previous_step..log.step].iter().map(|it| it.size).collect());
            let life_of = |born: usize| log.seen[born].life(born);
            (log.step..log.seen.len())
                .map(|born| {
                    let size = log.seen[born].size;
                    let earlier = previous.follow(size).map(|position| log.previous_step + position);
                    for tally in [Some(&mut all), earlier.is_none().then_some(&mut new)].into_iter().flatten()
                    {
                        *tally = [tally[0] + 1, tally[1] + u128::from(size)];
                    }
                    // What is still live will last as long as its counterpart in the step before did, if that too outlived its step.
                    let outlived = |earlier: usize| {
                        life_of(earlier).filter(|life| earlier + life.held + life.pending >= log.step)
                    };
                    let life = earlier.and_then(|earlier| life_of(born).or_else(|| outlived(earlier)));
                    Expected { size, life, is_carried: life.is_some() && log.seen[born].freed.is_none() }
                })
                .collect::<Vec<_>>()
        };
        let requests: Vec<_> = self.logs().iter().map(&mut study).collect();
        let repeats = new.iter().zip(all).all(|(new, all)| new * NEW_SHARE <= all);
        (repeats && requests.iter().flatten().any(|it| it.life.is_some())).then_some(requests)
    }
}
