//! Timed mode, timestamps, kernels that compute, and chained copies.

use std::time::Duration;

use devheap_backend::{BackendError, DeviceBackend, PinnedRegion, Priority, StreamHandle, TimestampHandle};
use devheap_sim::{Call, HazardKind, SimDevice, SimDeviceBuilder};

use crate::rig::{Rig, pageable};

/// A byte takes a nanosecond.
fn timed() -> SimDeviceBuilder {
    SimDevice::builder().link_speed(1_000_000_000)
}

/// Work on bytes of its own for each stream, and times since the start.
struct Bench {
    rig: Rig,
    pinned: PinnedRegion,
    start: TimestampHandle,
}

impl Bench {
    fn on(builder: SimDeviceBuilder) -> Self {
        let rig = Rig::on(builder);
        let (pinned, start) = unsafe { (rig.allocate_pinned(1 << 20), rig.record_timestamp(rig.a)) };
        Self { rig, pinned: pinned.unwrap(), start: start.unwrap() }
    }

    fn stamp(&self, stream: StreamHandle) -> TimestampHandle {
        unsafe { self.rig.record_timestamp(stream) }.unwrap()
    }

    fn upload(&self, stream: StreamHandle, len: u64) -> TimestampHandle {
        let at = stream.0 << 16;
        unsafe { self.rig.upload(stream, self.rig.segment.span(at, len), self.pinned.at(at)) }.unwrap();
        self.stamp(stream)
    }

    fn download(&self, stream: StreamHandle, len: u64) -> TimestampHandle {
        let at = stream.0 << 16;
        unsafe { self.rig.download(stream, self.pinned.at(at), self.rig.segment.span(at, len)) }.unwrap();
        self.stamp(stream)
    }

    fn compute(&self, stream: StreamHandle, nanos: u64) -> TimestampHandle {
        self.rig.launch_for(stream, &[], &[], Duration::from_nanos(nanos));
        self.stamp(stream)
    }

    fn times<const N: usize>(&self, stamps: [TimestampHandle; N]) -> [u128; N] {
        stamps.map(|stamp| unsafe { self.rig.elapsed(self.start, stamp) }.unwrap().as_nanos())
    }
}

#[test]
fn each_direction_of_the_link_carries_one_copy_beside_the_kernels() {
    let bench = Bench::on(timed());
    let [a, b, c, d] = [(); 4].map(|()| bench.rig.stream());
    let ends = [bench.upload(a, 100), bench.upload(b, 50), bench.download(c, 70), bench.compute(d, 120)];
    assert_eq!(bench.times(ends), [100, 150, 70, 120]);
    assert_eq!(unsafe { bench.rig.elapsed(ends[1], ends[0]) }, Ok(Duration::ZERO));
    assert_eq!(bench.rig.hazards(), []);
}

#[test]
fn a_copy_that_is_not_ready_leaves_the_link_to_a_later_one() {
    let bench = Bench::on(timed());
    let (a, b, c) = (bench.rig.a, bench.rig.b, bench.rig.stream());
    bench.compute(c, 30);
    bench.rig.order(c, a);
    assert_eq!(bench.times([bench.upload(a, 100), bench.upload(b, 50)]), [150, 50]);
}

#[test]
fn the_more_urgent_of_two_ready_copies_gets_the_link() {
    for (priorities, expected) in [(false, [100, 150]), (true, [150, 50])] {
        let bench = Bench::on(timed().priorities(priorities));
        let urgent = bench.rig.create_stream(Priority::High).unwrap();
        assert_eq!(bench.times([bench.upload(bench.rig.a, 100), bench.upload(urgent, 50)]), expected);
    }
}

#[test]
fn durations_round_up_and_the_device_is_twenty_times_as_fast_as_the_link() {
    let bench = Bench::on(SimDevice::builder().link_speed(50_000_000_000));
    let (rig, uploaded) = (&bench.rig, bench.upload(bench.rig.a, 101));
    unsafe { rig.fill(rig.a, rig.segment.span(0, 10_000), 0) }.unwrap();
    let filled = bench.stamp(rig.a);
    unsafe { rig.copy(rig.a, rig.segment.span(0, 1001), rig.segment.span(2000, 1001)) }.unwrap();
    rig.write(rig.a, rig.block());
    assert_eq!(bench.times([uploaded, filled, bench.stamp(rig.a)]), [3, 13, 15]);
}

