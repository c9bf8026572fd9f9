use devheap_trace::Event::{self, Alloc, Free, Oom, Record};
use devheap_trace::{Format, History};

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

/// A log of calls, each as `thread,action,pointer,size,stream`.
fn log(calls: &[&str]) -> String {
    let rows = calls.iter().map(|call| call.replacen(',', ",10:02:03.000456,", 1) + "\n");
    HEADER.to_owned() + &rows.collect::<String>()
}

fn read(file: impl AsRef<[u8]>) -> (Vec<Event>, Vec<String>) {
    let history = History::read(file.as_ref(), None).unwrap();
    assert_eq!(history.format, Format::RmmLog);
    (history.trace.events().collect(), history.warnings)
}

#[track_caller]
fn assert_reads(calls: &[&str], events: &[Event]) {
    assert_eq!(read(log(calls)), (events.to_vec(), vec![]));
}

#[test]
fn blocks_are_numbered_in_order_though_pointers_return() {
    assert_reads(
        &["9,allocate,0x7f00,100,0", "9,free,0x7f00,100,0x1", "9,allocate,0x7f00,300,0"],
        &[Alloc { id: 0, size: 100, stream: 0 }, Free { id: 0 }, Alloc { id: 1, size: 300, stream: 0 }],
    );
}

#[test]
fn a_failure_is_a_request_but_is_never_live() {
    for call in
        ["9,allocate failure,(nil),900,0xa0", "9,allocate failure,0x0,900,0xa0", "9,allocate,0x0,900,0xa0"]
    {
        assert_reads(&[call], &[Oom { size: 900, stream: 1 }]);
    }
}

#[test]
fn empty_blocks_and_null_pointers_leave_no_mark() {
    let calls = [
        "9,allocate,(nil),0,0",
        "9,allocate,0x0,0,0",
        "9,allocate,0x100,0,0",
        "9,allocate,0x200,8,0",
        "9,free,(nil),0,0",
        "9,free,0x0,8,0",
        "9,free,0x100,0,0",
    ];
    assert_reads(&calls, &[Alloc { id: 0, size: 8, stream: 0 }]);
}

#[test]
fn the_default_stream_has_several_names_and_each_thread_has_its_own() {
    let streams = [
        ("1", "0", 0),
        ("1", "0x0", 0),
        ("2", "0x1", 0),
        ("2", "(nil)", 0),
        ("1", "0x2", 1),
        ("3", "0x2", 2),
        ("1", "0x3", 3),
        ("3", "0x3", 3),
        ("1", "0x2", 1),
    ];
    let calls = streams.map(|(thread, stream, _)| format!("{thread},allocate failure,(nil),8,{stream}"));
    assert_reads(&calls.each_ref().map(String::as_str), &streams.map(|(.., stream)| Oom { size: 8, stream }));
}

#[test]
fn a_free_on_another_stream_is_a_use_there() {
    for (alloc, free) in
        [("1,allocate,0x10,8,0xa0", "1,free,0x10,8,0xb0"), ("1,allocate,0x10,8,0x2", "2,free,0x10,8,0x2")]
    {
        assert_reads(
            &[alloc, free],
            &[Alloc { id: 0, size: 8, stream: 1 }, Record { id: 0, stream: 2 }, Free { id: 0 }],
        );
    }
}

#[test]
fn rows_know_their_lines() {
    let file =
        log(&["1,allocate,(nil),0,0", "1,allocate,0x10,8,0", "1,free,0x10,8,0xb0", "1,allocate,0x10,8,0"]);
    let trace = History::read(file.as_bytes(), None).unwrap().trace;
    assert_eq!([0, 1, 2, 3].map(|row| trace.line_of(row).unwrap()), [3, 4, 4, 5]);
}

#[test]
fn frees_from_before_the_log_are_counted_in_one_warning() {
    let (events, warnings) = read(log(&["1,allocate,0x10,8,0", "1,free,0x20,100,0", "1,free,0x30,23,0"]));
    assert_eq!(events, [Alloc { id: 0, size: 8, stream: 0 }]);
    assert!(
        matches!(&warnings[..], [text] if text.starts_with("Line 3 frees") && text.contains("2 such lines, 123 bytes"))
    );
}

