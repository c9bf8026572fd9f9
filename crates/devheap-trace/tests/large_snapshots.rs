//! What a large snapshot costs to read. The peak is the process's, so this is a test program of its own.

#![cfg(target_os = "linux")]

use std::io::{self, Read, Write};
use std::{fs, thread};

use devheap_trace::History;

/// Memo entries 0 to 9.
const WORDS: [&str; 10] = [
    "action",
    "addr",
    "size",
    "stream",
    "time_us",
    "frames",
    "alloc",
    "free_requested",
    "free_completed",
    "name",
];

/// Memo entry 10.
const FRAME: &[u8] = b"}\x94h\x09h\x09s";

/// A block's three events as Python pickles them, with a stack of this depth, or with no such key.
fn life(depth: Option<usize>) -> Vec<u8> {
    let wide = b"\x8a\x06\0\0\0\0\0\x7f";
    let frames =
        depth.map_or(Vec::new(), |depth| [b"h\x05]\x94(", &*b"j\x0a\0\0\0".repeat(depth), b"e"].concat());
    let event = |action: u8| {
        let parts: [&[u8]; 8] =
            [b"}\x94(h\0h", &[action], b"h\x01", wide, b"h\x02M\0\x02h\x03K\0h\x04", wide, &frames, b"u"];
        parts.concat()
    };
    [6, 7, 8].map(event).concat()
}

/// A file whose history is `batch`, that many times. It is never whole in memory.
fn snapshot(batch: Vec<u8>, times: usize) -> impl Read {
    let (file, mut out) = io::pipe().unwrap();
    thread::spawn(move || {
        let text = |word: &str| [b"\x8c", &[word.len() as u8][..], word.as_bytes()].concat();
        let words = WORDS.map(|word| [text(word), vec![0x94]].concat()).concat();
        out.write_all(&[b"\x80\x04(", &*words, FRAME, b"1}", &text("device_traces"), b"]]"].concat())?;
        let batch = [b"(", &*batch, b"e"].concat();
        (0..times).try_for_each(|_| out.write_all(&batch))?;
        out.write_all(b"as.")
    });
    file
}

fn peak_resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[test]
fn a_snapshot_is_read_in_three_times_its_size() {
    let before = peak_resident_bytes();
    let long_note = [b"}(h\0h\x09h\x09X\0\0\x10\0", &[b'x'; 1 << 20][..], b"u"].concat();
    // From the smallest file up, since the peak never falls. The last takes over 1 GiB to hold.
    let files = [
        (life(None).repeat(333), 1000),
        (life(Some(120)).repeat(333), 80),
        ([life(None).repeat(333), long_note].concat(), 1100),
    ];
    for (batch, times) in files {
        let size = batch.len() * times;
        let history = History::read(snapshot(batch, times), None).unwrap();
        assert_eq!(history.trace.rows().len(), 2 * 333 * times);
        let used = peak_resident_bytes() - before;
        assert!(used <= 3 * size, "{used} bytes for a file of {size}");
    }
}
