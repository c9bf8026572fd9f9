//! Recordings whose process was killed.

use devheap_trace::{Event, History, Trace, TraceWriter};

use crate::spellings::Trickle;

const HEADER: &str = "action,id,size,stream\n";

/// Every kind of row, with ids and streams of which some are the start of others.
fn events(blocks: u64) -> Vec<Event> {
    let mut events = Vec::new();
    for id in 0..blocks {
        events.push(Event::Alloc { id, size: 1 + id * 7919, stream: id % 13 });
    }
    events.extend([Event::Record { id: 11, stream: 12 }, Event::Oom { size: 4096, stream: 10 }, Event::Step]);
    events.extend((0..blocks).rev().map(|id| Event::Free { id }));
    events
}

/// The file as it is before it is finished, and after each batch its length and how many events it has.
fn unfinished_gzip(events: &[Event], batch: usize) -> (Vec<u8>, Vec<(usize, usize)>) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let len = || file.as_file().metadata().unwrap().len() as usize;
    let mut writer = TraceWriter::gzipped(file.as_file()).unwrap();
    let mut batches = vec![(len(), 0)];
    for batch in events.chunks(batch) {
        batch.iter().for_each(|&event| writer.push(event).unwrap());
        writer.flush().unwrap();
        batches.push((len(), batches[batches.len() - 1].1 + batch.len()));
    }
    (std::fs::read(&file).unwrap(), batches)
}

fn read(file: impl std::io::Read) -> (Vec<Event>, Vec<String>) {
    let history = History::read(file, None).unwrap();
    (history.trace.events().collect(), history.warnings)
}

#[test]
fn a_gzipped_recording_that_is_cut_anywhere_has_every_whole_batch_and_a_warning() {
    let all = events(60);
    let (file, batches) = unfinished_gzip(&all, 25);
    for len in batches[0].0..=file.len() {
        let (_, flushed) = batches.iter().rfind(|&&(end, _)| end <= len).unwrap();
        let (events, warnings) = read(Trickle(&file[..len]));
        assert!(events.len() >= *flushed && all.starts_with(&events), "cut at {len}");
        let warning = format!("The gzip data stops at line {}", events.len() + 2);
        assert!(matches!(&warnings[..], [text] if text.starts_with(&warning)), "{warnings:?}");
    }
}

#[test]
fn batches_that_are_larger_than_any_buffer_are_whole_too() {
    let all = events(30_000);
    let (file, batches) = unfinished_gzip(&all, 19_000);
    for (len, flushed) in batches {
        assert!(read(&file[..len]).0 == all[..flushed], "{flushed} events");
    }
}

#[test]
fn a_plain_recording_that_is_cut_anywhere_has_every_whole_line() {
    let (all, mut file) = (events(120), Vec::new());
    Trace::from_events(all.iter().copied()).unwrap().write(&mut file).unwrap();
    let file = String::from_utf8(file).unwrap();
    for len in HEADER.len()..file.len() {
        let start = &file[..len];
        let (events, warnings) = read(start.as_bytes());
        let ended = start.matches('\n').count() - 1;
        assert!(events.starts_with(&all[..ended]), "{:?}", start.lines().last());
        let is_left_out = events.len() == ended && !start.ends_with('\n');
        let warning = format!("Line {} has no ending", ended + 2);
        assert_eq!(warnings.iter().any(|text| text.starts_with(&warning)), is_left_out);
    }
}

#[test]
fn a_file_that_only_lacks_its_last_ending_reads_whole_with_no_warning() {
    for rows in [
        "alloc,1,8,0\nfree,1",
        "alloc,1,8,0\nalloc,12,8,0\nfree,1,,",
        "alloc,1,8,0\nalloc,12,8,0\nstep\nfree,1",
        "alloc,1,8,0\nalloc,2,8,1",
        "alloc,1,8,1\nalloc,2,8,94000000\nrecord,2,,1",
        "alloc,1,8,10\nalloc,2,8,0",
        "alloc,1,8,0\nstep",
        "alloc,1,8,0\nalloc,12,8,0\nfree,1",
        "alloc,1,8,12\nalloc,2,8,1",
    ] {
        let file = format!("{HEADER}{rows}");
        assert_eq!(read(file.as_bytes()), read(format!("{file}\n").as_bytes()), "{rows}");
    }
}

#[test]
fn a_last_row_with_a_fault_of_its_own_is_still_refused() {
    for row in ["alloc,2,-8", "malloc", "alloc,2,,0", "free,2,,", "alloc,2,8\n"] {
        let error = History::read(format!("{HEADER}alloc,1,8,0\n{row}").as_bytes(), None).unwrap_err();
        assert_eq!(error.line(), Some(3), "{row}");
    }
}

#[test]
fn a_reader_that_cannot_warn_refuses_what_is_cut() {
    let (gzipped, _) = unfinished_gzip(&events(20), 10);
    assert!(Trace::read(&gzipped[..]).unwrap_err().to_string().contains("cut short"));
    let plain = format!("{HEADER}alloc,1,8,0\nalloc,12,8");
    assert_eq!(Trace::read(plain.as_bytes()).unwrap_err().line(), Some(3));
}
