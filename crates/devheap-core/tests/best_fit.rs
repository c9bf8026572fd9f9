//! Best fit: exact offsets on small cases, and random operations against a shadow map of ranges.

use std::collections::BTreeMap;

use devheap_core::{BestFit, Block, Class, Extent, FitError, RangeId, Tag};
use fastrand::Rng;

fn class(number: u16) -> Class {
    Class::new(number).unwrap()
}

fn extent(fit: &BestFit, block: &Block) -> Extent {
    fit.extent(block.id()).filter(|extent| extent.offset == block.offset()).unwrap()
}

fn with_range(size: u64) -> BestFit {
    let mut fit = BestFit::new();
    fit.add_range(0, size).unwrap();
    fit
}

#[test]
fn the_smallest_hole_wins_even_inside_one_bin() {
    let mut fit = with_range(1 << 40);
    let sizes = [1_000_900, 1_000_100, 1_000_500, 1_000_300];
    let blocks = sizes.map(|size| (fit.allocate(size).unwrap(), fit.allocate(1).unwrap()).0);
    let offsets = blocks.each_ref().map(Block::offset);
    blocks.into_iter().for_each(|block| fit.free(block).unwrap());
    assert_eq!(fit.allocate(1_000_301).unwrap().offset(), offsets[2]);
    assert_eq!(fit.allocate(1_000_300).unwrap().offset(), offsets[3]);
}

#[test]
fn a_free_merges_with_both_neighbours() {
    let mut fit = with_range(30);
    let [a, b, c] = [10; 3].map(|size| fit.allocate(size).unwrap());
    fit.free(a).unwrap();
    fit.free(c).unwrap();
    assert_eq!(fit.allocate(11), Err(FitError::NoHole { size: 11, largest_hole: 10 }));
    fit.free(b).unwrap();
    assert_eq!((fit.used_bytes(), fit.peak_bytes()), (0, 30));
    assert_eq!(fit.allocate(30).unwrap().offset(), 0);
}

#[test]
fn ranges_never_merge_and_leave_only_when_empty() {
    let mut fit = BestFit::new();
    let (low, high) = (fit.add_range(0, 10).unwrap(), fit.add_range(10, 12).unwrap());
    assert!(fit.allocate(13).is_err());
    let block = fit.allocate(11).unwrap();
    assert_eq!((extent(&fit, &block).range, block.offset()), (high, 10));
    assert_eq!(fit.remove_range(high), Err(FitError::NotFree));
    fit.remove_range(low).unwrap();
    assert_eq!(fit.remove_range(low), Err(FitError::Unknown));
    fit.free(block).unwrap();
    fit.remove_range(high).unwrap();
    assert_eq!(fit.total_bytes(), 0);
}

#[test]
fn the_pieces_of_a_group_are_adjacent_aligned_and_freed_one_by_one() {
    let mut fit = with_range(1000);
    let _first = fit.allocate(1).unwrap();
    let mut pieces = fit.allocate_group(&[10, 64, 65], 64).unwrap();
    assert_eq!(
        pieces.iter().map(|p| (p.offset(), extent(&fit, p).size)).collect::<Vec<_>>(),
        [(64, 64), (128, 64), (192, 128)]
    );
    fit.free(pieces.remove(1)).unwrap();
    assert_eq!(fit.allocate(64).unwrap().offset(), 128);
    assert_eq!(fit.allocate_group(&[], 64), Ok(Vec::new()));
}

#[test]
fn one_aligned_hole_is_found_among_many_misaligned_ones() {
    let mut fit = BestFit::new();
    for start in [1; 100].into_iter().chain([256]).chain([1; 100]) {
        fit.add_range(start, 256).unwrap();
    }
    assert_eq!(fit.allocate_aligned(256, 256).unwrap().offset(), 256);
}

#[test]
fn a_hole_that_can_grow_is_used_last() {
    let (classes, growth) = ([class(0); 2], class(1));
    let mut fit = with_range(100);
    let [first, _kept, last, beyond] = [30, 1, 20, 49].map(|size| fit.allocate(size).unwrap());
    fit.free_as(beyond, Tag { class: growth, stamp: 0 }).unwrap();
    fit.free(first).unwrap();
    fit.free(last).unwrap();
    assert_eq!([20, 20].map(|size| fit.allocate_from(classes, growth, size).unwrap().offset()), [0, 31]);
}

