//! Recounts everything from the nodes, and compares.

use super::node::{NONE, State};
use super::{BestFit, RangeId};

/// A rule that [`BestFit::check`] found broken, which is a bug in this crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Inconsistency {
    /// The blocks and holes of a range leave a gap, overlap or are linked wrongly.
    #[error("{0:?} is not tiled by its blocks and holes")]
    Tiling(RangeId),
    /// Two holes of one class are neighbours.
    #[error("two holes meet at offset {1} of {0:?}")]
    Unmerged(RangeId, u64),
    /// A search by size would miss a hole, or find something else.
    #[error("the size index does not match the holes")]
    SizeIndex,
    /// A running total differs from the recount.
    #[error("{0} is wrong")]
    Total(&'static str),
}

impl BestFit {
    /// Recounts every range, block and hole, in linear time.
    pub fn check(&self) -> Result<(), Inconsistency> {
        let mut tiled = vec![0u64; self.ranges.bounds.len()];
        let (mut used, mut holes) = (0, 0);
        for link in self.nodes.in_use() {
            let (node, state) = (&self.nodes[link], self.nodes.state(link));
            let untiled = Inconsistency::Tiling(node.range);
            let bounds = self.ranges.bounds.get(node.range.index()).copied().flatten().ok_or(untiled)?;
            let (before, after) = (&self.nodes[node.before], &self.nodes[node.after]);
            let starts_right = match node.before {
                NONE => node.offset == bounds.start,
                _ => self.nodes.state(node.before) != State::SPARE && before.after == link,
            };
            let ends_right = match node.after {
                NONE => node.end() == bounds.start + bounds.size,
                _ => (after.before, after.range, after.offset) == (link, node.range, node.end()),
            };
            if node.size == 0 || !starts_right || !ends_right {
                return Err(untiled);
            }
            tiled[node.range.index()] += node.size;
            match state.class() {
                Some(_) if self.nodes.state(node.after) == state => {
                    return Err(Inconsistency::Unmerged(node.range, node.end()));
                }
                Some(_) => holes += 1,
                None => used += node.size,
            }
        }
        for ((range, bounds), &tiled) in (0..).zip(&self.ranges.bounds).zip(&tiled) {
            if bounds.map_or(0, |bounds| bounds.size) != tiled {
                return Err(Inconsistency::Tiling(RangeId(range)));
            }
        }
        self.check_indexes(holes)?;
        if tiled.iter().sum::<u64>() != self.ranges.total_size {
            return Err(Inconsistency::Total("the total size"));
        }
        if used != self.used || used > self.peak {
            return Err(Inconsistency::Total("the count of used bytes"));
        }
        Ok(())
    }

    /// Walking an index is done by searching it, so reaching every hole shows that searches find them.
    fn check_indexes(&self, mut unvisited: usize) -> Result<(), Inconsistency> {
        for class in self.classes() {
            let mut size = 0;
            for hole in self.holes(class, 0) {
                if hole.class != Some(class) || hole.size < size || unvisited == 0 {
                    return Err(Inconsistency::SizeIndex);
                }
                (size, unvisited) = (hole.size, unvisited - 1);
            }
        }
        if unvisited == 0 { Ok(()) } else { Err(Inconsistency::SizeIndex) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Class;

    /// A block, a hole, a block and a hole, with the first hole's link.
    fn sample() -> (BestFit, super::super::node::Link) {
        let mut fit = BestFit::new();
        fit.add_range(0, 1000).unwrap();
        let [_, middle, _] = [10, 20, 30].map(|size| fit.allocate(size).unwrap());
        let link = middle.id().link();
        fit.free(middle).unwrap();
        assert_eq!(fit.check(), Ok(()));
        (fit, link)
    }

    #[test]
    fn each_kind_of_damage_is_found() {
        let (mut fit, hole) = sample();
        fit.nodes[hole].size += 1;
        assert_eq!(fit.check(), Err(Inconsistency::Tiling(RangeId(0))));

        let (mut fit, hole) = sample();
        let next = fit.nodes[hole].after;
        fit.nodes[next].state = State::hole(Class::default());
        assert!(matches!(fit.check(), Err(Inconsistency::Unmerged(..))));

        let (mut fit, hole) = sample();
        fit.indexes.get_or_make(Class::default()).remove(&mut fit.nodes, hole);
        assert_eq!(fit.check(), Err(Inconsistency::SizeIndex));

        let (mut fit, _) = sample();
        fit.used -= 1;
        assert!(matches!(fit.check(), Err(Inconsistency::Total(_))));
    }
}