#[test]
fn a_pointer_that_is_allocated_twice_was_freed_between() {
    let (events, warnings) = read(log(&["1,allocate,0x10,8,0", "1,allocate,0x10,16,0", "1,free,0x10,16,0"]));
    let [first, second] = [(0, 8), (1, 16)].map(|(id, size)| Alloc { id, size, stream: 0 });
    assert_eq!(events, [first, Free { id: 0 }, second, Free { id: 1 }]);
    assert!(matches!(&warnings[..], [text] if text.starts_with("Line 3 allocates")));
}

#[test]
fn a_log_with_no_allocations_says_so() {
    assert!(matches!(&read(HEADER).1[..], [text] if text.contains("no allocations")));
}

#[test]
fn a_log_that_is_cut_anywhere_is_read_to_its_last_whole_line() {
    let file = log(&[
        "71,allocate,0x7f20,65536,0x55a0c",
        "71,allocate,0x7f10,4096,0x55a0",
        "71,allocate,0x7f50,256,0",
        "71,allocate,0x7f30,1024,0x1f0",
        "72,allocate failure,(nil),123456,0x2",
        "71,allocate,0x7f40,512,0x55a0c",
        "71,free,0x7f10,4096,0x55a0",
    ]);
    let (all, _) = read(&file);
    for len in HEADER.len()..file.len() {
        let (start, rest) = file.split_at(len);
        let (events, warnings) = read(start);
        let ended = start.matches('\n').count() - 1;
        assert!(events == all[..ended] || (rest.starts_with('\n') && events == all[..=ended]), "{start}");
        let is_warned =
            warnings.iter().any(|text| text.starts_with(&format!("Line {} has no ending", ended + 2)));
        assert_eq!(is_warned, !start.ends_with('\n'), "{start}");
    }
    assert_eq!(read(file + "\0\0\0\0").0, all);
}

#[test]
fn a_last_line_that_lacks_only_its_ending_is_kept() {
    let files = [
        log(&["1,allocate,0x10,8,0", "1,allocate,0x20,8,0"]),
        log(&["1,allocate,0x10,8,0xa0", "1,allocate,0x20,8,0xa0"]),
        log(&["1,allocate,0x10,8,0xa0", "1,allocate,0x20,8,0", "1,free,0x20,8,0"]),
        "Stream,Action,Pointer,Size\n0xa0,allocate,0x10,8\n".to_owned(),
    ];
    for file in files {
        assert_eq!(read(file.trim_end()).0, read(&file).0, "{file}");
    }
}

#[test]
fn a_log_reads_the_same_as_people_save_it() {
    let file = log(&["1,allocate,0xab00,8,0x2", "1,allocate failure,(nil),9,0", "2,free,0xab00,8,0x2"]);
    let utf16 = format!("\u{feff}{file}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let spellings = [
        file.replace('\n', "\r\n\r\n"),
        file.replace(',', " ; "),
        file.replace("free", "deallocate"),
        file.to_uppercase(),
        format!("[run 7] <big>\n{file}"),
    ];
    for spelling in spellings.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(read(spelling), read(&file));
    }
}

#[test]
fn a_bad_log_is_refused_at_its_line() {
    let cases = [
        (log(&["1,malloc,0x10,8,0"]), "line 2: unknown action \"malloc\"; expected allocate"),
        (log(&["1,allocate,0x10", "1,free,0x10,8,0"]), "line 2: the Size is missing"),
        (log(&["1,allocate,7f00,8,0"]), "line 2: Pointer \"7f00\" is not a whole number"),
        (log(&["1,allocate,0x10,8,0"]).repeat(2), "line 3: the header is repeated"),
        ("Action,Pointer,Size,Stream\nallocate,0x10,8,0x2\n".to_owned(), "line 2: the Thread is missing"),
        (HEADER.replace("Pointer", "Address"), "line 1: the header has no `Pointer` column; an RMM log has"),
        ("1,10:02:03.000456,allocate,0x10,8,0\n".to_owned(), "line 1: expected the header"),
    ];
    for (file, start) in cases {
        let error = History::read(file.as_bytes(), None).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}
