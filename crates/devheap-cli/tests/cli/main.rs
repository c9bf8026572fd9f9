//! The `devheap` command, through its binary.

mod address_limit;
#[cfg(all(feature = "cuda", feature = "vulkan", feature = "xpu"))]
mod backends;
mod completions;
mod convert;
mod cuda_stub;
mod failures;
mod figures;
mod files;
mod pack;
mod page;
mod pytorch;
mod run;
mod snapshot_file;
mod snapshots;
mod stored;
mod surface;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const MIB: u64 = 1 << 20;

/// A folder with a trace or a graph in it, in which the command runs.
struct Job(TempDir);

impl Job {
    fn empty() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// The rows are separated by spaces.
    fn new(rows: &str) -> Self {
        let job = Self::empty();
        fs::write(job.path("trace.csv"), format!("action,id,size,stream\n{}\n", rows.replace(' ', "\n")))
            .unwrap();
        job
    }

    fn bundled(name: &str) -> Self {
        let job = Self::empty();
        let bundled = format!("{}/examples/traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"));
        fs::copy(bundled, job.path("trace.csv")).unwrap();
        job
    }

    fn bundled_graph() -> Self {
        let job = Self::empty();
        let bundled = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/graphs/resnet50.json.gz");
        fs::copy(bundled, job.path("graph.json")).unwrap();
        job
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_devheap"));
        command.current_dir(&self.0).args(line.split_whitespace());
        command
    }

    /// Standard output and standard error of a command that must end with this status.
    #[track_caller]
    fn output(&self, line: &str, status: i32) -> (String, String) {
        expect(self.command(line).output().unwrap(), status)
    }

    #[track_caller]
    fn object(&self, line: &str, status: i32) -> Value {
        serde_json::from_str(&self.output(&format!("{line} --json"), status).0).unwrap()
    }

    #[track_caller]
    fn replay(&self, options: &str, status: i32) -> (String, String) {
        self.output(&format!("replay trace.csv {options}"), status)
    }

    #[track_caller]
    fn json(&self, options: &str, status: i32) -> Value {
        self.object(&format!("replay trace.csv {options}"), status)
    }
}

#[track_caller]
fn expect(output: Output, status: i32) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{out}{err}");
    (out, err)
}

#[track_caller]
fn number(report: &Value, key: &str) -> u64 {
    report[key].as_u64().unwrap_or_else(|| panic!("no {key} in {report}"))
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in:\n{text}"));
}
