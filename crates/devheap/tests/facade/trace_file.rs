//! Recording a heap to a file.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use devheap::backend::DeviceBackend;
use devheap::{Buffer, RecordError, record_to_file};
use devheap_trace::{Event, Trace};

use crate::rig::*;

fn read(path: &Path) -> Trace {
    Trace::read(File::open(path).unwrap()).unwrap()
}

#[test]
fn a_run_on_several_threads_and_streams_reads_back_plain_or_gzipped() {
    const ROUNDS: u64 = 3000;
    let folder = tempfile::tempdir().unwrap();
    for (name, start) in [("run.csv", &b"action,"[..]), ("run.csv.gz", &[0x1f, 0x8b])] {
        let (rig, path) = (Rig::new(device()), folder.path().join(name));
        let streams: [_; 3] = rig.streams();
        let recording = record_to_file(&rig, &path).unwrap();
        let work = |thread: usize| {
            for round in 0..ROUNDS {
                let buffer = streams[thread].alloc(1 + 3 * round + thread as u64).unwrap();
                if round % 10 == 0 {
                    buffer.record_use(&streams[(thread + 1) % 3]).unwrap();
                }
            }
            rig.mark_step();
        };
        std::thread::scope(|scope| (0..3).for_each(|thread| drop(scope.spawn(move || work(thread)))));
        recording.finish().unwrap();

        assert!(fs::read(&path).unwrap().starts_with(start));
        let (trace, mut sizes, mut owners) = (read(&path), [const { Vec::new() }; 3], HashMap::new());
        for event in trace.events() {
            match event {
                Event::Alloc { id, size, stream } => {
                    sizes[stream as usize].push(size);
                    owners.insert(id, stream);
                }
                Event::Record { id, stream } => assert_eq!(stream, (owners[&id] + 1) % 3),
                Event::Free { .. } | Event::Step => {}
                other => panic!("nothing failed, but the trace has {other}"),
            }
        }
        assert_eq!(
            sizes,
            [0, 1, 2].map(|thread| Vec::from_iter((0..ROUNDS).map(|round| 1 + 3 * round + thread)))
        );
        assert_eq!((trace.ops(), trace.steps()), (3 * (2 * ROUNDS + ROUNDS / 10), 3));
        assert_eq!(trace.peak_live_bytes(), rig.stats().peak_live_bytes);
    }
}

#[test]
fn replaying_one_streams_recording_gives_the_same_peaks_and_placements() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv.gz");
    let peaks = |rig: &Rig| (rig.stats().peak_live_bytes, rig.device.usage().peak_reserved_bytes);
    for has_pages in [true, false] {
        let [recorded, replayed] = [(); 2].map(|()| Rig::new(device().virtual_memory(has_pages)));
        let ([stream], recording) = (recorded.streams(), record_to_file(&recorded, &path).unwrap());
        let (mut random, mut live, mut addresses) =
            (fastrand::Rng::with_seed(9), Vec::<Buffer>::new(), Vec::new());
        for _ in 0..4000 {
            if random.usize(..100) < live.len() {
                live.swap_remove(random.usize(..live.len()));
            } else {
                let most = 2 << random.u32(..26);
                live.push(stream.alloc(random.u64(1..most)).unwrap());
                addresses.extend(live.last().map(Buffer::address));
            }
        }
        recording.finish().unwrap();

        let ([stream], mut live, mut placements) = (replayed.streams(), HashMap::new(), Vec::new());
        for event in read(&path).events() {
            match event {
                Event::Alloc { id, size, .. } => {
                    placements.push(live.entry(id).or_insert(stream.alloc(size).unwrap()).address());
                }
                Event::Free { id } => drop(live.remove(&id)),
                other => panic!("{other} was never done"),
            }
        }
        assert_eq!(placements, addresses);
        assert_eq!(peaks(&replayed), peaks(&recorded));
    }
}

#[test]
fn a_recording_that_starts_late_replaces_the_file_and_begins_with_the_live_blocks() {
    let (rig, file) = (Rig::new(device()), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "older and longer\n".repeat(100)).unwrap();
    let [stream] = rig.streams();
    let early = stream.alloc(4 * KIB).unwrap();
    let recording = record_to_file(&rig, &file).unwrap();
    drop(early);
    recording.finish().unwrap();
    let trace = read(file.path());
    assert_eq!((trace.ops(), trace.peak_live_bytes()), (2, 4 * KIB));
}

#[test]
fn a_refused_recording_names_the_cause_and_loses_nothing() {
    let (rig, folder) = (Rig::new(device()), tempfile::tempdir().unwrap());
    let error = record_to_file(&rig, folder.path().join("missing/run.csv")).unwrap_err();
    assert!(matches!(error, RecordError::File { .. }) && error.to_string().contains("missing/run.csv"));

    let [first, second] = ["first.csv", "second.csv"].map(|name| folder.path().join(name));
    fs::write(&second, "kept").unwrap();
    let recording = record_to_file(&rig, &first).unwrap();
    assert!(matches!(record_to_file(&rig, &second), Err(RecordError::Heap(_))));
    recording.finish().unwrap();
    assert_eq!((read(&first).ops(), fs::read_to_string(second).unwrap().as_str()), (0, "kept"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_fails_the_recording_and_not_the_heap() {
    let rig = Rig::new(device());
    let ([stream], recording) = (rig.streams(), record_to_file(&rig, "/dev/full").unwrap());
    (0..20_000).for_each(|_| drop(stream.alloc(KIB).unwrap()));
    assert_eq!(recording.finish().unwrap_err().kind(), std::io::ErrorKind::StorageFull);
}

#[test]
fn a_job_that_is_killed_early_does_not_leave_the_previous_trace() {
    let folder = tempfile::tempdir().unwrap();
    let (path, rig) = (folder.path().join("run.csv"), Rig::new(device()));
    std::fs::write(&path, "action,id,size,stream\nalloc,1,4096,0\n").unwrap();
    let _recording = devheap::record_to_file(&rig, &path).unwrap();
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "action,id,size,stream\n");
}

#[test]
fn a_recording_that_is_never_finished_reads_up_to_its_last_batch() {
    let (rig, folder) = (Rig::new(device()), tempfile::tempdir().unwrap());
    let [stream] = rig.streams();
    for (name, warnings) in [("run.csv", 0), ("run.csv.gz", 1)] {
        let path = folder.path().join(name);
        let _unfinished = record_to_file(&rig, &path).unwrap();
        (0..5000).for_each(|_| drop(stream.alloc(KIB).unwrap()));
        let history = devheap_trace::History::read(File::open(path).unwrap(), None).unwrap();
        assert_eq!((history.trace.ops(), history.warnings.len()), (2 * 4096, warnings), "{name}");
    }
}

#[test]
fn a_recording_adds_to_a_file_that_the_process_was_given_open() {
    use std::os::fd::AsRawFd;

    let (rig, log) = (Rig::new(device()), tempfile::NamedTempFile::new().unwrap());
    fs::write(&log, "earlier\n").unwrap();
    record_to_file(&rig, format!("/dev/fd/{}", log.as_raw_fd())).unwrap().finish().unwrap();
    assert_eq!(fs::read_to_string(&log).unwrap(), "earlier\naction,id,size,stream\n");
}
