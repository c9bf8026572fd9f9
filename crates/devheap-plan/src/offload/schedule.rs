//! Decides when each copy is queued, by rehearsing the placed stays.
//!
//! A slot is the stretch of the host's program before an op, and has that op's number.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem::take;

use super::Kind;
use super::owners::Owners;
use super::pace::STEPS;
use super::problem::Problem;
use super::stay::Stay;

/// A place in the host's program. Slots are counted from the start of the step before the stay's own.
#[derive(Clone, Copy, Default)]
pub(super) struct Moment {
    pub slot: usize,
    /// Seconds since the op before the slot ended, which orders the slot's copies.
    pub delay: f64,
}

/// When a stay gets its bytes, and when it is written back.
#[derive(Clone, Copy, Default)]
pub(super) struct Moves {
    pub arrival: Moment,
    pub download: Option<Moment>,
}

/// Times the moves of `stays`, which are sorted by first op and are not permanent.
pub(super) fn schedule(problem: &Problem, stays: &[Stay]) -> Vec<Moves> {
    let mut rehearsal = Rehearsal::new(problem, stays);
    rehearsal.play();
    (stays.len()..2 * stays.len()).map(|visit| rehearsal.steady_moves(visit)).collect()
}

/// A stay in one of the rehearsed steps.
struct Visit<'a> {
    stay: &'a Stay,
    /// The first op of that step.
    base: usize,
    downloads: bool,
    /// The visits that take over its bytes, and its tensor's next one.
    heirs: Vec<usize>,
    /// How many things must happen before it may have its bytes.
    waits: usize,
    moves: Moves,
}

impl Visit<'_> {
    fn first(&self) -> usize {
        self.base + self.stay.first
    }

    fn last(&self) -> usize {
        self.base + self.stay.last
    }

    /// The slot from which it would like to have its bytes.
    fn wanted(&self) -> usize {
        self.first().saturating_sub(self.stay.lead)
    }
}

/// Something that happens to a visit.
#[derive(Clone, Copy)]
enum Event {
    /// One of its waits is over.
    Unblocked(usize),
    /// Its last write has ended.
    Written(usize),
    /// Its last op or its download has ended.
    Released(usize),
}

/// One direction of the link, which takes the most urgent copy that is ready.
#[derive(Default)]
struct Link {
    /// Visits by deadline.
    ready: BinaryHeap<Reverse<(usize, usize)>>,
    /// When the current copy ends, and its visit.
    busy: Option<(f64, usize)>,
}

impl Link {
    fn start(&mut self, now: f64, seconds: impl Fn(usize) -> f64) -> Option<usize> {
        let Reverse((_, visit)) = self.busy.is_none().then(|| self.ready.pop())??;
        self.busy = Some((now + seconds(visit), visit));
        Some(visit)
    }

    fn finish(&mut self, now: f64) -> Option<usize> {
        self.busy.take_if(|(end, _)| *end <= now).map(|(_, visit)| visit)
    }
}

struct Rehearsal<'a> {
    problem: &'a Problem<'a>,
    visits: Vec<Visit<'a>>,
    /// What happens when each slot begins.
    events: Vec<Vec<Event>>,
    /// How many arrivals each op still waits for.
    missing: Vec<usize>,
    uploads: Link,
    downloads: Link,
}

impl<'a> Rehearsal<'a> {
    fn new(problem: &'a Problem, stays: &'a [Stay]) -> Self {
        let ops = problem.ops();
        let mut visits: Vec<Visit> = Vec::with_capacity(STEPS * stays.len());
        let mut events = vec![Vec::new(); (STEPS + 1) * ops];
        let mut missing = vec![0; STEPS * ops];
        let mut owners = Owners::default();
        let mut previous = vec![None; problem.sizes.len()];
        for (base, stay) in (0..STEPS).flat_map(|step| stays.iter().map(move |stay| (step * ops, stay))) {
            let (index, write) = (visits.len(), problem.download_after(stay));
            let mut visit = Visit {
                stay,
                base,
                downloads: write.is_some(),
                heirs: Vec::new(),
                waits: 1,
                moves: Moves::default(),
            };
            let mut inherit = |former: usize| {
                visits[former].heirs.push(index);
                visit.waits += 1 + usize::from(visits[former].downloads);
            };
            owners.replace(problem.bytes(stay), index, &mut inherit);
            let before = previous[stay.tensor].replace(index).inspect(|&former| inherit(former));
            let earliest = match before {
                // A marked tensor stays away for at least one op, even if nobody wants its bytes.
                Some(former) if problem.is_marked(stay.tensor) => {
                    visit.wanted().max(visits[former].last() + 2).min(visit.first())
                }
                _ => 0,
            };
            let exists = if problem.kind(stay.tensor) == Kind::Persistent { 0 } else { base };
            events[earliest.max(exists)].push(Event::Unblocked(index));
            events[visit.last() + 1].push(Event::Released(index));
            if let Some(write) = write {
                events[base + write + 1].push(Event::Written(index));
            }
            missing[visit.first()] += 1;
            visits.push(visit);
        }
        Self { problem, visits, events, missing, uploads: Link::default(), downloads: Link::default() }
    }

