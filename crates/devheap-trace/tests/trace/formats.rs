//! Telling a file's format by its contents.

use std::io::{self, Read};

use devheap_trace::{Event, Format, History};

use crate::spellings::{Trickle, gzip};

const TRACE: &[u8] = include_bytes!("../seeds/trace/plain.csv");
const RMM_LOG: &[u8] = include_bytes!("../seeds/rmm/streams.csv");
const SNAPSHOT: &[u8] = include_bytes!("../seeds/snapshot/whole.pickle");
const FILES: [(&[u8], Format); 3] =
    [(TRACE, Format::Trace), (RMM_LOG, Format::RmmLog), (SNAPSHOT, Format::Snapshot)];

fn refusal(file: impl Read, device: Option<usize>) -> String {
    History::read(file, device).unwrap_err().to_string()
}

#[test]
fn each_format_is_known_plain_or_gzipped_and_from_a_pipe() {
    for (file, format) in FILES {
        for file in [file, &gzip(file)] {
            let history = History::read(Trickle(file), Some(0)).unwrap();
            assert_eq!((history.format, history.trace.ooms()), (format, 1));
        }
    }
}

#[test]
fn a_failed_request_is_read_from_a_trace() {
    let trace = History::read(TRACE, None).unwrap().trace;
    assert_eq!(trace.events().nth(3), Some(Event::Oom { size: 1 << 20, stream: 1 }));
    assert_eq!(trace.peak_live_bytes(), 4096 + 65536);
}

#[test]
fn a_file_without_devices_has_only_device_0() {
    assert!(refusal(TRACE, Some(1)).starts_with("there is no device 1: a trace"));
    assert!(refusal(RMM_LOG, Some(2)).starts_with("there is no device 2: an RMM log"));
}

#[test]
fn a_foreign_file_is_named() {
    let tar = [&b"trace.csv"[..], &[0; 248], b"ustar  \0", &[0; 247], TRACE].concat();
    let stored_zip = [&b"PK\x03\x04\x0a\0\0\0\0\0trace.csv"[..], TRACE].concat();
    let cases: [(&[u8], &str); 25] = [
        (b"", "empty"),
        (b"\r\n\n", "empty"),
        (b"PK\x03\x04\0\0\x08\x08archive/data.pkl", "zip archive"),
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.", "checkpoint"),
        (b"\x28\xb5\x2f\xfd\x04\x58", "zstd"),
        (b"\xfd7zXZ\0\0\x04", "xz"),
        (b"BZh91AY&SY", "bzip2"),
        (&tar, "tar archive"),
        (&stored_zip, "zip archive"),
        (b"\x04\x22\x4d\x18\x64\x40", "lz4"),
        (b"7z\xbc\xaf\x27\x1c\0\x04", "7z archive"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "workbook"),
        (b"SQLite format 3\0", "sqlite"),
        (b"(dp0\nVsegments\np1\n(lp2\ns.", "protocol 0 or 1"),
        (b"ccollections\nOrderedDict\np0\n(tRp1\n.", "nothing in it was run"),
        (b"{\n  \"schemaVersion\": 1,\n  \"traceEvents\": []\n}", "profiler"),
        (include_bytes!("../seeds/graph/tiny.json"), "op graph"),
        (b"\xef\xbb\xbf[{\"action\": \"alloc\", \"size\": 8}]", "this is JSON"),
        (b"\n<!DOCTYPE html>\n<html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "Git LFS"),
        (b"[  4101][09:15:02:000011][error ] maximum pool size exceeded\n", "RMM's debug log"),
        (b"Event Type,Device ID,Address,Stream,Size (bytes)\nAlloc,0,0x7f00,0,8\n", "before 2020"),
        (b"a\0c\0t\0i\0o\0n\0", "UTF-16"),
        (b"\x7fELF\x02\x01\x01\0\0\0", "binary"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary data of the type image/png"),
    ];
    for (file, cause) in cases {
        for file in [file, &gzip(file)] {
            let error = History::read(file, None).unwrap_err();
            assert!(error.to_string().contains(cause) && error.line().is_none(), "{cause}: {error}");
        }
    }
    assert!(refusal(&gzip(&gzip(TRACE))[..], None).contains("gzipped twice"));
}

#[test]
fn a_title_that_starts_as_another_kind_of_file_does_is_only_a_title() {
    for title in ["BM25 ranker", "MZ-3", "ID3 trees", "SQLite run", "BZh", "<b>run 7</b>"] {
        let file = format!("{title}\naction,id,size,stream\nalloc,1,8,0\n");
        assert_eq!(History::read(file.as_bytes(), None).unwrap().trace.peak_live_bytes(), 8, "{title}");
    }
    assert!(refusal(&b"BM25 ranker\nnotes\n"[..], None).contains("expected the header"));
}

#[test]
fn a_title_that_looks_foreign_hides_no_fault_in_the_header() {
    assert!(refusal(&b"[run 7]\naction,id,bytes,stream\n"[..], None).contains("no `size` column"));
}

#[test]
fn gzip_that_is_cut_or_damaged_is_refused_in_every_format() {
    for (file, _) in FILES {
        let mut file = gzip(file);
        for len in 2..file.len() {
            let error = refusal(&file[..len], None);
            assert!(error.contains("gzip data is cut short"), "cut at {len}: {error}");
        }
        let checksum = file.len() - 8;
        file[checksum] ^= 1;
        assert!(refusal(&file[..], None).contains("gzip data is damaged"));
    }
}

#[test]
fn endless_input_is_refused() {
    assert!(refusal(io::repeat(0), None).contains("binary"));
    assert!(refusal(RMM_LOG.chain(io::repeat(b'0')), None).starts_with("line 11: the row is past the limit"));
}
