//! `devheap run` on the simulator and the host.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Job, expect, number};

/// Of the bundled graph, from `step_bounds.py`.
const PEAK: u64 = 11_260_874_380;

/// Four layers of 1 MB each, which take 100 µs each, on an input of 5 kB. Ids are not indices.
fn layers() -> Value {
    let tensor = |id: u64, size: u64, kind| json!({ "id": id, "size": size, "kind": kind });
    let mut tensors = vec![tensor(20, 5000, "input"), tensor(24, 256, "output")];
    tensors.extend((10..14).map(|id| tensor(id, 1_000_000, "parameter")));
    tensors.extend((21..24).map(|id| tensor(id, 1024, "temporary")));
    let layer =
        |n: u64| json!({ "name": "layer", "reads": [10 + n, 20 + n], "writes": [21 + n], "micros": 100 });
    json!({ "tensors": tensors, "ops": Vec::from_iter((0..4).map(layer)) })
}

impl Job {
    fn with_graph(graph: &Value) -> Self {
        let job = Self::empty();
        fs::write(job.path("graph.json"), graph.to_string()).unwrap();
        job
    }

    #[track_caller]
    fn run(&self, options: &str, status: i32) -> (String, String) {
        expect(self.command(&format!("run graph.json {options}")).output().unwrap(), status)
    }

    #[track_caller]
    fn run_json(&self, options: &str, status: i32) -> Value {
        serde_json::from_str(&self.run(&format!("{options} --json"), status).0).unwrap()
    }
}

#[test]
fn the_judge_accepts_the_bundled_graph_in_half_its_memory() {
    let job = Job::bundled_graph();
    let report = job.run_json("--budget 50% --timeline out.csv", 0);
    let budget = number(&report, "budget_bytes");
    assert_eq!((number(&report, "peak_live_bytes"), budget), (PEAK, PEAK / 2));

    let mut judge = Command::new("python3");
    judge.arg("-B").arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../xtask/judge/check_timeline.py"));
    judge.args([job.path("graph.json"), job.path("out.csv")]).arg(budget.to_string());
    let verdict: Value = serde_json::from_str(&expect(judge.output().unwrap(), 0).0).unwrap();
    assert_eq!(report["step_micros"].as_f64().unwrap().round() as u64, number(&verdict, "step_micros"));
    assert!(verdict["over_blocking_swap"].as_f64().unwrap() < 1.0, "{verdict}");
}

#[test]
fn with_room_a_steady_step_copies_only_its_input() {
    let job = Job::with_graph(&layers());
    for budget in ["", "--budget 150%", "--budget 1GiB", "--budget 99999999999999999999%", "--budget 15EiB"] {
        let report = job.run_json(budget, 0);
        let keys = ["peak_live_bytes", "uploaded_bytes", "downloaded_bytes", "hazards"];
        assert_eq!(keys.map(|key| number(&report, key)), [4_006_024, 5000, 0, 0], "{budget}");
        assert!(number(&report, "total_uploaded_bytes") >= 4_025_000);
        assert!((400.0..401.0).contains(&report["step_micros"].as_f64().unwrap()), "{report}");
    }
}

#[test]
fn a_single_step_starts_cold_and_follows_the_link() {
    let report = Job::with_graph(&layers()).run_json("--steps 1 --link-speed 1GB/s", 0);
    assert_eq!(number(&report, "uploaded_bytes"), 4_005_000);
    assert!((4105.0..=4405.0).contains(&report["step_micros"].as_f64().unwrap()), "{report}");
}

