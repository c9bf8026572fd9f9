//! The heap makes no such mistakes on request, so these tests make them in its place.

use devheap::{BackendKind, DeviceName};
use devheap_trace::Event;

use super::*;
use crate::verification::CHUNK_BYTES;

const SIZE: u64 = CHUNK_BYTES + 1003;

/// A trace of two blocks on stream 0, which knows of stream 9 too.
fn two_blocks() -> Trace {
    let alloc = |id| Event::Alloc { id, size: SIZE, stream: 0 };
    Trace::from_events([alloc(7), alloc(8), Event::Record { id: 7, stream: 9 }]).unwrap()
}

fn rig(trace: &Trace, backend: BackendKind, verify: bool) -> Rig {
    let backend = DeviceName::new(backend, 0);
    Rig::new(
        trace,
        Settings {
            backend,
            capacity: None,
            virtual_memory: true,
            learn: false,
            verify,
            serves_pytorch: false,
        },
    )
    .unwrap()
}

fn begin(work: &mut Work, row: usize) -> Block {
    work.begin(work.rig.stream(0).alloc(SIZE).unwrap(), 0, row).unwrap()
}

#[test]
fn one_wrong_byte_is_found_on_every_stream_that_reads_it() {
    let trace = two_blocks();
    for backend in [BackendKind::Sim, BackendKind::Host] {
        for position in [0, 4099, CHUNK_BYTES, SIZE - 1] {
            let rig = rig(&trace, backend, true);
            let mut work = Work::new(&trace, &rig).unwrap();
            let mut block = begin(&mut work, 0);
            block.record(&rig, 1).unwrap();

            let mut right = [0; 8];
            block.pattern.write(position / 8 * 8, &mut right);
            let byte = block.buffer.span().unwrap().part(position, 1);
            // SAFETY: the byte is in a live buffer of this stream, and the new marker orders its readers.
            unsafe { rig.backend().fill(rig.stream(0).handle(), byte, !right[position as usize % 8]) }
                .unwrap();
            block.filled = Some(Marker::record(&rig, 0).unwrap());

            work.use_and_free(block).unwrap();
            let findings = work.finish().unwrap();
            assert_eq!((findings.hazards, findings.verified_bytes), (2, 2 * SIZE));
            let expected = [0, 9].map(|stream| {
                format!("the block of row 1 (alloc,7,{SIZE},0) is corrupt at byte {position}, as read on stream {stream}")
            });
            assert_eq!(findings.first_hazards, expected);
        }
    }
}

#[test]
fn bytes_of_another_block_or_position_do_not_pass() {
    let pattern = Pattern { id: 0, version: 0 };
    let mut bytes = [0; 64];
    assert!(pattern.first_mismatch(0, &bytes).is_some());
    pattern.write(256, &mut bytes);
    assert_eq!(pattern.first_mismatch(256, &bytes), None);
    assert!(pattern.first_mismatch(512, &bytes).is_some());
    assert!(Pattern { id: 1, ..pattern }.first_mismatch(256, &bytes).is_some());
    assert!(Pattern { version: 1, ..pattern }.first_mismatch(256, &bytes).is_some());
}

#[test]
fn a_use_that_the_heap_never_heard_of_is_a_hazard() {
    let trace = two_blocks();
    for (verify, heap_is_told) in [(false, false), (false, true), (true, false), (true, true)] {
        let rig = rig(&trace, BackendKind::Sim, verify);
        let mut work = Work::new(&trace, &rig).unwrap();
        let mut block = begin(&mut work, 0);
        if heap_is_told {
            block.record(&rig, 1).unwrap();
        } else {
            block.recorded_streams.push(1);
        }
        work.use_and_free(block).unwrap();
        let next = begin(&mut work, 1);
        work.use_and_free(next).unwrap();
        let findings = work.finish().unwrap();
        assert_eq!(findings.hazards == 0, heap_is_told, "{findings:?}");
        assert_eq!(findings.first_hazards.is_empty(), heap_is_told);
    }
}
