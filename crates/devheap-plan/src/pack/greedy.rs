//! The first answer, in about linear time: one pass from the bottom up, largest area first.

use std::cmp::Reverse;

use super::large::{FirstFit, Skyline};
use super::meter::Meter;
use super::problem::{Item, Problem};

/// First fit takes quadratic time on some shapes, so it gives up after this many steps for each piece.
const STEPS_PER_PIECE: u64 = 4500;

/// Up to here, quadratic time goes unnoticed.
const FREE_STEPS: u64 = 100_000_000;

pub(super) fn largest_first(problem: &Problem, stop: &dyn Fn() -> bool) -> Vec<u64> {
    let items = &problem.items;
    if items.iter().all(|item| item.hint.is_none() && Skyline::is_exact_for(item, problem)) {
        return stacked(problem, &vec![None; items.len()]).1;
    }
    let mut fit = FirstFit::new(problem);
    let presets = place_preset(problem, &mut fit);
    let (mut loose, stacked) = stacked(problem, &presets);
    loose.sort_by_key(|&at| stacked[at]);
    fit.enqueue(loose);
    let pieces: usize = items.iter().map(|item| item.pieces.len()).sum();
    let mut meter = Meter::new(FREE_STEPS + STEPS_PER_PIECE * pieces as u64, stop);
    // Taken from the bottom up, an item can only move down. So the offsets stay valid even if the meter runs out
    // halfway.
    let mut offsets = stacked;
    fit.run(&mut offsets, &mut meter);
    offsets
}

/// Places the items that are fixed, and those whose hints are free.
fn place_preset(problem: &Problem, fit: &mut FirstFit) -> Vec<Option<u64>> {
    let items = &problem.items;
    // A hint above this could only overflow.
    let all_sizes: u64 = items.iter().map(|item| item.size).sum();
    let requested = |item: &Item| item.fixed.or(item.hint.filter(|&hint| hint < all_sizes));
    let mut requests: Vec<_> = (items.iter().enumerate())
        .filter_map(|(at, item)| Some((item.fixed.is_none(), requested(item)?, at)))
        .collect();
    requests.sort_unstable();
    let mut presets = vec![None; items.len()];
    for (is_hint, offset, at) in requests {
        if !is_hint || fit.is_free(&items[at], offset) {
            fit.insert(&items[at], offset);
            presets[at] = Some(offset);
        }
    }
    presets
}

/// The items without a preset offset, and offsets that put them above all the others.
fn stacked(problem: &Problem, presets: &[Option<u64>]) -> (Vec<usize>, Vec<u64>) {
    let items = &problem.items;
    let floor = items.iter().zip(presets).filter_map(|(item, &preset)| Some(preset? + item.size)).max();
    let mut loose: Vec<_> =
        (0..items.len()).filter(|&at| presets[at].is_none() && !items[at].pieces.is_empty()).collect();
    loose.sort_by_cached_key(|&at| {
        let pieces = &items[at].pieces;
        let area: u128 = pieces.iter().map(|it| it.sections.len() as u128 * u128::from(it.size())).sum();
        (Reverse(area), Reverse(items[at].size), pieces[0].sections.start)
    });
    let mut offsets: Vec<_> = presets.iter().map(|preset| preset.unwrap_or(0)).collect();
    let mut skyline = Skyline::new(problem, &loose);
    skyline.restart(loose.clone(), floor.unwrap_or(0));
    skyline.run(&mut offsets, &mut Meter::new(u64::MAX, &|| false));
    (loose, offsets)
}
