//! Seeded instances.

use std::ops::Range;

use fastrand::Rng;

use crate::judge::{Spec, collision};

/// Buffers with nothing but a lifetime and a size, neither of them empty.
pub fn plain(rng: &mut Rng, count: usize, moments: i64, largest: u64) -> Vec<Spec> {
    let spec = |_| {
        let start = rng.i64(0..moments);
        Spec::new(start..rng.i64(start + 1..=moments), rng.u64(1..=largest))
    };
    (0..count).map(spec).collect()
}

/// Buffers that use all that can be said about one. Their fixed offsets may collide.
pub fn unchecked(rng: &mut Rng, count: usize, moments: i64, largest: u64) -> Vec<Spec> {
    let mut specs = plain(rng, count, moments, largest);
    for spec in &mut specs {
        match rng.u8(..24) {
            0 => spec.size = 0,
            1 => spec.life.end = spec.life.start,
            _ => {}
        }
        if rng.u8(..3) == 0 {
            spec.alignment = rng.u64(2..=4);
        }
        spec.fixed = (rng.u8(..6) == 0).then(|| rng.u64(..2 * largest).next_multiple_of(spec.alignment));
        spec.hint = (rng.u8(..4) == 0).then(|| rng.u64(..3 * largest));
        let mut rest = spec.life.clone();
        while rng.u8(..3) == 0 {
            let time = part_of(rng, rest.clone());
            let bytes = if rng.bool() { 0..0 } else { part_of(rng, 0..spec.size as i64) };
            rest.start = time.end;
            spec.gaps.push((time, bytes.start as u64..bytes.end as u64));
        }
        rng.shuffle(&mut spec.gaps);
    }
    specs
}

/// As [`unchecked`], but with a packing.
pub fn varied(rng: &mut Rng, count: usize, moments: i64, largest: u64) -> Vec<Spec> {
    let mut specs = unchecked(rng, count, moments, largest);
    for last in 0..count {
        if specs[last].fixed.is_some() && collision(&specs[..=last], |at| specs[at].fixed).is_some() {
            specs[last].fixed = None;
        }
    }
    specs
}

fn part_of(rng: &mut Rng, whole: Range<i64>) -> Range<i64> {
    let [a, b] = [(); 2].map(|()| rng.i64(whole.start..=whole.end));
    a.min(b)..a.max(b)
}

/// The same load at every moment. Some of these have no packing that low, though all of them are plain.
pub fn always_full(rng: &mut Rng, moments: i64, load: u64) -> Vec<Spec> {
    let mut specs: Vec<Spec> = Vec::new();
    for moment in 0..moments {
        let mut free = load - crate::judge::load(&specs, moment);
        while free > 0 {
            let size = rng.u64(1..=free).max(rng.u64(1..=free)).min(load / 2);
            specs.push(Spec::new(moment..moments.min(moment + rng.i64(1..=4)), size));
            free -= size;
        }
    }
    specs
}

/// The pieces of a rectangle, in no order, so that a packing of exactly `height` exists.
pub fn cut_rectangle(rng: &mut Rng, count: usize, moments: i64, height: u64) -> Vec<Spec> {
    let mut specs = vec![Spec::new(0..moments, height)];
    while specs.len() < count {
        let at = rng.usize(..specs.len());
        let Spec { life, size, .. } = specs[at].clone();
        let halves = if rng.bool() && size > 1 {
            let below = rng.u64(1..size);
            [Spec::new(life.clone(), below), Spec::new(life, size - below)]
        } else if life.end - life.start > 1 {
            let moment = rng.i64(life.start + 1..life.end);
            [Spec::new(life.start..moment, size), Spec::new(moment..life.end, size)]
        } else {
            continue;
        };
        specs.splice(at..=at, halves);
    }
    rng.shuffle(&mut specs);
    specs
}
