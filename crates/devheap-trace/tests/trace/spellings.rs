use std::io::{self, Read, Write};

use devheap_trace::{Event, Trace};
use flate2::write::GzEncoder;

const CLEAN: &str = "action,id,size,stream\nalloc,1,4096,0\nrecord,1,,16\nstep,,,\nfree,1,,\n";
const EVENTS: [Event; 4] = [
    Event::Alloc { id: 1, size: 4096, stream: 0 },
    Event::Record { id: 1, stream: 16 },
    Event::Step,
    Event::Free { id: 1 },
];

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(bytes).unwrap();
    gzip.finish().unwrap()
}

/// Gives one byte at a time, as a slow pipe may.
pub(crate) struct Trickle<'a>(pub(crate) &'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(1).read(out)
    }
}

#[track_caller]
fn assert_reads_the_same(file: impl AsRef<[u8]>) {
    for file in [file.as_ref(), &gzip(file.as_ref())] {
        for trace in [Trace::read(file), Trace::read(Trickle(file))] {
            assert_eq!(trace.unwrap().events().collect::<Vec<_>>(), EVENTS);
        }
    }
}

#[test]
fn line_endings_and_empty_rows_do_not_matter() {
    for ending in ["\n", "\r\n", "\r", "\r\r\n", "\n\n", "\n  \n", "\n,,,\n", ",,\n"] {
        assert_reads_the_same(CLEAN.replace('\n', ending));
    }
    assert_reads_the_same(CLEAN.trim_end());
}

#[test]
fn a_byte_order_mark_names_the_encoding() {
    let marked = format!("\u{feff}{CLEAN}");
    assert_reads_the_same(&marked);
    assert_reads_the_same(marked.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
}

#[test]
fn delimiters_padding_quotes_and_case_do_not_matter() {
    for delimiter in [";", "\t", "|", ", ", " ; "] {
        assert_reads_the_same(CLEAN.replace(',', delimiter));
    }
    for delimiter in ["\",\"", "\", \""] {
        let quoted = CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', delimiter)));
        assert_reads_the_same(quoted.collect::<String>());
    }
    assert_reads_the_same(CLEAN.to_uppercase());
}

#[test]
fn a_title_above_the_header_is_skipped() {
    for title in ["Run 7, \"big\n\n", "sep=,\n", "# size, id\n", "Trace,,,\n,,,\n"] {
        assert_reads_the_same(format!("{title}{CLEAN}"));
    }
}

#[test]
fn columns_are_found_by_name_and_others_are_ignored() {
    assert_reads_the_same(
        b",Stream,note,size,id,action\n0,0,\"a, b\nc\",4096,1,alloc\n1,16,caf\xe9,,1,record\n2,,,,,step\n3,,,,1,free",
    );
}

#[test]
fn a_name_may_have_its_unit_but_the_very_name_comes_first() {
    assert_reads_the_same(CLEAN.replace("size", "Size (bytes)"));
    assert_reads_the_same(
        "action,id,size_bytes,size,stream\nalloc,1,7,4096,0\nrecord,1,,,16\nstep\nfree,1\n",
    );
}

#[test]
fn cells_that_an_action_does_not_use_may_be_absent_or_filled() {
    assert_reads_the_same("action,id,size,stream\nalloc,1,4096,0\nrecord,1,NA,16\nstep\nfree,1,4096,0\n");
}

#[test]
fn whole_floats_and_hexadecimal_are_numbers() {
    assert_reads_the_same("action,id,size,stream\nalloc,1.0,4096.00,0.0\nrecord,0x1,,0X10\nstep\nfree,01\n");
    assert_reads_the_same(
        "action,id,size,stream\nalloc,1e0,4.096E+03,0\nrecord,1,,1.600e+01\nstep\nfree,1\n",
    );
}

#[test]
pub(crate) fn gzip_members_are_read_one_after_the_other() {
    let (start, end) = CLEAN.as_bytes().split_at(30);
    let trace = Trace::read(&[gzip(start), gzip(end)].concat()[..]).unwrap();
    assert_eq!(trace.events().collect::<Vec<_>>(), EVENTS);
}

#[test]
fn a_header_alone_is_an_empty_trace() {
    assert!(Trace::read(&b"action,id,size,stream"[..]).unwrap().rows().is_empty());
}

#[test]
fn rows_remember_their_lines() {
    let trace =
        Trace::read(&b"title\r\naction,id,size,stream\r\nstep\r\nstep\r\n\r\n,,\r\nstep"[..]).unwrap();
    assert_eq!([0, 1, 2, 3].map(|row| trace.line_of(row)), [Some(3), Some(4), Some(7), None]);
}
