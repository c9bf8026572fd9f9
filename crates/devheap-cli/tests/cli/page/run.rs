use std::fs;

use serde_json::json;

use super::{Browser, HOSTILE, HOSTILE_SHOWN};
use crate::{Job, assert_says};

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn a_run_shows_its_lanes_its_stalls_and_its_budget() {
    // The op waits about as long for its input as it then runs.
    let graph = json!({
        "tensors": [{ "id": 7, "size": 1 << 20, "kind": "input" }, { "id": 8, "size": 1 << 20, "kind": "output" }],
        "ops": [{ "name": HOSTILE, "reads": [7], "writes": [8], "micros": 1000 }],
    });
    let (job, mut browser) = (Job::empty(), Browser::start());
    fs::write(job.path("graph.json"), graph.to_string()).unwrap();
    job.show(&mut browser, "run graph.json --steps 1 --budget 4MiB --link-speed 1GB", 0);
    assert_eq!(browser.text(".good h1"), "Fits: the graph runs in 4.00 MiB.");
    assert_says(&browser.hover("#lanes canvas", [0.8, 0.15]), &[HOSTILE_SHOWN, "Takes1 ms"]);
    assert_eq!(browser.hover("#lanes canvas", [0.3, 0.15]), "");
    assert_says(&browser.hover("#lanes canvas", [0.3, 0.35]), &["upload of tensor 7", HOSTILE_SHOWN]);
    assert_says(&browser.hover("#lanes canvas", [0.3, 0.55]), &["Tensor 7", "1.00 MiB"]);
    assert_says(&browser.hover("#bytes canvas", [0.3, 0.5]), &["Resident1.00 MiB"]);
    assert_says(&browser.hover("#bytes canvas", [0.8, 0.5]), &["Resident2.00 MiB"]);
    assert_says(&browser.text("#bytes .legend"), &["Budget, 4.00 MiB"]);
    browser.click(".toolbar button:first-child");
    assert_says(&browser.text("#tooltip"), &["Around 1.548", "Resident2.00 MiB"]);

    job.show(&mut browser, "run graph.json --budget 1MiB", 1);
    assert_says(&browser.text(".verdict.bad"), &["Does not fit", "The smallest budget that works"]);
    assert_says(&browser.text("#empty"), &["No step ran"]);
}
