use crate::{Job, expect};

#[test]
fn a_trace_that_does_not_fit_names_the_row_and_still_reports() {
    let job = Job::new("alloc,7,41943040,0  alloc,8,50331648,3 step step");
    for backend in ["sim", "host"] {
        let options = format!("--backend {backend} --capacity 64MiB");
        let (table, _) = job.replay(&options, 1);
        assert!(table.contains("line 4 (alloc,8,50331648,3)") && table.contains("Peak reserved"), "{table}");

        let report = job.json(&options, 1);
        assert_eq!(report["out_of_memory"]["line"], 4);
        assert_eq!(report["out_of_memory"]["live_bytes"], 41_943_040);
        assert!(report["last_step_driver_calls"].is_null());
    }
}

#[test]
fn a_bad_row_exits_2_and_names_its_line() {
    for row in ["free,2,,", "alloc,1,8,0", "alloc,2,-8,0", "alloc,2,18446744073709551616,0", "\x1b[2J,1,1,1"]
    {
        let (out, err) = Job::new(&format!("alloc,1,8,0 {row}")).replay("--json", 2);
        assert!(out.is_empty() && err.contains("trace.csv\": line 3: ") && !err.contains('\x1b'), "{err}");
    }
}

#[test]
fn the_largest_sizes_never_fit_and_reach_no_driver() {
    for size in [u64::MAX, u64::MAX - 255, 1 << 63] {
        let report = Job::new(&format!("step alloc,1,{size},0")).json("--min-capacity", 1);
        assert_eq!(report["out_of_memory"]["cause"], "never_fits");
        assert_eq!(report["out_of_memory"]["requested_bytes"], size);
        assert_eq!(report["driver_calls"], 0);
    }
}

#[test]
fn a_bad_option_exits_2_and_says_why() {
    let job = Job::new("alloc,1,8,0");
    let cases = [
        ("--backend tpu", "expected cuda, xpu, vulkan, host or sim"),
        ("--backend cuda:first", "a device number"),
        ("--backend sim:1", "only device 0"),
        ("--backend host:1", "only device 0"),
        ("--capacity lots", "with a unit"),
        ("--capacity -5", "with a unit"),
        ("--capacity 0", "above 0"),
        ("--capacity 99999999999999999999", "below 16EiB"),
        ("--capacity 20EiB", "below 16EiB"),
        ("--capacity 17TiB", "limit of 16"),
        ("--scale 0", "at least 1"),
        ("--scale -2", "at least 1"),
        ("--fast", "--fast"),
    ];
    for (options, cause) in cases {
        let (out, err) = job.replay(options, 2);
        assert!(out.is_empty() && err.contains(cause), "{options}: {err}");
    }
}

#[test]
fn a_missing_file_is_named_in_escaped_form() {
    let (_, err) = expect(Job::new("").command("replay no\x1b[2Jsuch").output().unwrap(), 2);
    assert!(err.contains(r"no\u{1b}[2Jsuch"), "{err}");
}

#[test]
fn verifying_more_than_the_machine_holds_suggests_a_scale() {
    let job = Job::new("alloc,1,1125899906842624,0");
    for backend in ["sim", "host"] {
        let (_, err) = job.replay(&format!("--backend {backend} --verify"), 2);
        assert!(err.contains("try --scale"), "{err}");
    }
}

#[test]
fn help_is_no_failure() {
    let (out, _) = expect(Job::new("").command("replay --help").output().unwrap(), 0);
    assert!(out.contains("--min-capacity"));
}
