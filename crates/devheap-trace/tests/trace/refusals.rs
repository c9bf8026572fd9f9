use std::io::{self, Read};

use devheap_trace::{Event, Trace};

const HEADER: &str = "action,id,size,stream\n";

#[track_caller]
fn assert_refused(file: impl Read, line: u64, cause: &str) {
    let error = Trace::read(file).unwrap_err();
    let text = error.to_string();
    assert!(text.starts_with(&format!("line {line}: ")) && text.contains(cause), "{text}");
    assert_eq!(error.line(), Some(line));
}

#[test]
fn a_bad_row_is_named_by_its_line_whatever_the_endings() {
    let cases = [
        ("free,2,,", "unknown id 2"),
        ("record,2,,1", "unknown id 2"),
        ("alloc,1,8,0", "repeated id 1"),
        ("alloc,2,-8,0", "size \"-8\" is negative"),
        ("alloc,2,18446744073709551616,0", "overflows 64 bits"),
        ("alloc,2,18446744073709551615,0", "sum of live sizes"),
        ("alloc,2,1.54E+08,0", "exponent"),
        ("alloc,2,1.25e1,0", "exponent"),
        ("alloc,2,-1.2e1,0", "negative"),
        ("alloc,2,1.000,0", "separator"),
        ("alloc,2,\"1,024\",0", "separator"),
        ("alloc,2,1,024,0", "past the header's last column"),
        ("alloc,2,8MB,0", "not a whole number"),
        ("alloc,2,,0", "the size is missing"),
        ("alloc,2,8", "the stream is missing"),
        (",2,8,0", "the action is missing"),
        ("malloc,2,8,0", "unknown action \"malloc\""),
        ("oom,,,0", "the size is missing"),
        ("action,id,size,stream", "the header is repeated"),
        ("step,,,\"oops", "quote is left open"),
    ];
    for (row, cause) in cases {
        for ending in ["\n", "\r\n", "\r"] {
            for rest in ["", "\n", "\nstep,,,\n"] {
                let file = format!("\n{HEADER}alloc,1,8,0\n\n\n{row}{rest}").replace('\n', ending);
                assert_refused(file.as_bytes(), 6, cause);
            }
        }
    }
}

#[test]
fn a_bad_header_says_what_is_wrong_with_it() {
    assert_eq!(Trace::read(&b""[..]).unwrap_err().to_string(), "the file is empty");
    assert_refused(&b"title\naction;id;bytes;stream\nalloc;1;8;0\n"[..], 2, "no `size` column");
    assert_refused(&b"action,id,size,Size,stream\n"[..], 1, "two `size` columns");
    assert_refused(&b"{\"events\": []}"[..], 1, "expected the header");
}

#[test]
fn a_row_above_the_header_is_not_mistaken_for_a_title() {
    assert_refused(format!("title\nalloc,1,8,0\n{HEADER}").as_bytes(), 2, "expected the header");
}

#[test]
fn text_from_the_file_is_escaped_and_cut_short() {
    let file = format!("{HEADER}\x1b[2J\u{202e}{},1,8,0", "x".repeat(9000));
    let text = Trace::read(file.as_bytes()).unwrap_err().to_string();
    assert!(text.contains(r"\u{1b}[2J\u{202e}") && text.len() < 200, "{text}");
}

#[test]
fn endless_input_is_refused() {
    assert_refused(io::repeat(0), 1, "past the limit");
    assert_refused(HEADER.as_bytes().chain(io::repeat(b' ')), 2, "past the limit");
    assert_refused(format!("{HEADER}\"").as_bytes().chain(io::repeat(b'\n')), 2, "quote");
}

#[test]
fn a_gzip_file_that_is_cut_anywhere_is_refused() {
    let mut file = Vec::new();
    let events = (0..20).map(|id| Event::Alloc { id, size: id * 1000, stream: 0 });
    Trace::from_events(events).unwrap().write_gzipped(&mut file).unwrap();
    for len in 0..file.len() {
        assert!(Trace::read(&file[..len]).is_err(), "cut at {len}");
    }
}
