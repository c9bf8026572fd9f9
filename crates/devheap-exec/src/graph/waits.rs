//! The fewest waits that cover a program's hazards, within a step and from one step to the next.
//!
//! The heap would find the waits by itself. Knowing them in advance lets the executor record a marker right behind
//! the work that is waited for, where the heap's own would come later and cover more.

use std::cmp::Reverse;

use super::hazards::Hazards;
use super::program::Program;
use crate::tensor::Kind;

/// By stream, the latest turn whose work ends before some point.
type Clock = Vec<Option<usize>>;

impl Program {
    /// Goes through the program twice. The second time it has the step before it, as every later step has.
    pub(super) fn find_waits(&mut self) {
        let count = self.tasks.len();
        let mut hazards = Hazards::new(self.storage.len());
        let mut by_stream = vec![vec![None; self.streams.len()]; self.streams.len()];
        let mut by_turn: Vec<Clock> = Vec::with_capacity(2 * count);
        // What the dispatching thread has seen end.
        let mut ended = vec![None; self.streams.len()];
        for turn in 0..2 * count {
            if turn == count {
                let renewed =
                    self.storage.iter().enumerate().filter(|(_, tensor)| tensor.kind != Kind::Persistent);
                renewed.for_each(|(slot, _)| hazards.forget(slot));
            }
            let (task, step_start) = (&self.tasks[turn % count], turn - turn % count);
            let mut earlier = hazards.next(turn, task.reads.iter().copied(), task.writes.iter().copied());
            earlier.extend(task.after.iter().map(|place| step_start + place));
            // A later turn may stand for an earlier one, and never the other way round.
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
                merge(&mut clock, &by_turn[other]);
            }
            if let Some(stream) = task.stream {
                clock[stream] = Some(turn);
                by_stream[stream].clone_from(&clock);
            }
            if task.is_synchronous {
                ended.clone_from(&clock);
            }
            by_turn.push(clock);
            if turn >= count {
                waits.iter().for_each(|&place| self.tasks[place].is_awaited = true);
                let task = &mut self.tasks[turn - count];
                (task.waits, task.joins) = (waits, joins);
            }
        }
    }
}

fn merge(clock: &mut Clock, other: &Clock) {
    clock.iter_mut().zip(other).for_each(|(known, &other)| *known = other.max(*known));
}
