use std::num::NonZeroU64;

use devheap_trace::limits::MAX_STREAMS;
use devheap_trace::{Event, InvalidEvent, Row, Trace, TraceBuilder};

fn alloc(id: u64, size: u64, stream: u64) -> Event {
    Event::Alloc { id, size, stream }
}

#[test]
fn ids_become_reused_slots_and_streams_are_numbered_densely() {
    let trace = Trace::from_events([
        alloc(u64::MAX, 10, 900),
        alloc(5, 0, 0),
        Event::Record { id: 5, stream: u64::MAX },
        Event::Free { id: u64::MAX },
        Event::Step,
        alloc(u64::MAX, 7, 900),
    ])
    .unwrap();
    assert_eq!(
        trace.rows(),
        [
            Row::Alloc { slot: 0, size: 10, stream: 1 },
            Row::Alloc { slot: 1, size: 0, stream: 0 },
            Row::Record { slot: 1, stream: 2 },
            Row::Free { slot: 0 },
            Row::Step,
            Row::Alloc { slot: 0, size: 7, stream: 1 },
        ]
    );
    assert_eq!(trace.alloc_ids(), [u64::MAX, 5, u64::MAX]);
    assert_eq!(trace.stream_ids(), [0, 900, u64::MAX]);
    assert_eq!((trace.slots(), trace.ops(), trace.steps(), trace.peak_live_bytes()), (2, 5, 1, 10));
    assert_eq!(trace.line_of(0), None);
}

#[test]
fn a_refused_event_changes_nothing() {
    let mut builder = TraceBuilder::new();
    builder.push(alloc(1, 8, 0)).unwrap();
    assert_eq!(builder.push(alloc(1, 8, 3)), Err(InvalidEvent::RepeatedId(1)));
    assert_eq!(builder.push(alloc(2, u64::MAX, 3)), Err(InvalidEvent::LiveBytesOverflow(u64::MAX)));
    assert_eq!(builder.push(Event::Record { id: 2, stream: 3 }), Err(InvalidEvent::UnknownId(2)));
    let trace = builder.finish();
    assert_eq!((trace.ops(), trace.slots(), trace.peak_live_bytes()), (1, 1, 8));
    assert_eq!(trace.stream_ids(), [0]);
}

#[test]
fn streams_are_accepted_up_to_the_limit() {
    let on_streams = |count: u64| Trace::from_events((0..count).map(|n| alloc(n, 1, n)));
    let limit = MAX_STREAMS as u64;
    assert_eq!(on_streams(limit).unwrap().stream_ids().len(), MAX_STREAMS);
    assert_eq!(on_streams(limit + 1).unwrap_err(), InvalidEvent::TooManyStreams(limit));
}

#[test]
fn scaling_rounds_up_and_finds_the_new_peak() {
    let events = [alloc(0, 200, 0), Event::Free { id: 0 }, alloc(1, 1, 0), alloc(2, 101, 0), alloc(3, 0, 0)];
    let mut trace = Trace::from_events(events).unwrap();
    trace.scale_down(NonZeroU64::new(100).unwrap());
    let scaled = [alloc(0, 2, 0), Event::Free { id: 0 }, alloc(1, 1, 0), alloc(2, 2, 0), alloc(3, 0, 0)];
    assert_eq!(trace.events().collect::<Vec<_>>(), scaled);
    assert_eq!(trace.peak_live_bytes(), 3);
}

#[test]
fn what_is_written_reads_back_the_same() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut live = Vec::new();
    let events: Vec<_> = (0..5000)
        .map(|_| match rng.u8(..8) {
            0 => Event::Step,
            1..=3 if !live.is_empty() => Event::Free { id: live.swap_remove(rng.usize(..live.len())) },
            4 if !live.is_empty() => {
                Event::Record { id: live[rng.usize(..live.len())], stream: rng.u64(..4) }
            }
            _ => {
                live.push(rng.u64(..));
                alloc(live[live.len() - 1], rng.u64(..1 << 40), rng.u64(..4) << 62)
            }
        })
        .collect();
    let trace = Trace::from_events(events.clone()).unwrap();
    let (mut plain, mut gzipped) = (Vec::new(), Vec::new());
    trace.write(&mut plain).unwrap();
    trace.write_gzipped(&mut gzipped).unwrap();
    assert!(gzipped.len() < plain.len());
    for file in [plain, gzipped] {
        assert_eq!(Trace::read(&file[..]).unwrap().events().collect::<Vec<_>>(), events);
    }
}
