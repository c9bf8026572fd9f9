use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use crate::{Job, assert_says, expect};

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
    symlink("loop", job.path("loop")).unwrap();
    for (path, cause) in [
        ("./trace.csv", "is the input"),
        (".", "is a folder"),
        ("no/", "is a folder"),
        ("no/out.csv", "cannot write"),
        ("loop", "cannot write"),
    ] {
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

/// Every output of every subcommand: its command line, its input among the stored files, and how it begins.
const OUTPUTS: [(&str, &str, &str); 7] = [
    ("replay IN --placements OUT", "trace.csv", "id,address\n"),
    ("replay IN --report OUT", "trace.csv", "<!"),
    ("run IN --timeline OUT", "graph.json", "event,id,"),
    ("run IN --report OUT", "graph.json", "<!"),
    ("pack IN --output OUT", "buffers.csv", "id,lower,"),
    ("convert IN OUT --to trace", "trace.csv", "action,id,"),
    ("convert timeline.csv OUT --to perfetto --graph IN", "graph.json", "{"),
];

fn command_line(pattern: &str, input: &str, output: &str) -> String {
    pattern.replace("IN", input).replace("OUT", output)
}

impl Job {
    /// Runs a command line that has a shell's redirections.
    #[track_caller]
    fn shell(&self, line: &str, status: i32) -> (String, String) {
        let mut shell = Command::new("sh");
        shell.current_dir(&self.0).args(["-c", &format!("\"$0\" {line}"), env!("CARGO_BIN_EXE_devheap")]);
        expect(shell.output().unwrap(), status)
    }

    fn contents(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn file_count(&self) -> usize {
        fs::read_dir(&self.0).unwrap().count()
    }
}

#[test]
fn an_output_that_the_shell_has_open_is_added_to() {
    let job = Job::stored();
    for (pattern, input, start) in OUTPUTS {
        for output in ["/dev/stdout >>log", "/dev/stderr 2>>log", "/dev/fd/3 3>>log", "log >>log"] {
            fs::write(job.path("log"), "earlier\n").unwrap();
            let line = command_line(pattern, input, output);
            job.shell(&line, 0);
            assert!(job.contents("log").starts_with(&format!("earlier\n{start}")), "{line}");
        }
    }
}

#[test]
fn an_output_and_the_report_share_standard_output_without_overwriting_each_other() {
    let job = Job::new(ROWS);
    let (report, _) = job.replay("--placements out.csv", 0);
    let both = job.contents("out.csv") + &report;
    assert_eq!(job.replay("--placements /dev/stdout", 0).0, both);
    job.shell("replay trace.csv --placements /dev/stdout >log", 0);
    assert_eq!(job.contents("log"), both);
}

#[test]
fn an_input_is_not_replaced_under_any_name() {
    let job = Job::stored();
    for (pattern, input, _) in OUTPUTS {
        let before = job.contents(input);
        for (read, written) in [("-", input), ("/dev/stdin", input), ("-", "/dev/stdin")] {
            let line = format!("{} <{input}", command_line(pattern, read, written));
            assert_says(&job.shell(&line, 2).1, &["is the input too"]);
            assert_eq!(job.contents(input), before, "{line}");
        }
    }
}

#[test]
fn a_link_to_a_file_that_is_not_there_yet_is_written_through() {
    let job = Job::stored();
    fs::create_dir(job.path("results")).unwrap();
    symlink("results/latest", job.path("link")).unwrap();
    symlink("first", job.path("results/latest")).unwrap();
    let usual = File::create(job.path("usual")).unwrap().metadata().unwrap().permissions();
    for (pattern, input, start) in OUTPUTS {
        job.output(&command_line(pattern, input, "link"), 0);
        assert!(job.path("link").is_symlink() && job.path("results/latest").is_symlink());
        assert!(job.contents("results/first").starts_with(start), "{pattern}");
        assert_eq!(fs::metadata(job.path("results/first")).unwrap().permissions(), usual);
        fs::remove_file(job.path("results/first")).unwrap();
    }
    assert_says(&job.replay("--placements link --report results/first", 2).1, &["the same file"]);
}

/// A standard output on which the first write blocks, and its other end.
fn full_socket() -> (OwnedFd, UnixStream) {
    let (mut near, far) = UnixStream::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    let full = std::iter::repeat_with(|| near.write(&[0; 4096])).find_map(Result::err).unwrap();
    assert_eq!(full.kind(), ErrorKind::WouldBlock);
    near.set_nonblocking(false).unwrap();
    (near.into(), far)
}

/// Whether a process has a file open that begins like this.
fn has_written(process: u32, start: &str) -> bool {
    let mut open = fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten().map(|entry| entry.path());
    open.any(|path| {
        let is_draft = path.read_link().is_ok_and(|target| target.extension().is_none()) && path.is_file();
        is_draft && fs::read(path).is_ok_and(|bytes| bytes.starts_with(start.as_bytes()))
    })
}

#[test]
fn a_signal_leaves_the_old_output_and_no_other_file() {
    let job = Job::stored();
    fs::write(job.path("out"), "precious").unwrap();
    let files = job.file_count();
    for (pattern, input, start) in OUTPUTS {
        // SIGINT and SIGHUP end the command in the same way, but whoever runs the tests may be ignoring them.
        for signal in [15, 9] {
            // The command prints its report after it has written its output, and before that replaces the old one.
            let (stdout, _unread) = full_socket();
            let mut child = job.command(&command_line(pattern, input, "out")).stdout(stdout).spawn().unwrap();
            while !has_written(child.id(), start) {
                assert_eq!(child.try_wait().unwrap(), None, "{pattern}");
                std::thread::sleep(Duration::from_millis(2));
            }
            Command::new("sh").arg("-c").arg(format!("kill -{signal} {}", child.id())).status().unwrap();
            assert_eq!(child.wait().unwrap().signal(), Some(signal));
            assert_eq!((job.file_count(), job.contents("out").as_str()), (files, "precious"), "{pattern}");
        }
    }
}

#[test]
fn a_gzipped_recording_that_was_never_finished_replays_with_a_warning() {
    let job = Job::empty();
    let mut writer = devheap_trace::TraceWriter::gzipped(File::create(job.path("live")).unwrap()).unwrap();
    writer.push(devheap_trace::Event::Alloc { id: 1, size: 4096, stream: 0 }).unwrap();
    writer.flush().unwrap();
    fs::copy(job.path("live"), job.path("trace.csv")).unwrap();

    assert_eq!(job.json("", 0)["peak_live_bytes"], 4096);
    assert_says(&job.replay("", 0).0, &["Warning: The gzip data stops at line 3"]);
    assert_says(&job.output("convert trace.csv whole.csv", 0).1, &["Warning: The gzip data stops"]);
    assert_eq!(job.contents("whole.csv"), "action,id,size,stream\nalloc,1,4096,0\n");
}
