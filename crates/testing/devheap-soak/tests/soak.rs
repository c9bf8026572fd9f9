//! The short soak that every test run includes.

use std::process::Command;

/// Ten rounds, which cover every strategy with and without virtual memory. Returns the tally.
fn soak(threads: &str) -> String {
    let arguments = ["--ops", "200000", "--threads", threads];
    let output = Command::new(env!("CARGO_BIN_EXE_devheap-soak")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tally = String::from_utf8(output.stdout).unwrap().lines().nth_back(1).unwrap().to_owned();
    assert!(!tally.contains(" 0 "), "the work did not reach everything: {tally}");
    tally
}

#[test]
fn a_short_soak_finds_nothing() {
    soak("4");
}

#[test]
fn one_thread_repeats_its_run() {
    assert_eq!(soak("1"), soak("1"));
}