    fn play(&mut self) {
        let problem = self.problem;
        let (mut now, mut slot, mut slot_began, mut op_end) = (0.0, 0, 0.0, None);
        loop {
            take(&mut self.events[slot]).into_iter().for_each(|event| self.handle(event));
            let (moment, visits) = (Moment { slot, delay: now - slot_began }, &mut self.visits);
            if let Some(visit) = self.uploads.start(now, |it| problem.upload_seconds(visits[it].stay.tensor))
            {
                visits[visit].moves.arrival = moment;
            }
            if let Some(visit) =
                self.downloads.start(now, |it| problem.download_seconds(visits[it].stay.tensor))
            {
                visits[visit].moves.download = Some(moment);
            }
            if op_end.is_none() && self.missing.get(slot) == Some(&0) {
                op_end = Some(now + problem.op_seconds(slot));
            }

            let copy_ends =
                [self.uploads.busy, self.downloads.busy].into_iter().flatten().map(|(end, _)| end);
            let Some(next) = copy_ends.chain(op_end).reduce(f64::min) else { return };
            now = next;
            if let Some(visit) = self.uploads.finish(now) {
                self.missing[visits[visit].first()] -= 1;
            }
            if let Some(visit) = self.downloads.finish(now) {
                self.handle(Event::Released(visit));
            }
            if op_end.take_if(|end| *end <= now).is_some() {
                (slot, slot_began) = (slot + 1, now);
            }
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Unblocked(index) => {
                let visit = &mut self.visits[index];
                visit.waits -= 1;
                if visit.waits == 0 && self.problem.begins_with_upload(visit.stay) {
                    self.uploads.ready.push(Reverse((visit.first(), index)));
                } else if visit.waits == 0 {
                    visit.moves.arrival.slot = visit.first();
                    self.missing[visit.first()] -= 1;
                }
            }
            Event::Written(index) => {
                let deadline = self.visits[index].heirs.iter().map(|&heir| self.visits[heir].wanted()).min();
                self.downloads.ready.push(Reverse((deadline.unwrap_or(usize::MAX), index)));
            }
            Event::Released(index) => {
                for heir in 0..self.visits[index].heirs.len() {
                    self.handle(Event::Unblocked(self.visits[index].heirs[heir]));
                }
            }
        }
    }

    /// The moves of a visit in the middle step. Every step will repeat that one, so a download must
    /// precede its heirs' arrivals as they were timed there, and its tensor's death.
    fn steady_moves(&self, index: usize) -> Moves {
        let (problem, ops, stays) = (self.problem, self.problem.ops(), self.visits.len() / STEPS);
        let (visit, tensor) = (&self.visits[index], self.visits[index].stay.tensor);
        let deadline = |&heir: &usize| {
            let twin = &self.visits[stays + heir % stays];
            let ops_away = usize::from(twin.stay.tensor == tensor && problem.is_marked(tensor));
            twin.moves.arrival.slot + self.visits[heir].base - ops - ops_away
        };
        let life = problem.whole_life(tensor).filter(|life| !problem.is_permanent(life));
        let deadlines = visit.heirs.iter().map(deadline).chain(life.map(|life| ops + life.last));
        let slot = deadlines.min().unwrap_or(0).max(visit.last() + 1);
        let in_time =
            |moment: Moment| if moment.slot > slot { Moment { slot, delay: f64::INFINITY } } else { moment };
        Moves { download: visit.moves.download.map(in_time), ..visit.moves }
    }
}
