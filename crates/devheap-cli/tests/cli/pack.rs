//! `devheap pack`.

use std::fs;

use serde_json::json;

use crate::{Job, assert_says, number};

/// Three bytes that each need a multiple of 4: the load is 3, and the lowest packing is 9.
const SPREAD_OUT: &str = "id,lower,upper,size,alignment\na,0,3,1,4\nb,1,3,1,4\nc,2,3,1,4\n";

fn job(list: &str) -> Job {
    let job = Job::empty();
    fs::write(job.path("list.csv"), list).unwrap();
    job
}

/// So many alignments that a search neither reaches the peak load nor proves its answer.
fn stubborn() -> Job {
    let row = |it: u64| {
        let lower = it * 37 % 200;
        format!("{it},{lower},{},{},{}\n", lower + 1 + it * 53 % 90, 1 + it * 7919 % 1000, 1 + it * 31 % 200)
    };
    job(&format!("id,lower,upper,size,alignment\n{}", (0..200).map(row).collect::<String>()))
}

#[test]
fn the_bundled_example_is_packed_and_its_answer_reads_back_as_fixed_offsets() {
    let job = job(include_str!("../../examples/packing/attention.csv"));
    let report = job.object("pack list.csv --output out.csv", 0);
    assert_eq!((number(&report, "height_bytes"), number(&report, "lower_bound_bytes")), (3538944, 3538944));
    assert_eq!((&report["optimal"], &report["verdict"]), (&json!(true), &json!(null)));
    let (text, _) = job.output("pack out.csv --capacity 3456KiB --threads 2", 0);
    assert_says(&text, &["14 buffers", "at time 11", "3538944 bytes", "optimal", "fits"]);
}

#[test]
fn every_constraint_reaches_the_packer() {
    let header = "buffer,begin,end,size,alignment,offset,hint,gaps";
    let job = job(&format!(
        "{header}\nfixed,0,8,8,,4,,2-3 6-6@0:2\n\nin-gap,2,3,12,,-1,,\nin-part,6,6,6,6,,,\nhinted,9,9,1,,,5,\n"
    ));
    assert_eq!(number(&job.object("pack list.csv --output out.csv", 0), "height_bytes"), 12);
    let rows = "fixed,0,8,8,,4,,2-3 6-6@0:2\nin-gap,2,3,12,,0,,\nin-part,6,6,6,6,6,,\nhinted,9,9,1,,5,5,\n";
    assert_eq!(fs::read_to_string(job.path("out.csv")).unwrap(), format!("{header}\n{rows}"));
}

#[test]
fn a_capacity_fits_or_is_proved_impossible() {
    let job = job(SPREAD_OUT);
    assert_eq!(job.object("pack list.csv --capacity 9", 0)["verdict"], "fits");
    let report = job.object("pack list.csv --capacity 8 --output out.csv", 1);
    assert_eq!(report["verdict"], "impossible");
    assert_eq!((number(&report, "lower_bound_bytes"), number(&report, "proven_bound_bytes")), (3, 9));
    assert!(!job.path("out.csv").exists());
    assert_says(&job.output("pack list.csv --capacity 8", 1).0, &["cannot fit in 8 bytes", "at least 9"]);
}

#[test]
fn a_search_that_runs_out_claims_no_proof() {
    let job = stubborn();
    let first = job.object("pack list.csv --effort 0", 0);
    let capacity = number(&first, "height_bytes") - 1;
    for limit in ["--effort 0", "--time-limit 0"] {
        let report = job.object(&format!("pack list.csv --capacity {capacity} {limit}"), 1);
        assert_eq!((&report["verdict"], &report["optimal"]), (&json!("not_found"), &json!(false)));
    }
    assert_eq!(job.object("pack list.csv --time-limit 0.05 --threads 2", 0)["optimal"], false);
}

