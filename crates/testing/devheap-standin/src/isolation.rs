//! Gives a test a process, and so a driver, of its own.

use std::process::Command;
use std::{env, thread};

use crate::Library;

const MARKER: &str = "DEVHEAP_STANDIN_ISOLATED";
const FINISHED: &str = "the isolated test reached its end";

/// Runs the calling `#[test]` again in a new process, and calls `test` there. Make it the test's whole body.
///
/// # Panics
/// If that process fails, or if `test` leaves a violation that it has not
/// [taken](crate::Standin::take_violations).
pub fn isolated(test: impl FnOnce()) {
    let name = thread::current().name().expect("call this on the test's own thread").to_owned();
    if env::var(MARKER).is_ok_and(|marked| marked == name) {
        test();
        Library::loaded().for_each(|standin| standin.assert_no_violations());
        println!("{FINISHED}");
        return;
    }
    let output = Command::new(env::current_exe().expect("the test binary has a path"))
        .args([&name, "--exact", "--nocapture", "--include-ignored"])
        .env(MARKER, &name)
        .output()
        .expect("cannot start the test binary");
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(
        output.status.success() && stdout.contains(FINISHED),
        "{name}: {}\n{stdout}\n{stderr}",
        output.status
    );
}
