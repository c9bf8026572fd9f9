//! A quick run of what the fuzzers do at length, from the same seeds.

use std::fs;
use std::path::Path;

use fastrand::Rng;

use crate::promises::{check_buffers, check_graph, check_history, check_timeline, check_trace};

const MUTANTS_OF_A_SEED: usize = 1000;

fn mutate(file: &mut Vec<u8>, rng: &mut Rng) {
    let at = rng.usize(..file.len());
    let span = at..file.len().min(at + rng.usize(1..40));
    match rng.u8(..6) {
        0 => file[at] = rng.u8(..),
        1 => file[at] = rng.choice(*b"\0\n\r\",;-.x029 \x1b\xff").unwrap(),
        2 => file[at] = file[rng.usize(..file.len())],
        3 => _ = file.splice(at..at, file[span].to_vec()),
        4 => _ = file.splice(span, [b'0']),
        _ => file.truncate(at + 1),
    }
}

fn try_mutants(format: &str, check: impl Fn(&[u8]) -> bool) {
    let (mut read, mut refused) = (0, 0);
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/seeds").join(format)).unwrap()
    {
        let path = entry.unwrap().path();
        let seed = fs::read(&path).unwrap();
        assert!(check(&seed), "{} is refused", path.display());
        let mut rng = Rng::with_seed(7);
        for _ in 0..MUTANTS_OF_A_SEED {
            let mut file = seed.clone();
            (0..rng.usize(1..4)).for_each(|_| mutate(&mut file, &mut rng));
            *(if check(&file) { &mut read } else { &mut refused }) += 1;
        }
    }
    assert!(read > 0 && refused > 0, "{read} read, {refused} refused");
}

#[test]
fn a_mangled_trace_is_refused_or_valid() {
    try_mutants("trace", check_trace);
}

#[test]
fn a_mangled_rmm_log_is_refused_or_valid() {
    try_mutants("rmm", |file| check_history(file, None));
}

#[test]
fn a_mangled_snapshot_is_refused_or_valid() {
    try_mutants("snapshot", |file| check_history(file, None));
}

#[test]
fn a_mangled_graph_is_refused_or_valid() {
    try_mutants("graph", check_graph);
}

#[test]
fn a_mangled_list_of_buffers_is_refused_or_valid() {
    try_mutants("buffers", check_buffers);
}

#[test]
fn a_mangled_timeline_is_refused_or_valid() {
    try_mutants("timeline", check_timeline);
}
