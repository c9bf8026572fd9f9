//! Lists of buffers to pack.

use std::io::{self, Read};

use devheap_trace::buffers::{BufferList, Entry};
use devheap_trace::limits::{MAX_BUFFER_CELLS, MAX_BUFFER_GAPS, MAX_BUFFER_TEXT_BYTES, MAX_BUFFERS};

fn entries(file: &str) -> Vec<Entry> {
    BufferList::read(file.as_bytes()).unwrap().entries().to_vec()
}

fn answer(file: &str, offsets: &[u64]) -> String {
    let mut out = Vec::new();
    BufferList::read(file.as_bytes()).unwrap().write(offsets, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn refusal(file: impl Read) -> String {
    BufferList::read(file).unwrap_err().to_string()
}

#[test]
fn every_name_of_a_column_reads_the_same() {
    let usual = entries("id,lower,upper,size\na,-2,5,64\n");
    assert_eq!((&usual[0].id[..], usual[0].lifetime.clone(), usual[0].size), ("a", -2..5, 64));
    assert_eq!((usual[0].alignment, usual[0].offset, usual[0].hint), (1, None, None));
    for file in [
        "buffer,start,upper,size\na,-2,5,64",
        "Size;END;Begin;Buffer_Id\r\n64;4;-2.0;\"a\"\r\n",
        "Buffer ID,lower,upper,Size (bytes)\na,-2,5,64",
        "id,lower,upper,size_bytes,size,size_kib\na,-2,5,7,64,0",
        "id,lower,upper,size,alignment,offset,hint,gaps\na,-2,5,0x40,,,,\n",
        "id,lower,upper,size,alignment,offset,hint,gaps\na,-2,5,64,1,-1,-1.0\n",
    ] {
        assert_eq!(entries(file), usual, "{file}");
    }
}

#[test]
fn constraints_are_read_and_an_inclusive_end_applies_to_gaps() {
    for (upper, extra) in [("upper", 0), ("end", 1)] {
        let header = format!("id,lower,{upper},size,alignment,offset,hint,gaps");
        let entry = &entries(&format!("{header}\na,-9,9,64,16,32,0,-5--3  2-4@8:24\n"))[0];
        assert_eq!((entry.alignment, entry.offset, entry.hint), (16, Some(32), Some(0)));
        let gaps: Vec<_> = entry.gaps.iter().map(|gap| (gap.time.clone(), gap.bytes.clone())).collect();
        assert_eq!(gaps, [(-5..-3 + extra, 0..0), (2..4 + extra, 8..24)]);
    }
}

#[test]
fn an_empty_line_does_not_end_the_file() {
    let read = entries("Buffers of 3 layers\nid,lower,upper,size\na,0,1,1\n\n,,,\nb,0,1,1\n");
    assert_eq!(read.iter().map(|entry| entry.line).collect::<Vec<_>>(), [3, 6]);
}

#[test]
fn the_answer_keeps_every_cell_and_adds_or_replaces_the_offset() {
    assert_eq!(
        answer("Id;start;end;size;note;\n007;0;1;8;a,b;\n7;0;1;8\n", &[0, 8]),
        "Id,start,end,size,note,offset\n007,0,1,8,\"a,b\",0\n7,0,1,8,,8\n"
    );
    assert_eq!(
        answer("offset,id,lower,upper,size\n-1,\"a \"\"b\"\"\nc\",0,1,8\n", &[16]),
        "offset,id,lower,upper,size\n16,\"a \"\"b\"\"\nc\",0,1,8\n"
    );
    let list = BufferList::read(&b"id,lower,upper,size\n"[..]).unwrap();
    assert_eq!(list.write(&[0], io::sink()).unwrap_err().kind(), io::ErrorKind::InvalidInput);
}

#[test]
fn a_bad_row_is_refused_with_its_line_and_cause() {
    for (row, cause) in [
        ("a,5,6,1", "repeated id \"a\": line 2 has it too"),
        ("b,5,4,1", "buffer \"b\" ends at 4, before it starts at 5"),
        ("b,0,9223372036854775807,1", "end \"9223372036854775807\" overflows"),
        ("b,-9223372036854775809,0,1", "lower \"-9223372036854775809\" overflows"),
        ("b,0,1.5,1", "end \"1.5\" has a separator"),
        ("b,0,1,18446744073709551616", "size \"18446744073709551616\" overflows"),
        ("b,0,1,-1", "size \"-1\" is negative"),
        ("b,0,1", "the size is missing"),
        (",0,1,1", "the id is missing"),
        ("b,0,1,1,top", "offset \"top\" is not a whole number"),
        ("b,0,9,1,,1-2 5-4", "gap \"5-4\" is not"),
        ("b,0,9,1,,1-2@1", "gap \"1-2@1\" is not"),
        ("b,0,9,1,,1-2@1:0", "gap \"1-2@1:0\" is not"),
        ("b,0,9,1,,-3", "gap \"-3\" is not"),
    ] {
        let error = refusal(format!("id,lower,end,size,offset,gaps\na,0,1,1\n\n{row}\n").as_bytes());
        assert!(error.starts_with(&format!("line 4: {cause}")), "{error}");
    }
}

#[test]
fn a_row_of_totals_is_not_taken_for_a_buffer() {
    let file = |size| format!("id,lower,upper,size\na,0,1,8\nb,1,2,16\nTotal,1,3,{size}\n");
    assert!(refusal(file(24).as_bytes()).starts_with("line 4: row \"Total\" looks like the sum"));
    assert_eq!(entries(&file(16)).len(), 3);
}

#[test]
fn a_header_that_could_be_misread_is_refused() {
    for (file, cause) in [
        ("id,lower,upper,end,size\n", "both `upper` and `end`"),
        ("id,lower,upper,size,align,alignment\n", "both `align` and `alignment`"),
        ("id,lower,upper,size,offset,Offset (bytes)\n", "\"Offset (bytes)\" is a second `offset`"),
        ("id,lower,upper,Size (KiB)\na,0,1,1\n", "no `size` column"),
        ("id,start,start,upper,size\n", "two `start` columns"),
        ("id,lower,size\na,0,1\n", "no `upper` column"),
        ("a,-3,-1,8\nid,lower,upper,size\n", "expected the header of a list of buffers"),
    ] {
        let error = refusal(file.as_bytes());
        assert!(error.starts_with("line 1: ") && error.contains(cause), "{error}");
    }
}

fn with_column(name: &str) -> String {
    format!("id,lower,upper,size,{name}\na,0,1,8,64\n")
}

#[test]
fn a_constraint_is_read_under_a_name_that_can_only_mean_it() {
    for (usual, names) in [
        ("alignment", &["align", "ALIGN", "Alignment (bytes)", "alignment_bytes", "Align [B]"][..]),
        (
            "offset",
            &["fixed_offset", "Fixed Offset", "fixedOffset", "fixed-offset (bytes)", "offset in bytes"],
        ),
        ("hint", &["Hint (bytes)"]),
    ] {
        for name in names {
            assert_eq!(entries(&with_column(name)), entries(&with_column(usual)), "{name}");
        }
    }
}

#[test]
fn a_column_that_is_nearly_a_constraint_is_refused() {
    for (usual, names) in [
        (
            "alignment",
            &["alignmnet", "algin", "aligned", "min_alignment", "Alignment (bits)", "log2align"][..],
        ),
        ("offset", &["offsets", "ofset", "pinnedOffset", "Offset (KiB)", "offset (us)"]),
        ("hint", &["hints", "placement hint"]),
        ("gaps", &["gap", "idle_gaps"]),
    ] {
        for name in names {
            let error = refusal(with_column(name).as_bytes());
            assert!(error.starts_with(&format!("line 1: column {name:?} is nearly `{usual}`")), "{error}");
        }
    }
}

#[test]
fn other_columns_are_ignored_and_named() {
    let names = ["assignment", "onset", "maps", "int", "size_mb", "Unnamed: 0", "file_offset"];
    let file =
        format!(",id,lower,upper,size,offset,{}\n0,a,0,1,8,,{}\n", names.join(","), ["64"; 7].join(","));
    let list = BufferList::read(file.as_bytes()).unwrap();
    assert_eq!(list.ignored_columns(), names);
    assert_eq!(list.entries(), entries("id,lower,upper,size\na,0,1,8\n"));
}

/// A file that never ends, whose rows have distinct ids and otherwise the same cells.
struct Endless {
    unread: io::Cursor<String>,
    rows: u64,
    rest_of_row: String,
}

impl Read for Endless {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.unread.position() == self.unread.get_ref().len() as u64 {
            self.rows += 1;
            self.unread = io::Cursor::new(format!("{},0,0,0,{}\n", self.rows, self.rest_of_row));
        }
        self.unread.read(out)
    }
}

#[test]
fn reading_stops_at_each_limit() {
    for (columns, rest_of_row, limit) in [
        ("note".into(), String::new(), format!("{MAX_BUFFERS} buffers")),
        ("gaps".into(), "0-0 ".repeat(1000), format!("{MAX_BUFFER_GAPS} gaps")),
        ("note,".repeat(1000), String::new(), format!("{MAX_BUFFER_CELLS} cells")),
        ("note".into(), "x".repeat(60_000), format!("{MAX_BUFFER_TEXT_BYTES} bytes")),
    ] {
        let unread = io::Cursor::new(format!("id,lower,upper,size,{columns}\n"));
        let error = refusal(Endless { unread, rows: 0, rest_of_row });
        assert!(error.contains(&format!("past the limit of {limit}")), "{error}");
    }
}