#[test]
fn too_small_a_budget_names_the_op_and_the_smallest_that_works() {
    let mut graph = layers();
    graph["ops"][0]["name"] = json!("first\u{1b}[2J");
    let job = Job::with_graph(&graph);
    fs::write(job.path("out.csv"), "old").unwrap();
    let refusal = &job.run_json("--budget 0.00001% --timeline out.csv", 1)["does_not_fit"];
    assert_eq!(fs::read_to_string(job.path("out.csv")).unwrap(), "old");

    let smallest = number(refusal, "smallest_budget_bytes");
    let (text, _) = job.run(&format!("--budget {}", smallest - 1), 1);
    assert!(
        text.contains(r#"ops[0] "first\u{1b}[2J""#) && text.contains(&format!("{smallest} bytes")),
        "{text}"
    );
    assert_eq!(refusal["op"], r#"ops[0] "first\u{1b}[2J""#);
    for backend in ["sim", "host"] {
        let report = job.run_json(&format!("--budget {smallest} --verify --backend {backend}"), 0);
        assert!(number(&report, "uploaded_bytes") >= 3_000_000, "{report}");
    }
}

#[test]
fn odd_but_valid_tensors_keep_their_bytes_and_their_place_in_the_timeline() {
    let kinds = ["parameter", "state", "input", "temporary", "output"];
    let unused = kinds.iter().zip(1..).map(|(kind, id)| json!({ "id": id, "size": 300, "kind": kind }));
    let used = kinds.iter().zip(11..).map(|(kind, id)| json!({ "id": id, "size": id % 11, "kind": kind }));
    let job = Job::with_graph(&json!({
        "tensors": Vec::from_iter(unused.chain(used)),
        "ops": [
            { "reads": [], "writes": [], "shape_only": [14, 4], "micros": 0 },
            { "reads": [11, 11, 13], "writes": [13, 12, 14, 14], "micros": 0.0001 },
            { "reads": [13], "writes": [15, 14], "micros": 1 },
        ],
    }));
    for budget in ["", "--budget 1024"] {
        let report = job.run_json(&format!("--verify --steps 3 --timeline out.csv {budget}"), 0);
        assert_eq!(number(&report, "verified_bytes"), 3 * (1 + 2 + 2) + 600 + (1 + 1 + 4));
        let timeline = fs::read_to_string(job.path("out.csv")).unwrap();
        assert!(timeline.contains("\nupload,11,") && timeline.contains("\nresident,11,"), "{timeline}");
    }
}

#[test]
fn bad_input_exits_2_and_says_why() {
    let job = Job::with_graph(&layers());
    let options = [
        ("--budget -5%", "above 0"),
        ("--budget nan%", "above 0"),
        ("--budget 0", "above 0"),
        ("--steps 0", "at least 1"),
        ("--steps 2500001", "can take 2500000 steps"),
        ("--link-speed 0", "at least 1MB/s"),
        ("--link-speed 400Gb/s", "not bits"),
        ("--timeline graph.json", "is the input too"),
    ];
    for (option, cause) in options {
        let (out, err) = job.run(option, 2);
        assert!(out.is_empty() && err.contains(cause), "{err}");
    }
    let mut graph = layers();
    graph["ops"][2]["reads"][1] = json!(99);
    let (_, err) = Job::with_graph(&graph).run("", 2);
    assert!(err.contains(r#""graph.json": ops[2] "layer": reads[1]: unknown tensor 99"#), "{err}");
}

#[test]
fn bytes_that_the_machine_cannot_hold_are_refused_with_a_scale() {
    let mut graph = layers();
    graph["tensors"][2]["size"] = json!(1_u64 << 50);
    for options in ["--verify", "--backend host"] {
        let (_, err) = Job::with_graph(&graph).run(options, 2);
        assert!(err.contains("host memory") && err.contains("try --scale"), "{err}");
    }
}

#[test]
fn times_that_are_not_the_graphs_say_so() {
    let job = Job::with_graph(&layers());
    for (options, warns) in [("", false), ("--verify", true), ("--backend host --budget 60%", true)] {
        assert_eq!(job.run(options, 0).0.contains("Times are not the graph's"), warns, "{options}");
    }
}

#[test]
fn the_whole_peak_is_budget_enough_however_much_of_it_is_padding() {
    let graph = |sizes: [u64; 3]| {
        let tensors = sizes.iter().zip(["parameter", "input", "output"]).zip(0..);
        let tensors = tensors.map(|((size, kind), id)| json!({ "id": id, "size": size, "kind": kind }));
        let ops = [json!({ "reads": [0, 1], "writes": [2], "micros": 3 })];
        Job::with_graph(&json!({ "tensors": Vec::from_iter(tensors), "ops": ops }))
    };
    // The first is the manual's.
    for (sizes, padded) in [([4096, 1024, 4], 5376), ([1, 257, 1], 1024), ([0, 0, 0], 768)] {
        for options in ["100%", "101%", "100% --backend host --verify"] {
            let report = graph(sizes).run_json(&format!("--budget {options}"), 0);
            assert_eq!(number(&report, "budget_bytes"), padded, "{sizes:?} in {options}");
            assert_eq!(number(&report, "peak_live_bytes"), sizes.iter().sum::<u64>());
        }
    }
    let job = graph([4096, 1024, 4]);
    assert!(job.run("--budget 100%", 0).0.contains("the peak, with each tensor's padding"));
    assert_eq!(number(&job.run_json("--budget 200%", 0), "budget_bytes"), 2 * 5124);
    // Without room for their padding, a weight would have to leave and come back in every step.
    assert_eq!(number(&Job::with_graph(&layers()).run_json("--budget 100%", 0), "uploaded_bytes"), 5000);
}
