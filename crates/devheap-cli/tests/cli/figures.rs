use serde_json::Value;

use crate::{Job, MIB, assert_says, number};

/// Four blocks of 16 MiB, of which two that do not touch are freed for one of 32 MiB.
const FRAGMENTING: &str = "alloc,0,16777216,0 alloc,1,16777216,0 alloc,2,16777216,0 alloc,3,16777216,0 \
                           free,0,, free,2,, alloc,4,33554432,0";

#[test]
fn the_device_counts_pages_and_calls() {
    let report = Job::new("alloc,1,3145728,0 record,1,,5 free,1,, step,,,").json("", 0);
    let expected = [
        ("ops", 3),
        ("peak_live_bytes", 3 * MIB),
        ("peak_reserved_bytes", 4 * MIB),
        ("driver_calls", 2),
        ("remapped_bytes", 0),
        ("stream_waits", 0),
        ("host_waits", 0),
        ("hazards", 0),
    ];
    for (key, value) in expected {
        assert_eq!(number(&report, key), value, "{key}");
    }
    for key in ["last_step_driver_calls", "last_step_driver_micros", "last_step_host_waits", "out_of_memory"]
    {
        assert_eq!(report.get(key), Some(&Value::Null), "{key}");
    }
    assert!(report.get("min_capacity_bytes").is_none() && report.get("ns_per_op").is_none());
}

#[test]
fn the_last_step_lies_between_the_last_two_step_rows() {
    let job =
        Job::new("alloc,0,2097152,0 step alloc,1,4194304,0 step alloc,2,8388608,0 step alloc,3,16777216,0");
    let report = job.json("", 0);
    assert_eq!((number(&report, "driver_calls"), number(&report, "last_step_driver_calls")), (8, 2));
    assert_eq!(number(&report, "last_step_host_waits"), 0);
}

#[test]
fn the_drivers_time_is_modelled_on_the_simulator_and_unknown_elsewhere() {
    let job = Job::new("alloc,0,2097152,0 step alloc,1,2097152,0 step");
    let micros = |options| {
        let report = job.json(options, 0);
        ["driver_micros", "last_step_driver_micros"].map(|key| report.get(key).expect(key).as_f64())
    };
    // A page of 2 MiB takes 30 µs to create, 2 to map and 60.08 to open.
    assert_eq!(micros(""), [Some(184.16), Some(92.08)]);
    assert_says(
        &job.replay("--report page.html", 0).0,
        &["modelled time", "0.18 ms  0.09 ms in the last step"],
    );
    assert_says(&std::fs::read_to_string(job.path("page.html")).unwrap(), &["modelled, for 4 calls"]);

    assert_eq!(micros("--backend host"), [None, None]);
    assert!(!job.replay("--backend host", 0).0.contains("modelled"));
}

#[test]
fn a_recorded_block_is_held_for_64_rows_or_until_a_step() {
    let reserved = |gap: &str| {
        let job = Job::new(&format!("alloc,1,8388608,0 record,1,,1 free,1,, {gap} alloc,2,8388608,0"));
        number(&job.json("", 0), "peak_reserved_bytes")
    };
    let idle_rows = |count: u64| (0..count).map(|n| format!("alloc,{},0,0 ", n + 10)).collect::<String>();
    assert_eq!(reserved(&idle_rows(62)), 16 * MIB);
    assert_eq!(reserved(&idle_rows(63)), 8 * MIB);
    assert_eq!(reserved("step"), 8 * MIB);
}

#[test]
fn the_search_adds_its_figures_and_changes_no_others() {
    let job = Job::new(FRAGMENTING);
    let (plain, searched) = (job.json("", 0), job.json("--min-capacity", 0));
    for (key, value) in plain.as_object().unwrap() {
        assert_eq!(&searched[key], value, "{key}");
    }
    assert_eq!(number(&searched, "min_capacity_bytes"), 64 * MIB);
    let tight = job.json("--capacity 64MiB", 0);
    assert!(number(&tight, "remapped_bytes") > 0);
    for key in ["driver_calls", "remapped_bytes", "stream_waits", "host_waits"] {
        assert_eq!(number(&searched, &format!("min_capacity_{key}")), number(&tight, key), "{key}");
    }
}

#[test]
fn the_search_answers_for_a_run_that_does_not_fit() {
    assert_eq!(
        number(&Job::new(FRAGMENTING).json("--capacity 40MiB --min-capacity", 1), "min_capacity_bytes"),
        64 * MIB
    );
    let too_large = Job::new("alloc,0,9007199254740992,0").json("--capacity 1GiB --min-capacity --time", 1);
    assert_eq!(too_large.get("min_capacity_bytes"), Some(&Value::Null));
    assert_eq!(too_large.get("ns_per_op"), Some(&Value::Null));
}

#[test]
fn segments_move_no_pages() {
    let job = Job::new(FRAGMENTING);
    let report = job.json("--no-virtual-memory --min-capacity", 0);
    assert_eq!(report["virtual_memory"], false);
    assert_eq!(number(&report, "min_capacity_remapped_bytes"), 0);
    job.json(&format!("--no-virtual-memory --capacity {}", report["min_capacity_bytes"]), 0);
}

#[test]
fn a_trace_with_no_bytes_takes_every_option() {
    for rows in ["", "step step", "alloc,1,0,0 record,1,,1 alloc,2,0,0 free,1"] {
        let job = Job::new(rows);
        for backend in ["sim", "host"] {
            let options = format!("--backend {backend} --min-capacity --verify --placements out.csv");
            let report = job.json(&options, 0);
            assert_eq!(
                (number(&report, "peak_reserved_bytes"), number(&report, "min_capacity_bytes")),
                (0, 0)
            );
            assert!(!job.replay(&options, 0).0.contains("NaN"));
        }
    }
    assert_eq!(Job::new("step").json("--time", 0).get("ns_per_op"), Some(&Value::Null));
}