#[test]
fn a_free_can_absorb_another_class_and_what_lies_behind_it() {
    let tag = |number, stamp| Tag { class: class(number), stamp };
    let mut fit = with_range(50);
    let [a, b, c, d, e] = [10; 5].map(|size| fit.allocate(size).unwrap());
    for (block, tag) in [(a, tag(2, 9)), (b, tag(1, 0)), (d, tag(1, 0)), (e, tag(3, 0))] {
        fit.free_as(block, tag).unwrap();
    }
    fit.free_absorbing(c, tag(2, 5), class(1), 10).unwrap();
    let hole = fit.largest_hole(class(2)).unwrap();
    assert_eq!((hole.offset, hole.size, hole.stamp, fit.check()), (0, 40, 9, Ok(())));
}

#[test]
fn a_block_takes_in_only_the_one_right_after_it() {
    let mut fit = with_range(30);
    let [a, b, c] = [10; 3].map(|size| fit.allocate(size).unwrap());
    assert_eq!(fit.join(&a, c), Err(FitError::Unknown));
    fit.join(&a, b).unwrap();
    assert_eq!((extent(&fit, &a).size, fit.check()), (20, Ok(())));
}

#[test]
fn offsets_reach_the_end_of_64_bits() {
    let mut fit = with_range(u64::MAX);
    let low = fit.allocate(u64::MAX - 1).unwrap();
    assert!(fit.allocate_aligned(1, 1 << 63).is_err());
    assert_eq!(fit.allocate(1).unwrap().offset(), u64::MAX - 1);
    fit.free(low).unwrap();
    assert_eq!(fit.check(), Ok(()));
}

#[test]
fn bad_requests_are_errors_and_change_nothing() {
    let mut fit = with_range(100);
    assert_eq!(fit.allocate(0), Err(FitError::Empty));
    assert_eq!(fit.allocate_aligned(0, 1), Err(FitError::Empty));
    assert_eq!(fit.allocate_aligned(1, 0), Err(FitError::Alignment(0)));
    assert_eq!(fit.allocate_aligned(1, 3), Err(FitError::Alignment(3)));
    assert!(matches!(fit.allocate_aligned(u64::MAX, 256), Err(FitError::NoHole { .. })));
    assert_eq!(fit.allocate_group(&[u64::MAX, 1], 1), Err(FitError::Overflow));
    assert_eq!(fit.allocate_group(&[1, 0], 1), Err(FitError::Empty));
    assert_eq!(fit.add_range(u64::MAX, 1), Err(FitError::Overflow));
    assert_eq!(fit.add_range(0, u64::MAX), Err(FitError::Overflow));
    assert_eq!(fit.free(with_range(50).allocate(50).unwrap()), Err(FitError::Unknown));
    assert_eq!((fit.used_bytes(), fit.total_bytes(), fit.check()), (0, 100, Ok(())));
}

/// Every hole, kept the slow and obvious way.
#[derive(Default)]
struct Shadow(BTreeMap<(RangeId, u64), (u64, Tag)>);

impl Shadow {
    fn give(&mut self, range: RangeId, mut start: u64, mut end: u64, mut tag: Tag) {
        self.0.retain(|&(r, s), &mut (e, t)| {
            let merges = r == range && t.class == tag.class && (e == start || s == end);
            if merges {
                (start, end, tag.stamp) = (start.min(s), end.max(e), tag.stamp.max(t.stamp));
            }
            !merges
        });
        self.0.insert((range, start), (end, tag));
    }

    /// Returns the size of the last hole that the block came from.
    fn take(&mut self, block: Extent) -> u64 {
        let (mut at, end, mut hole_size) = (block.offset, block.end(), 0);
        while at < end {
            let (&(range, s), &(e, tag)) = self.0.range(..=(block.range, at)).next_back().unwrap();
            assert!(range == block.range && at < e, "{block:?} overlaps another block");
            self.0.remove(&(range, s));
            let rests = [(s, at), (end, e)].into_iter().filter(|(s, e)| s < e);
            self.0.extend(rests.map(|(s, e)| ((range, s), (e, tag))));
            (at, hole_size) = (e, e - s);
        }
        hole_size
    }

    fn best(&self, classes: &[Class], size: u64, alignment: u64) -> Option<u64> {
        let holes = self.0.iter().filter(|&(&(_, start), &(end, tag))| {
            classes.contains(&tag.class) && start.next_multiple_of(alignment) + size <= end
        });
        holes.map(|(&(_, start), &(end, _))| end - start).min()
    }

    fn assert_matches(&self, fit: &BestFit) {
        let holes = fit
            .extents()
            .filter_map(|e| Some(((e.range, e.offset), (e.end(), Tag { class: e.class?, stamp: e.stamp }))));
        assert_eq!(holes.collect::<BTreeMap<_, _>>(), self.0);
        assert_eq!(fit.check(), Ok(()));
    }
}