#[test]
fn an_effort_gives_the_same_file_every_time() {
    let job = stubborn();
    let [first, second] = ["first.csv", "second.csv"].map(|name| {
        job.output(&format!("pack list.csv --effort 5000 --output {name}"), 0);
        fs::read(job.path(name)).unwrap()
    });
    assert_eq!(first, second);
}

#[test]
fn a_capacity_below_the_lower_bound_is_refused_with_what_sets_the_bound() {
    let (report, complaint) = job(SPREAD_OUT).output("pack list.csv --capacity 2 --json", 1);
    assert_says(&report, &["\"verdict\":\"impossible\"", "\"height_bytes\":null", "\"peak_time\":2"]);
    assert_says(&complaint, &["3 bytes are live at time 2"]);
    let high = job("id,lower,upper,size,offset\na,0,1,4,\nb,0,1,4,100\n");
    assert_says(
        &high.output("pack list.csv --capacity 50", 1).0,
        &["\"b\" on line 3 reaches up to byte 104"],
    );
}

#[test]
fn a_bad_row_is_named_and_an_earlier_answer_is_kept() {
    for (row, cause) in [
        ("a,5,6,1,", "repeated id \"a\": line 2"),
        ("b,5,4,1,", "before it starts"),
        ("b,5,6,9223372036854775807,", "add up to 2^63"),
        ("\x1b[2J,1,6,1,7", "\"\\u{1b}[2J\": its fixed offset collides with buffer \"a\" on line 2"),
    ] {
        let job = job(&format!("id,lower,upper,size,offset\na,0,2,8,0\n\n{row}\n"));
        fs::write(job.path("out.csv"), "earlier").unwrap();
        assert_says(&job.output("pack list.csv --output out.csv", 2).1, &["list.csv", "line 4: ", cause]);
        assert_eq!(fs::read_to_string(job.path("out.csv")).unwrap(), "earlier");
    }
}

#[test]
fn a_bad_option_is_named() {
    let job = job(SPREAD_OUT);
    for option in ["--time-limit -1", "--time-limit nan", "--threads 0", "--threads 9999", "--effort -1"] {
        let name = option.split(' ').next().unwrap();
        assert_says(&job.output(&format!("pack list.csv {option}"), 2).1, &["invalid value", name]);
    }
    assert_says(&job.output("pack list.csv --output list.csv", 2).1, &["is the input too"]);
}

#[test]
fn a_constraint_counts_under_any_name_that_can_only_mean_it() {
    for name in ["align", "Alignment (bytes)"] {
        let job = job(&format!("id,lower,upper,size,{name}\na,0,2,1000,256\nb,0,2,100,256\n"));
        let report = job.object("pack list.csv", 0);
        assert_eq!((number(&report, "height_bytes"), &report["optimal"]), (1124, &json!(true)), "{name}");
    }
    let job = job("id,lower,upper,size,fixed_offset\na,0,2,8,100\nb,0,2,100,\n");
    job.output("pack list.csv --output out.csv", 0);
    let answer = fs::read_to_string(job.path("out.csv")).unwrap();
    assert_eq!(answer, "id,lower,upper,size,offset\na,0,2,8,100\nb,0,2,100,0\n");
}

#[test]
fn a_column_is_never_ignored_in_silence() {
    let near = job("id,lower,upper,size,Alignment (KiB)\na,0,2,8,4\n");
    assert_says(&near.output("pack list.csv", 2).1, &["line 1", "\"Alignment (KiB)\" is nearly `alignment`"]);
    let other = job("id,dtype,lower,upper,size,\x1b[2J\na,f32,0,2,8,\n");
    let note = r#"Ignored 2 columns: "dtype", "\u{1b}[2J""#;
    assert_says(&other.output("pack list.csv", 0).0, &[note]);
    assert_says(&other.output("pack list.csv --json", 0).1, &[note]);
    assert_eq!(other.object("pack list.csv", 0)["ignored_columns"], json!(["dtype", "\x1b[2J"]));
    assert!(!job(SPREAD_OUT).output("pack list.csv", 0).0.contains("Ignored"));
}
