//! Ranges of addresses that do not overlap, each with a value.

use std::collections::BTreeMap;
use std::ops::Range;

/// Expandable segments are mapped and unmapped in different pieces, so a change may cut or span earlier ranges.
#[derive(Clone)]
pub(super) struct Ranges<T> {
    /// By its start, each range's end and value.
    by_start: BTreeMap<u64, (u64, T)>,
}

impl<T: Copy> Ranges<T> {
    pub(super) fn new() -> Self {
        Self { by_start: BTreeMap::new() }
    }

    /// Replaces whatever was at those addresses.
    pub(super) fn insert(&mut self, range: Range<u64>, value: T) {
        self.remove(range.clone());
        if !range.is_empty() {
            self.by_start.insert(range.start, (range.end, value));
        }
    }

    /// Cuts those addresses out, and returns the value at the lowest of them that had one.
    pub(super) fn remove(&mut self, range: Range<u64>) -> Option<T> {
        let mut lowest = None;
        while let Some((found, value)) = self.last_in(range.clone()) {
            self.by_start.remove(&found.start);
            let rest = [found.start..range.start, range.end..found.end];
            for part in rest.into_iter().filter(|part| !part.is_empty()) {
                self.by_start.insert(part.start, (part.end, value));
            }
            lowest = Some(value);
        }
        lowest
    }

    /// The range that holds the address.
    pub(super) fn at(&self, address: u64) -> Option<(Range<u64>, T)> {
        self.last_in(address..address.saturating_add(1))
    }

    /// The highest range that shares an address with this one.
    pub(super) fn last_in(&self, range: Range<u64>) -> Option<(Range<u64>, T)> {
        let (&start, &(end, value)) = self.by_start.range(..range.end).next_back()?;
        (end > range.start && !range.is_empty()).then_some((start..end, value))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Range<u64>, T)> {
        self.by_start.iter().map(|(&start, &(end, value))| (start..end, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_cuts_the_ranges_at_its_ends_and_drops_those_between() {
        let mut ranges = Ranges::new();
        [(0..10, 'a'), (10..20, 'b'), (25..40, 'c')].into_iter().for_each(|(at, it)| ranges.insert(at, it));
        assert_eq!(ranges.remove(5..30), Some('a'));
        ranges.insert(32..34, 'd');
        assert_eq!(Vec::from_iter(ranges.iter()), [(0..5, 'a'), (30..32, 'c'), (32..34, 'd'), (34..40, 'c')]);
        assert_eq!((ranges.at(4), ranges.at(5), ranges.remove(3..3)), (Some((0..5, 'a')), None, None));
    }
}
