//! The fewest waits that cover a program's hazards, within a step and from one step to the next.
//!
//! The heap would insert these waits by itself, but only when the waiting op arrives, so its marker would also
//! cover whatever was queued in between. Knowing them in advance lets the executor put the marker directly after
//! the work that is waited for.

use std::cmp::Reverse;

use super::hazards::Hazards;
use super::program::Program;
use crate::tensor::Kind;

/// For each stream, the latest run that is known to have ended. A run is one task in one step, numbered in order.
type VectorClock = Vec<Option<usize>>;

impl Program {
    /// Walks through two steps and keeps the waits of the second, which include those for the step before it.
    pub(super) fn find_waits(&mut self) {
        let count = self.tasks.len();
        let mut hazards = Hazards::new(self.storage.len());
        let mut by_stream = vec![vec![None; self.streams.len()]; self.streams.len()];
        let mut by_run: Vec<VectorClock> = Vec::with_capacity(2 * count);
        // What the dispatching thread has seen end.
        let mut ended = vec![None; self.streams.len()];
        for run in 0..2 * count {
            if run == count {
                let per_step =
                    self.storage.iter().enumerate().filter(|(_, tensor)| tensor.kind != Kind::Persistent);
                per_step.for_each(|(storage_id, _)| hazards.forget(storage_id));
            }
            let (task, step_start) = (&self.tasks[run % count], run - run % count);
            let mut earlier = hazards.next(run, task.reads.iter().copied(), task.writes.iter().copied());
            earlier.extend(task.after.iter().map(|position| step_start + position));
            // Latest first: waiting for a later run can make the wait for an earlier one unnecessary.
            earlier.sort_unstable_by_key(|&other| Reverse(other));
            earlier.dedup();

            let mut clock = ended.clone();
            task.stream.into_iter().for_each(|stream| merge(&mut clock, &by_stream[stream]));
            let (mut waits, mut joins) = (Vec::new(), Vec::new());
            for other in earlier {
                let source = &self.tasks[other % count];
                match source.stream {
                    Some(stream) if clock[stream] >= Some(other) => continue,
                    Some(_) => waits.push(other % count),
                    None if !source.is_synchronous && other >= step_start => joins.push(other % count),
                    None => {}
                }
                merge(&mut clock, &by_run[other]);
            }
            if let Some(stream) = task.stream {
                clock[stream] = Some(run);
                by_stream[stream].clone_from(&clock);
            }
            if task.is_synchronous {
                ended.clone_from(&clock);
            }
            by_run.push(clock);
            if run >= count {
                waits.iter().for_each(|&position| self.tasks[position].needs_marker = true);
                let task = &mut self.tasks[run - count];
                (task.waits, task.joins) = (waits, joins);
            }
        }
    }
}

fn merge(clock: &mut VectorClock, other: &VectorClock) {
    clock.iter_mut().zip(other).for_each(|(known, &other)| *known = other.max(*known));
}