#[test]
fn the_hosts_time_moves_only_to_the_end_of_what_it_waits_for() {
    let bench = Bench::on(timed());
    let rig = &bench.rig;
    let [early, late] = [100, 1].map(|nanos| {
        bench.compute(rig.a, nanos);
        rig.mark(rig.a)
    });
    bench.compute(rig.b, 100);
    assert_eq!((rig.passed(early), rig.now().as_nanos()), (false, 0));
    rig.sync(rig.b);
    assert_eq!((rig.passed(early), rig.passed(late), rig.now().as_nanos()), (true, false, 100));
    assert_eq!(bench.times([bench.upload(rig.stream(), 7)]), [107]);
}

#[test]
fn a_synchronous_copy_and_a_full_queue_make_the_host_wait() {
    let bench = Bench::on(timed().asynchronous_copies(false));
    let rig = &bench.rig;
    bench.upload(rig.a, 100);
    assert_eq!(rig.now().as_nanos(), 100);
    (0..(1 << 16) + 5).for_each(|_| rig.launch_for(rig.a, &[], &[], Duration::from_nanos(10)));
    assert_eq!(rig.now().as_nanos(), 150);
}

#[test]
fn a_stalled_copy_gives_up_the_link_and_starts_again() {
    let bench = Bench::on(timed());
    let rig = &bench.rig;
    let (held, marker) = (bench.upload(rig.a, 100), rig.mark(rig.a));
    assert_eq!(bench.times([bench.compute(rig.b, 10)]), [10]);
    let stall = rig.stall(rig.a);
    assert_eq!(bench.times([bench.upload(rig.b, 500)]), [510]);
    assert_eq!(unsafe { rig.wait_on_host(marker, Some(Duration::ZERO)) }, Ok(false));
    stall.resume();
    assert_eq!(bench.times([held]), [610]);
}

#[test]
fn the_clock_stops_at_its_end() {
    let bench = Bench::on(timed().link_speed(0));
    bench.rig.launch_for(bench.rig.a, &[], &[], Duration::MAX);
    assert_eq!(bench.times([bench.upload(bench.rig.a, 1)]), [u64::MAX.into()]);
}

#[test]
fn outside_timed_mode_a_timestamp_reads_the_tick_at_which_it_ends() {
    let bench = Bench::on(SimDevice::builder());
    bench.rig.tick(10);
    let stamp = bench.compute(bench.rig.a, 5000);
    bench.rig.tick(1000);
    assert_eq!(bench.times([stamp]), [10]);
}

#[test]
fn reading_timestamps_tells_the_host_of_both_and_lucky_timing_tells_nothing() {
    for (asks, expected) in [(false, &[HazardKind::EarlyRelease][..]), (true, &[])] {
        let bench = Bench::on(timed());
        let (one, other) = (bench.upload(bench.rig.a, 100), bench.download(bench.rig.b, 10));
        bench.rig.drain();
        unsafe { bench.rig.elapsed(if asks { one } else { other }, other) }.unwrap();
        unsafe { bench.rig.release_segment(bench.rig.segment) }.unwrap();
        assert_eq!(bench.rig.kinds(), expected);
    }
}

#[test]
fn timestamps_are_counted_and_their_calls_can_fail() {
    let Bench { rig, start, .. } = Bench::on(timed());
    for call in [Call::RecordTimestamp, Call::Elapsed, Call::ReleaseTimestamp] {
        rig.fail_next(call, BackendError::OutOfMemory);
    }
    unsafe {
        assert_eq!(rig.record_timestamp(rig.a), Err(BackendError::OutOfMemory));
        assert_eq!(rig.elapsed(start, start), Err(BackendError::OutOfMemory));
        assert_eq!(rig.release_timestamp(start), Err(BackendError::OutOfMemory));
        assert_eq!(rig.outstanding().timestamps, 1);
        rig.release_timestamp(start).unwrap();
        assert!(rig.elapsed(start, start).is_err());
    }
    assert_eq!((rig.outstanding().timestamps, rig.kinds()), (0, vec![HazardKind::Misuse]));
}