fn random_operations(seed: u64, size: impl Fn(&mut Rng) -> u64) {
    let rng = &mut Rng::with_seed(seed);
    let (mut fit, mut shadow) = (BestFit::new(), Shadow::default());
    let (mut blocks, mut ranges) = (Vec::<Block>::new(), Vec::new());
    for step in 0..1500 {
        let (size, tag) =
            (size(rng), Tag { class: class(rng.u16(0..5).saturating_sub(2)), stamp: rng.u64(..9) });
        match rng.u32(0..100) {
            0..2 => {
                let (start, size) = (rng.u64(..1000), size * rng.u64(1..60));
                let (range, _) = fit.add_range_as(start, size, tag).unwrap();
                shadow.give(range, start, start + size, tag);
                ranges.push(range);
            }
            2..42 => {
                let expected = shadow.best(&[class(0), tag.class], size, 1);
                let block = fit.allocate_from([class(0), tag.class], class(9), size);
                assert_eq!(
                    block.as_ref().map(|block| shadow.take(extent(&fit, block))),
                    expected,
                    "seed {seed}"
                );
                blocks.extend(block);
            }
            42..52 => {
                let alignment = 1 << rng.u32(0..12);
                let expected = shadow.best(&[class(0)], size, alignment);
                let block = fit.allocate_aligned(size, alignment).ok();
                assert!(block.iter().all(|block| block.offset() % alignment == 0));
                assert_eq!(
                    block.as_ref().map(|block| shadow.take(extent(&fit, block))),
                    expected,
                    "seed {seed}"
                );
                blocks.extend(block);
            }
            52..58 => {
                let Some(hole) = rng.choice(fit.holes(tag.class, 0).collect::<Vec<_>>()) else { continue };
                let block = fit.allocate_at(hole.id, hole.offset + rng.u64(..=hole.size), size, 0).ok();
                blocks.extend(block.inspect(|block| _ = shadow.take(extent(&fit, block))));
            }
            _ if !blocks.is_empty() => {
                let block = blocks.swap_remove(rng.usize(..blocks.len()));
                let freed = extent(&fit, &block);
                shadow.give(freed.range, freed.offset, freed.end(), tag);
                fit.free_as(block, tag).unwrap();
            }
            _ => {}
        }
        if step % 25 == 0 {
            shadow.assert_matches(&fit);
            assert_eq!(fit.used_bytes(), blocks.iter().map(|block| extent(&fit, block).size).sum::<u64>());
        }
    }
    blocks.into_iter().for_each(|block| fit.free(block).unwrap());
    for class in [class(1), class(2)] {
        while let Some(hole) = fit.largest_hole(class) {
            fit.retag(hole.id, Tag::default()).unwrap();
        }
    }
    ranges.into_iter().for_each(|range| fit.remove_range(range).unwrap());
    assert_eq!((fit.extents().count(), fit.check()), (0, Ok(())));
}

#[test]
fn random_operations_match_a_shadow_map() {
    for seed in 0..15 {
        random_operations(seed, |rng| rng.u64(1..40));
        random_operations(seed, |rng| 256 << rng.u32(0..3));
        random_operations(seed, |rng| (1 << 20) + rng.u64(..1 << 15));
        random_operations(seed, |rng| 1 + (rng.u64(..1 << 40) >> rng.u32(0..40)));
    }
}

#[test]
fn chosen_places_give_the_same_books_with_and_without_the_size_index() {
    let books = |toggles: bool| {
        let (mut rng, mut fit, mut live) = (Rng::with_seed(3), BestFit::new(), Vec::new());
        let (range, mut near) = fit.add_range_as(0, 1000, Tag::default()).unwrap();
        let mut history = Vec::new();
        for turn in 0..3000 {
            fit.set_indexed(!toggles || turn / 100 % 2 == 0);
            let (offset, size) = (rng.u64(..1000), rng.u64(1..40));
            let there = fit.extent_near(near, range, offset).unwrap();
            assert!((there.offset..there.end()).contains(&offset));
            let from = if fit.extent(near).is_some() { near } else { there.id };
            let block = fit.allocate_near(from, range, offset, size, [class(0), class(1)]);
            assert_eq!(
                block.is_some(),
                there.class.is_some_and(|it| it < class(2)) && offset + size <= there.end()
            );
            live.extend(block.inspect(|block| near = block.id()));
            if live.len() > 12 {
                let tag = Tag { class: class(rng.u16(..5) / 2), stamp: turn };
                fit.free_absorbing(live.swap_remove(rng.usize(..12)), tag, class(2), 50).unwrap();
            }
            fit.check().unwrap();
            let sizes = |class| fit.holes(class, 3).map(|hole| hole.size).collect::<Vec<_>>();
            let largest = fit.largest_hole(class(1)).map(|hole| hole.size);
            history.push((fit.classes().map(sizes).collect::<Vec<_>>(), largest, fit.used_bytes()));
        }
        history
    };
    assert!(books(true) == books(false));
}