#[test]
fn scaling_rounds_sizes_up_and_leaves_the_capacity() {
    let report = Job::new("alloc,1,1,0 alloc,2,1073741825,0").json("--scale 1024 --capacity 4MiB", 0);
    assert_eq!((number(&report, "peak_live_bytes"), number(&report, "capacity_bytes")), (MIB + 2, 4 * MIB));
}

#[test]
fn timed_repeats_are_warm_and_leave_the_other_figures() {
    let job = Job::new("alloc,1,4096,0 alloc,2,3000000,0 record,1,,1 free,1 step");
    let report = job.json("--time", 0);
    let [min, median, p75] =
        ["ns_per_op_min", "ns_per_op", "ns_per_op_p75"].map(|key| report[key].as_f64().unwrap());
    // A virtual machine's thread clock can stand still for one short repeat, so the least may be 0.
    assert!(0.0 < median && 0.0 <= min && min <= median && median <= p75);
    assert!(number(&report, "warm_repeats") >= 9);
    assert_eq!(number(&report, "warm_driver_calls"), 0);
    assert_eq!(report["driver_calls"], job.json("", 0)["driver_calls"]);
}

#[test]
fn verification_reads_every_block_once_on_each_of_its_streams() {
    // The first block is larger than the staging ring, and the last is never freed.
    let job =
        Job::new("alloc,1,40000001,0 record,1,,1 record,1,,1 record,1,,0 free,1 alloc,1,7,1 record,1,,2");
    for backend in ["sim", "host"] {
        let report = job.json(&format!("--backend {backend} --verify"), 0);
        assert_eq!((number(&report, "verified_bytes"), number(&report, "hazards")), (2 * 40_000_008, 0));
    }
}

#[test]
fn a_real_model_replays_tightly_and_says_that_it_is_simulated() {
    let job = Job::bundled("gpt2-train");
    let report = job.json("", 0);
    let (live, reserved) = (number(&report, "peak_live_bytes"), number(&report, "peak_reserved_bytes"));
    assert_eq!(live, 22_462_151_240);
    assert!(live <= reserved && reserved < live + live / 10);

    let (table, log) = job.replay("", 0);
    assert!(table.contains("simulator") && table.contains("20.92 GiB"), "{table}");
    assert_eq!(log, "");
}

#[test]
fn a_real_model_on_three_streams_keeps_its_bytes() {
    let job = Job::bundled("gpt2-ddp-streams");
    for options in ["--backend host", "--backend host --verify", "--verify --no-virtual-memory"] {
        let report = job.json(&format!("{options} --scale 8192"), 0);
        assert_eq!((number(&report, "streams"), number(&report, "hazards")), (3, 0));
    }
}

#[test]
fn a_learnt_step_fits_a_full_device_with_no_driver_call_and_no_host_wait() {
    let mut calls_without_learning = 0;
    for name in ["gpt2-train", "gpt2-ddp-streams"] {
        let job = Job::bundled(name);
        let capacity = number(&job.json("", 0), "peak_live_bytes") / 100 * 101;
        let [plain, learnt] =
            ["", "--learn"].map(|flag| job.json(&format!("--capacity {capacity} {flag}"), 0));
        assert!(plain.get("plans").is_none());
        calls_without_learning += number(&plain, "last_step_driver_calls");
        let keys =
            ["last_step_driver_calls", "last_step_host_waits", "last_step_plan_misses", "hazards", "plans"];
        assert_eq!(keys.map(|key| number(&learnt, key)), [0, 0, 0, 0, 1], "{name}");
    }
    assert!(calls_without_learning > 0);
}

#[test]
fn a_real_step_on_a_roomy_device_settles_with_no_driver_call_and_little_waste() {
    for name in ["gpt2-train", "gpt2-ddp-streams"] {
        let report = Job::bundled(name).json("--capacity 80GiB", 0);
        let keys = ["last_step_driver_calls", "last_step_host_waits", "hazards"];
        assert_eq!(keys.map(|key| number(&report, key)), [0; 3], "{name}");
        // PyTorch's expandable mode makes 2,200 calls or more, and reserves 1.043 times the peak or more.
        assert!(number(&report, "driver_calls") < 2200, "{name}");
        assert!(number(&report, "peak_reserved_bytes") < number(&report, "peak_live_bytes") / 1000 * 1043);
    }
}

#[test]
fn only_planned_steps_are_timed_once_there_is_a_plan() {
    let job = Job::new(&"alloc,0,4096,0 free,0,, step ".repeat(6));
    let report = job.json("--learn --time", 0);
    assert_eq!((number(&report, "plan_hits"), number(&report, "warm_driver_calls")), (3, 0));
    assert!(job.replay("--learn --time", 0).0.contains("planned steps"));
    assert!(report["ns_per_op"].as_f64().unwrap() > 0.0);
}

#[test]
fn learning_says_why_it_made_no_plan() {
    let step = |size: u64, requests: usize| format!("alloc,0,{size},0 free,0,, ").repeat(requests) + "step ";
    let cases = [
        (step(1, 1) + &step(4096, 100_001).repeat(2), "past the limit of 100,000 requests"),
        (step(4096, 1).repeat(2), "takes 3 steps, and the replay had 2"),
        (step(4096, 1).repeat(3), "s of planning"),
        ((1..=4).map(|it| step(it * MIB, 1)).collect(), "repeated the one before"),
    ];
    for (rows, cause) in cases {
        assert_says(&Job::new(&rows).replay("--learn", 0).0, &[cause]);
    }
}
