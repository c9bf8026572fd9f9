//! The files in `ci/compat/stored` are of the first release's formats, and must always read as they did then.

use std::fs;

use serde_json::{Value, json};

use crate::{Job, MIB, assert_says};

impl Job {
    pub(crate) fn stored() -> Self {
        let job = Self::empty();
        for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../ci/compat/stored")).unwrap() {
            let entry = entry.unwrap();
            fs::copy(entry.path(), job.0.path().join(entry.file_name())).unwrap();
        }
        job
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }
}

#[track_caller]
fn assert_has(report: &Value, figures: Value) {
    figures.as_object().unwrap().iter().for_each(|(key, figure)| assert_eq!(&report[key], figure, "{key}"));
}

#[test]
fn the_trace_reads_whole_and_is_written_as_it_was() {
    let job = Job::stored();
    for file in ["trace.csv", "trace.csv.gz"] {
        let figures = json!({
            "ops": 8, "steps": 2, "streams": 2, "failed_requests": 1, "warnings": [],
            "peak_live_bytes": 5 * MIB, "peak_needed_bytes": 11 * MIB,
        });
        assert_has(&job.object(&format!("replay {file} --verify"), 0), figures);
        job.output(&format!("convert {file} again.csv"), 0);
        assert_eq!(job.text("again.csv"), job.text("trace.csv"));
    }
}

#[test]
fn the_graph_runs_in_what_its_largest_op_needs() {
    let job = Job::stored();
    let figures = json!({
        "graph": "stored", "ops": 3, "tensors": 5, "peak_live_bytes": 12 * MIB, "compute_micros": 150.0,
    });
    assert_has(&job.object("run graph.json --budget 8MiB --verify --timeline new.csv", 0), figures);
    assert_eq!(job.text("new.csv").lines().next(), job.text("timeline.csv").lines().next());
    assert_eq!(
        job.object("run graph.json --budget 6MiB", 1)["does_not_fit"]["smallest_budget_bytes"],
        8 * MIB
    );
}

#[test]
fn the_timeline_reads_whole() {
    let job = Job::stored();
    assert_has(&job.object("convert timeline.csv out.json --graph graph.json", 0), json!({ "warnings": [] }));
    let drawing: Value = job.text("out.json").parse().unwrap();
    let events = drawing["traceEvents"].as_array().unwrap();
    // Three ops, three uploads and a download.
    let starts = events.iter().filter(|event| event["ph"] == "X").map(|event| event["ts"].as_f64().unwrap());
    let mut starts = Vec::from_iter(starts);
    starts.sort_by(f64::total_cmp);
    assert_eq!(starts, [0.0, 41.944, 125.831, 226.331, 310.218, 350.218, 350.218]);
    let counters = events.iter().filter(|event| event["ph"] == "C");
    let resident = counters.flat_map(|event| event["args"].as_object().unwrap().values());
    assert_eq!(resident.filter_map(Value::as_u64).max(), Some(8 * MIB));
}

#[test]
fn the_buffers_pack_into_each_others_gaps() {
    let figures = json!({
        "buffers": 4, "peak_live_bytes": 6144, "peak_time": 2, "height_bytes": 6144, "optimal": true,
    });
    assert_has(&Job::stored().object("pack buffers.csv", 0), figures);
}

#[test]
fn a_later_version_of_each_format_is_refused_as_that() {
    let job = Job::stored();
    let refusal = ["unknown version", "2", "this devheap reads version 1"];
    for (file, line) in [
        ("trace.csv", "replay marked"),
        ("timeline.csv", "convert marked out.json"),
        ("buffers.csv", "pack marked"),
    ] {
        let mark =
            |title: &str| fs::write(job.path("marked"), format!("{title}\n{}", job.text(file))).unwrap();
        for title in ["devheap format 2", "\"Devheap Format 2\";;;"] {
            mark(title);
            assert_says(&job.output(line, 2).1, &refusal);
        }
        for title in ["devheap format 1", "devheap format trials"] {
            mark(title);
            job.output(line, 0);
        }
    }
    fs::write(job.path("marked"), r#"{"nodes": [], "version": 2}"#).unwrap();
    assert_says(&job.output("run marked", 2).1, &refusal);
}
