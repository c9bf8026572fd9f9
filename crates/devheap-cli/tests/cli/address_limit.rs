//! The command under `ulimit -v`.

use std::process::Command;

use serde_json::Value;

use crate::{Job, MIB, assert_says, expect, number};

const FOUR_GB: u64 = 4_000_000;

/// Standard output and standard error of a command that must end with this status.
#[track_caller]
fn limited(job: &Job, kibibytes: u64, line: &str, status: i32) -> (String, String) {
    let mut shell = Command::new("sh");
    shell.args([
        "-c",
        &format!("ulimit -v {kibibytes} && exec \"$0\" {line}"),
        env!("CARGO_BIN_EXE_devheap"),
    ]);
    // As on a machine with many cores, where glibc would give every thread an arena.
    expect(shell.env("MALLOC_ARENA_MAX", "1024").current_dir(job.path("")).output().unwrap(), status)
}

/// Each stream allocates blocks of these sizes, which all live to the end.
fn job_on(streams: u64, sizes: &[u64]) -> Job {
    let blocks = sizes.iter().flat_map(|size| (0..streams).map(move |stream| (size, stream)));
    Job::new(&String::from_iter(
        blocks.zip(1..).map(|((size, stream), id)| format!("alloc,{id},{size},{stream} ")),
    ))
}

#[test]
fn thirty_streams_replay_on_the_host_with_most_of_the_limit_live() {
    for (sizes, options) in [
        (&[4096, MIB, 3 * MIB][..], "--verify"),
        (&[4096, 2 * MIB, 31 * MIB, 31 * MIB, 31 * MIB], ""),
        (&[4096, 2 * MIB, 31 * MIB, 31 * MIB, 31 * MIB], "--no-virtual-memory"),
    ] {
        let line = format!("replay trace.csv --backend host --capacity 16GiB --json {options}");
        let report: Value = serde_json::from_str(&limited(&job_on(30, sizes), FOUR_GB, &line, 0).0).unwrap();
        assert_eq!(number(&report, "peak_live_bytes"), 30 * sizes.iter().sum::<u64>());
    }
}

#[test]
fn the_manuals_run_examples_work() {
    let job = Job::bundled_graph();
    for options in ["--report run.html", "--backend host --verify --scale 256"] {
        limited(&job, FOUR_GB, &format!("run graph.json --budget 50% {options}"), 0);
    }
}

#[test]
fn blocks_that_the_limit_cannot_hold_are_told_of_it() {
    for job in [job_on(1, &[5000 * MIB]), job_on(30, &[100 * MIB; 2]), job_on(30, &[MIB; 150])] {
        let (out, err) = limited(&job, FOUR_GB, "replay trace.csv --backend host --capacity 16GiB", 1);
        assert_says(&(out + &err), &["ulimit -v"]);
    }
}

#[test]
fn streams_that_the_limit_cannot_hold_are_told_of_it() {
    let (_, err) = limited(&job_on(250, &[4096]), 400_000, "replay trace.csv --backend host", 3);
    assert_says(&err, &["a stream's thread", "ulimit -v"]);
}

#[test]
fn real_bytes_that_the_limit_cannot_hold_are_refused_before_the_start() {
    let replay = (job_on(1, &[1000 * MIB]), "replay trace.csv --backend host --verify");
    for (job, line) in [replay, (Job::bundled_graph(), "run graph.json --budget 50% --backend host")] {
        assert_says(&limited(&job, 1_000_000, line, 2).1, &["ulimit -v", "--scale"]);
    }
}
