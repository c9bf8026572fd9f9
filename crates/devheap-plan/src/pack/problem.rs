//! The buffers in the form that the searches work on: time is cut into *sections*, in each of which nothing starts or ends.

use std::collections::BTreeMap;
use std::ops::Range;

use super::buffer::Holding;
use super::{Buffer, Fault, InvalidProblem};

/// No offset or sum of sizes passes this, so the searches can add any two.
const MAX_HEIGHT: u64 = i64::MAX as u64;

/// Buffers that are known to have a packing.
#[derive(Clone, Debug)]
pub struct Problem {
    /// In the caller's order.
    pub(super) items: Vec<Item>,
    /// The bytes held in each section.
    pub(super) loads: Vec<u64>,
    /// When each section starts.
    times: Vec<i64>,
}

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub size: u64,
    pub alignment: u64,
    pub fixed: Option<u64>,
    pub hint: Option<u64>,
    /// In order of time. Most items have one, with all their bytes, and one that never holds a byte has none.
    pub pieces: Vec<Piece>,
}

/// The bytes of itself that an item holds in some sections. Neither range is empty.
#[derive(Clone, Debug)]
pub(super) struct Piece {
    pub sections: Range<usize>,
    pub bytes: Range<u64>,
}

impl Piece {
    pub fn size(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// Its bytes when its item is at this offset.
    pub fn at(&self, offset: u64) -> Range<u64> {
        offset + self.bytes.start..offset + self.bytes.end
    }
}

impl Problem {
    /// Checks the buffers. An error names the first that is wrong.
    pub fn new(buffers: Vec<Buffer>) -> Result<Self, InvalidProblem> {
        let holdings = holdings_of(&buffers)?;
        let mut times: Vec<_> =
            holdings.iter().flatten().flat_map(|it| [it.time.start, it.time.end]).collect();
        times.sort_unstable();
        times.dedup();
        let section = |time| times.partition_point(|&earlier| earlier < time);
        let piece =
            |Holding { time, bytes }| Piece { sections: section(time.start)..section(time.end), bytes };
        let items: Vec<_> = (buffers.into_iter().zip(holdings))
            .map(|(Buffer { size, alignment, fixed, hint, .. }, holdings)| Item {
                size,
                alignment,
                fixed,
                hint,
                pieces: holdings.into_iter().map(piece).collect(),
            })
            .collect();
        ensure_fixed_items_are_apart(&items)?;
        Ok(Self { loads: loads_of(&items, times.len().saturating_sub(1)), items, times })
    }

    /// The most bytes that are held at once.
    pub fn peak_live_bytes(&self) -> u64 {
        self.loads.iter().copied().max().unwrap_or(0)
    }

    /// The first moment at which the most bytes are live, unless no byte is ever held.
    pub fn peak_time(&self) -> Option<i64> {
        let peak = self.peak_live_bytes();
        self.loads.iter().position(|&load| load == peak).map(|section| self.times[section])
    }

    /// No packing is lower: the peak live bytes, or the top of a buffer that is fixed or larger than that.
    pub fn lower_bound(&self) -> u64 {
        self.items
            .iter()
            .map(|item| item.fixed.unwrap_or(0) + item.size)
            .fold(self.peak_live_bytes(), u64::max)
    }

    pub(super) fn height_of(&self, offsets: &[u64]) -> u64 {
        self.items.iter().zip(offsets).map(|(item, offset)| offset + item.size).max().unwrap_or(0)
    }
}

fn holdings_of(buffers: &[Buffer]) -> Result<Vec<Vec<Holding>>, InvalidProblem> {
    let (mut stacked, mut highest_fixed) = (0u128, 0);
    let mut checked = |buffer: &Buffer| {
        let holdings = buffer.holdings()?;
        stacked += u128::from(buffer.size) + u128::from(buffer.alignment - 1);
        highest_fixed = buffer.fixed.unwrap_or(0).max(highest_fixed);
        if stacked + u128::from(highest_fixed) > MAX_HEIGHT.into() {
            Err(Fault::Overflow)
        } else {
            Ok(holdings)
        }
    };
    (buffers.iter().enumerate())
        .map(|(at, buffer)| checked(buffer).map_err(|fault| InvalidProblem { buffer: at, fault }))
        .collect()
}

fn loads_of(items: &[Item], sections: usize) -> Vec<u64> {
    let mut changes = vec![0i64; sections + 1];
    for piece in items.iter().flat_map(|item| &item.pieces) {
        changes[piece.sections.start] += piece.size() as i64;
        changes[piece.sections.end] -= piece.size() as i64;
    }
    let mut load = 0;
    (changes[..sections].iter())
        .map(|change| {
            load += change;
            load as u64
        })
        .collect()
}

fn ensure_fixed_items_are_apart(items: &[Item]) -> Result<(), InvalidProblem> {
    let mut events = Vec::new();
    for (at, item, offset) in items.iter().enumerate().filter_map(|(at, item)| Some((at, item, item.fixed?)))
    {
        for piece in &item.pieces {
            let Range { start, end } = piece.at(offset);
            events.extend([
                (piece.sections.end, false, at, start, end),
                (piece.sections.start, true, at, start, end),
            ]);
        }
    }
    events.sort_unstable();
    let mut held = BTreeMap::new();
    for (_, is_start, at, start, end) in events {
        if !is_start {
            held.remove(&start);
        } else if let Some((_, &(_, other))) =
            held.range(..end).next_back().filter(|(_, (top, _))| start < *top)
        {
            return Err(InvalidProblem { buffer: at.max(other), fault: Fault::Collides(at.min(other)) });
        } else {
            held.insert(start, (end, at));
        }
    }
    Ok(())
}