#[test]
fn a_kernel_computes_on_what_earlier_work_left() {
    for builder in [timed(), SimDevice::builder().reorder(3)] {
        let rig = Rig::on(builder.contents(true));
        // The sum straddles two chunks of the contents.
        let (term, sum, nothing) =
            (rig.segment.span(0, 4), rig.segment.span(65534, 4), rig.segment.span(0, 0));
        let mut terms = [1, 2, 3, 4];
        unsafe { rig.upload(rig.a, term, pageable(&mut terms)) }.unwrap();
        unsafe { rig.fill(rig.a, sum, 10) }.unwrap();
        rig.order(rig.a, rig.b);
        rig.launch_with(rig.b, &[nothing, term], &[sum], |reads, writes| {
            writes[0].iter_mut().zip(reads[1]).for_each(|(sum, term)| *sum += term);
        });
        assert_eq!((rig.fetch(rig.b, sum), rig.hazards()), (vec![11, 12, 13, 14], vec![]));
    }
}

#[test]
fn a_kernel_that_panics_loses_the_device() {
    let rig = Rig::on(timed().contents(true));
    rig.launch_for(rig.a, &[], &[], Duration::from_nanos(1));
    rig.launch_with(rig.a, &[], &[], |_, _| panic!("wrong bytes"));
    let lost = BackendError::Lost("a kernel panicked: wrong bytes".into());
    assert_eq!(unsafe { rig.synchronize(rig.a) }, Err(lost));
}

#[test]
fn copies_share_host_bytes_only_in_an_order_that_the_device_keeps() {
    // Whether the device chains, the bytes are pinned, the stream waits, the host waits; and the hazards.
    for (chains, is_pinned, stream_waits, host_waits, hazards) in [
        (true, true, true, false, 0),
        (true, true, false, false, 1),
        (true, false, true, false, 1),
        (false, true, true, false, 1),
        (false, true, false, false, 1),
        (false, true, false, true, 0),
    ] {
        for downloads in [[true, false], [false, true], [true, true], [false, false]] {
            let Bench { rig, pinned, .. } = Bench::on(timed().chained_copies(chains));
            let mut ordinary = [0; 8];
            let host = if is_pinned { pinned.at(0) } else { pageable(&mut ordinary) };
            for (stream, downloads) in [rig.a, rig.b].into_iter().zip(downloads) {
                let span = rig.segment.span(stream.0 * 8, 8);
                unsafe {
                    if downloads { rig.download(stream, host, span) } else { rig.upload(stream, span, host) }
                }
                .unwrap();
                if stream_waits {
                    rig.order(stream, rig.b);
                }
                if host_waits {
                    rig.sync(stream);
                }
            }
            let expected = if downloads.contains(&true) { hazards } else { 0 };
            assert_eq!((rig.info().chained_copies, rig.kinds()), (chains, vec![HazardKind::Race; expected]));
        }
    }
}

#[test]
fn long_steps_over_gigabytes_of_pinned_memory_keep_exact_time() {
    const TENSOR: u64 = 4 << 20;
    const OPS: u64 = 5000;
    let bench = Bench::on(timed());
    let (rig, streams) = (&bench.rig, [bench.rig.a, bench.rig.b, bench.rig.stream()]);
    let pinned: Vec<_> = (0..OPS).map(|_| unsafe { rig.allocate_pinned(TENSOR) }.unwrap()).collect();
    let segment = unsafe { rig.allocate_segment(OPS * TENSOR) }.unwrap();
    for _ in 0..5 {
        for (op, host) in (0..).zip(&pinned) {
            let tensor = segment.span(op * TENSOR, TENSOR);
            _ = streams.map(|stream| bench.stamp(stream));
            unsafe { rig.upload(streams[0], tensor, host.at(0)) }.unwrap();
            rig.order(streams[0], streams[1]);
            rig.launch_for(streams[1], &[], &[tensor], Duration::from_nanos(1000));
            rig.order(streams[1], streams[2]);
            unsafe { rig.download(streams[2], host.at(0), tensor) }.unwrap();
            _ = streams.map(|stream| bench.stamp(stream));
        }
        rig.order(streams[2], streams[0]);
    }
    assert_eq!(bench.times([bench.stamp(streams[0])]), [(5 * ((OPS + 1) * TENSOR + 1000)).into()]);
    assert_eq!(rig.hazards(), []);
}
