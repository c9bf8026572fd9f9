//! Building a packing from the bottom up.

use super::waiting::{Rank, Span, Waiting};
use crate::pack::meter::Meter;
use crate::pack::problem::{Item, Problem};

const STEPS_PER_ITEM: u64 = 250;
const STEPS_PER_VISIT: u64 = 9;

/// A flat stretch of the skyline, from its start to that of the next.
#[derive(Clone, Copy)]
struct Level {
    height: u64,
    previous: usize,
    next: usize,
}

/// The outline of what is placed, over time that is bent into a circle. A *valley* is a level between two
/// higher ones. It gets the first item that lies inside it, or else is raised to the lower of the two.
///
/// Items count as solid blocks that may go anywhere, but for their alignment and their longest absence.
pub(in crate::pack) struct Skyline<'a> {
    items: &'a [Item],
    spans: Vec<Span>,
    /// The items of this pass, by rank.
    order: Vec<usize>,
    waiting: Waiting,
    /// A ring, indexed by the section where each starts.
    levels: Vec<Level>,
    current: usize,
}

impl<'a> Skyline<'a> {
    /// For passes over some of these items, each of which has a piece.
    pub fn new(problem: &'a Problem, members: &[usize]) -> Self {
        let sections = problem.loads.len();
        let spans: Vec<_> = problem.items.iter().map(|item| span_of(item, sections)).collect();
        let levels = vec![Level { height: 0, previous: 0, next: 0 }; sections.max(1)];
        let waiting = Waiting::new(&spans, members);
        Self { items: &problem.items, spans, order: Vec::new(), waiting, levels, current: 0 }
    }

    /// Whether the item is the solid block that a skyline takes it for.
    pub fn is_exact_for(item: &Item, problem: &Problem) -> bool {
        let Span { start, end } = span_of(item, problem.loads.len());
        let solid = item.pieces.iter().filter(|piece| piece.size() == item.size);
        item.fixed.is_none() && solid.map(|piece| piece.sections.len()).sum::<usize>() == end - start
    }

    /// Starts a pass that stacks these items, highest priority first, on a flat floor.
    pub fn restart(&mut self, order: Vec<usize>, floor: u64) {
        self.waiting.refill(&order);
        self.order = order;
        self.levels[0] = Level { height: floor, previous: 0, next: 0 };
        self.current = 0;
    }

    /// Places items while the meter allows, and returns whether it has placed them all.
    pub fn run(&mut self, offsets: &mut [u64], meter: &mut Meter) -> bool {
        while let Some(first) = self.waiting.first() {
            let mut visits = 0;
            let rank = self.find_next(first, &mut visits);
            offsets[self.order[rank]] = self.place(rank);
            if !meter.spend(STEPS_PER_ITEM + STEPS_PER_VISIT * visits) {
                break;
            }
        }
        self.waiting.first().is_none()
    }

    /// Moves to a valley that some item lies inside, and returns the first such item.
    fn find_next(&mut self, first: Rank, visits: &mut u64) -> Rank {
        let sections = self.levels.len();
        loop {
            let wall = self.descend();
            let (start, end) = (self.current, self.levels[self.current].next);
            if start == end {
                // A flat ring has no ends, so it may as well start where the item does.
                let (height, start) = (self.levels[start].height, self.spans[self.order[first]].start);
                self.levels[start] = Level { height, previous: start, next: start };
                self.current = start;
                return first;
            }
            let valley = Span { start, end: if start < end { end } else { end + sections } };
            let wrapped = (end < start).then_some(Span { start: 0, end });
            match self.waiting.first_inside([valley].into_iter().chain(wrapped), visits) {
                Some(rank) => return rank,
                None => self.raise(wall),
            }
        }
    }

    /// Puts an item on the current level, and returns its offset.
    fn place(&mut self, rank: Rank) -> u64 {
        self.waiting.remove(rank);
        let (item, span) = (&self.items[self.order[rank]], self.spans[self.order[rank]]);
        let offset = self.levels[self.current].height.next_multiple_of(item.alignment);
        self.split(span.start);
        let covered = self.current;
        self.split(span.end % self.levels.len());
        self.current = covered;
        self.raise(offset + item.size);
        offset
    }

    /// Walks down to a valley, and returns the height of its lower wall.
    fn descend(&mut self) -> u64 {
        loop {
            let Level { height, previous, next } = self.levels[self.current];
            let lower =
                if self.levels[previous].height <= self.levels[next].height { previous } else { next };
            if self.levels[lower].height >= height {
                return self.levels[lower].height;
            }
            self.current = lower;
        }
    }

    /// Cuts the current level, and moves to the part that starts at this section.
    fn split(&mut self, section: usize) {
        let Level { height, next, .. } = self.levels[self.current];
        if section != self.current && section != next {
            self.levels[section].height = height;
            self.link(self.current, section);
            self.link(section, next);
        }
        self.current = section;
    }

    /// Raises the current level, and joins it to neighbours that have the same height.
    fn raise(&mut self, height: u64) {
        self.levels[self.current].height = height;
        let next = self.levels[self.current].next;
        if self.levels[next].height == height {
            self.link(self.current, self.levels[next].next);
        }
        let Level { previous, next, .. } = self.levels[self.current];
        if self.levels[previous].height == height {
            self.link(previous, next);
            self.current = previous;
        }
    }

    fn link(&mut self, left: usize, right: usize) {
        self.levels[left].next = right;
        self.levels[right].previous = left;
    }
}

/// The shortest span that covers an item's pieces.
fn span_of(item: &Item, sections: usize) -> Span {
    let [first, .., last] = &item.pieces[..] else {
        let only = item.pieces.first().map_or(0..0, |piece| piece.sections.clone());
        return Span { start: only.start, end: only.end };
    };
    (item.pieces.windows(2))
        .map(|pair| Span { start: pair[1].sections.start, end: pair[0].sections.end + sections })
        .fold(Span { start: first.sections.start, end: last.sections.end }, |shortest, span| {
            if span.end - span.start < shortest.end - shortest.start { span } else { shortest }
        })
}
