use std::fs;

use super::browser::CTRL;
use super::{Browser, HOSTILE, HOSTILE_NAME, HOSTILE_SHOWN};
use crate::snapshot_file::Recording;
use crate::snapshots::training;
use crate::{Job, MIB, assert_says};

const MAP: &str = "#map canvas";

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn a_snapshot_shows_its_verdict_and_its_peak_by_source_line() {
    let (job, mut browser) = (Job::empty().with_snapshot("job.pickle", &[training()]), Browser::start());
    job.show(&mut browser, "replay job.pickle --capacity 64MiB", 0);
    assert_says(&browser.text("main > :first-child .good h1"), &["Fits", "64.00 MiB"]);
    assert_says(
        &browser.hover("#bytes canvas", [0.4, 0.5]),
        &["Live60.00 MiB", "PyTorch reserved100.00 MiB"],
    );

    let lines = ["job/train.py:12 in attend", "job/train.py:12 in embed"];
    assert_eq!(browser.texts("#live summary"), lines);
    assert_eq!(browser.texts("#live td:nth-child(2)"), ["40.00 MiB", "20.00 MiB"]);
    browser.click("#live th:nth-child(2) button");
    assert_eq!(browser.texts("#live summary"), [lines[1], lines[0]]);
    browser.click("#live th:nth-child(1) button");
    assert_eq!(browser.texts("#live summary"), lines);
    browser.click("#live summary");
    assert_says(&browser.text("#live .stack"), &["linear.py:125", "attend /home/me/job/train.py:12"]);

    let light = browser.picture("#bytes canvas");
    browser.prefer_dark();
    assert_ne!(browser.picture("#bytes canvas"), light);
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn the_map_zooms_pans_and_names_the_block_under_the_pointer() {
    let churn = "alloc,2,512,0 free,2,0,0 ".repeat(49);
    let job = Job::new(&format!("alloc,1,{},7 {churn}free,1,0,0", 64 * MIB));
    let mut browser = Browser::start();
    job.show(&mut browser, "replay trace.csv --placements placements.csv", 0);
    let placements = fs::read_to_string(job.path("placements.csv")).unwrap();
    let address: u64 = placements.lines().nth(1).unwrap().strip_prefix("1,").unwrap().parse().unwrap();
    let tip = browser.hover(MAP, [0.5, 0.5]);
    assert_says(&tip, &["Block of 64.00 MiB", &format!("{address:#x}Stream7"), "FreedEvent 100"]);
    assert_eq!(browser.texts("#live td:first-child"), ["64.00 MiB (67,108,864 B)", "512 B"]);

    let whole = browser.picture(MAP);
    browser.click("#map button:first-child");
    assert_eq!(browser.texts(".range"), ["25 – 75", "25 – 75"]);
    assert_ne!(browser.picture(MAP), whole);
    browser.drag(MAP, [0.2, 0.5], [0.9, 0.5]);
    assert_eq!(browser.text("#map .range"), "0 – 50");
    (0..2).for_each(|_| browser.scroll(MAP, [0.5, 0.5], 100, CTRL));
    assert_eq!(browser.text("#map .range"), "0 – 100");
    assert_eq!(browser.picture(MAP), whole);
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn the_worst_rank_comes_first_with_its_failure_and_the_others_can_be_chosen() {
    let failed = Recording::reserving(100).alloc(0, 70, "embed").oom(50, 4);
    let job = Job::empty().with_snapshot("rank0", &[training()]).with_snapshot("rank1", &[failed]);
    let mut browser = Browser::start();
    job.show(&mut browser, "replay rank0 rank1 --capacity 100MiB", 1);
    assert_eq!(browser.texts("#ranks .link"), ["rank1", "rank0"]);
    assert_says(&browser.text(".bad h1"), &["Does not fit"]);
    let recorded = ["70.00 MiB", "30.00 MiB", "4.00 MiB", "50.00 MiB"];
    assert_eq!(browser.texts("#out-of-memory > :nth-child(2) .number"), recorded);
    assert_eq!(
        browser.texts("#out-of-memory > :nth-child(3) .number"),
        ["70.00 MiB", "30.00 MiB", "50.00 MiB"]
    );

    browser.click("#ranks tr:nth-child(2) .link");
    assert_says(&browser.text(".good h1"), &["Fits"]);
    assert_eq!(browser.text("#out-of-memory"), "");

    job.show(&mut browser, "replay rank1", 0);
    assert_says(&browser.text("#bytes"), &["Capacity, 104.00 MiB", "devheap runs out", "with no limit"]);
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn names_and_frames_stay_text() {
    let job = Job::empty().with_snapshot(HOSTILE_NAME, &[Recording::reserving(8).alloc(0, 8, HOSTILE)]);
    let mut browser = Browser::start();
    job.show(&mut browser, &format!("replay {HOSTILE_NAME}"), 0);
    assert_says(&browser.text(".file"), &["<!--<script>\"'&amp;\\u{202e}<img>"]);
    assert_says(&browser.hover(MAP, [0.5, 0.5]), &[HOSTILE_SHOWN]);
    browser.click("#live summary");
    assert_says(&browser.text("#live summary"), &[HOSTILE_SHOWN]);
    assert_says(&browser.text("#live .stack"), &[HOSTILE_SHOWN]);
    assert_eq!(browser.eval("[document.images.length, document.scripts.length].join()"), "0,2");
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn a_history_with_little_in_it_is_explained() {
    let job = Job::new("step,0,0,0 alloc,1,0,0")
        .with_snapshot("job.pickle", &[Recording::reserving(8).without_history()]);
    let mut browser = Browser::start();
    job.show(&mut browser, "replay job.pickle", 0);
    assert_says(&browser.text("#empty"), &["no allocation", "_record_memory_history"]);
    assert_eq!(browser.texts("canvas").len(), 0);

    job.show(&mut browser, "replay trace.csv", 0);
    assert_eq!(browser.text("#live .note"), "Nothing is live then.");
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn a_million_events_show_and_one_spike_among_them_is_found() {
    let pair = |id: u64| {
        format!("alloc,{id},{},0 free,{id},0,0", if id == 250_000 { 32 * MIB } else { 512 + id % 9000 })
    };
    let job = Job::new(&Vec::from_iter((0..500_000).map(pair)).join(" "));
    let mut browser = Browser::start();
    job.show(&mut browser, "replay trace.csv", 0);
    assert!(fs::metadata(job.path("page.html")).unwrap().len() < 8 * MIB);
    assert_eq!(browser.text("#map .range"), "0 – 1,000,000");
    assert_eq!(browser.texts("#live td:nth-child(2)"), ["32.00 MiB"]);
    assert_says(&browser.hover("#bytes canvas", [0.533, 0.5]), &["Live32.00 MiB"]);
    browser.scroll(MAP, [0.5, 0.5], -100, CTRL);
    assert_ne!(browser.text("#map .range"), "0 – 1,000,000");
}
