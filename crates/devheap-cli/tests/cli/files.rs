use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::{Job, expect};

const ROWS: &str = "alloc,18446744073709551615,4096,0 alloc,5,4096,0 free,5 alloc,5,4096,0 alloc,6,0,0";

#[test]
fn placements_list_each_allocation_in_order_under_its_own_id() {
    let job = Job::new(ROWS);
    job.replay("--placements out.csv --min-capacity", 0);
    let text = fs::read_to_string(job.path("out.csv")).unwrap();
    let (ids, addresses): (Vec<_>, Vec<_>) = text.lines().map(|line| line.split_once(',').unwrap()).unzip();
    assert_eq!(ids, ["id", "18446744073709551615", "5", "5", "6"]);
    assert_eq!(addresses[0], "address");
    let [first, second, reused, empty] = [1, 2, 3, 4].map(|row| addresses[row].parse::<u64>().unwrap());
    assert!(first.abs_diff(second) >= 4096);
    assert_eq!((reused, empty), (second, 0));
}

#[test]
fn a_failed_command_leaves_an_existing_file_as_it_was() {
    for (rows, status) in [("alloc,1,8,0 free,2", 2), ("alloc,1,8,0 alloc,2,1073741824,0", 1)] {
        let job = Job::new(rows);
        fs::write(job.path("out.csv"), "precious").unwrap();
        job.replay("--capacity 64MiB --placements out.csv", status);
        assert_eq!(fs::read_to_string(job.path("out.csv")).unwrap(), "precious");
        assert_eq!(fs::read_dir(job.path("")).unwrap().count(), 2);
    }
}

#[test]
fn an_output_file_keeps_its_links_and_permissions() {
    let job = Job::new(ROWS);
    File::create(job.path("real.csv")).unwrap().set_permissions(Permissions::from_mode(0o640)).unwrap();
    symlink("real.csv", job.path("link.csv")).unwrap();
    job.replay("--placements link.csv", 0);
    assert!(job.path("link.csv").is_symlink());
    assert!(fs::read_to_string(job.path("real.csv")).unwrap().starts_with("id,address\n"));
    assert_eq!(fs::metadata(job.path("real.csv")).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn an_unusable_output_path_is_refused() {
    let job = Job::new(ROWS);
    for (path, cause) in
        [("./trace.csv", "is the input"), (".", "is a folder"), ("no/out.csv", "cannot write")]
    {
        let (out, err) = job.replay(&format!("--placements {path}"), 2);
        assert!(out.is_empty() && err.contains(cause), "{err}");
    }
}

#[test]
fn a_trace_can_come_from_standard_input() {
    let job = Job::new(ROWS);
    let piped =
        job.command("replay - --json").stdin(File::open(job.path("trace.csv")).unwrap()).output().unwrap();
    assert_eq!(expect(piped, 0), job.replay("--json", 0));
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let job = Job::new(ROWS);
    let (_, err) = expect(job.command("replay trace.csv").stdout(writer).output().unwrap(), 0);
    assert_eq!(err, "");
}
