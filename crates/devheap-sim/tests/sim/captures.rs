use devheap_backend::{DeviceBackend, VirtualMemory};
use devheap_sim::HazardKind::{Capture, InvalidAccess, Race};
use devheap_sim::{SimDevice, SimGraph};

use crate::rig::{PAGE, Rig, pageable, twins};

/// Captures on stream `a`, with `b` free to join.
fn capture(rig: &Rig, work: impl FnOnce()) -> Option<SimGraph> {
    let declare = |is_capturing| {
        [rig.a, rig.b].map(|stream| unsafe { rig.declare_capture(stream, is_capturing) }.unwrap())
    };
    declare(true);
    rig.begin_capture(rig.a).unwrap();
    work();
    let graph = rig.end_capture(rig.a).ok();
    declare(false);
    graph
}

#[test]
fn captured_work_runs_only_when_its_graph_is_launched() {
    let rig = Rig::on(SimDevice::builder().contents(true));
    let (first, second) = (rig.segment.span(0, 4), rig.segment.span(4, 4));
    let graph = capture(&rig, || unsafe {
        rig.fill(rig.a, first, 7).unwrap();
        rig.order(rig.a, rig.b);
        rig.copy(rig.b, second, first).unwrap();
        rig.order(rig.b, rig.a);
    });
    assert_eq!(rig.fetch(rig.a, second), [0xCD; 4]);
    (0..3).for_each(|_| rig.launch_graph(rig.a, graph.as_ref().unwrap()));
    assert_eq!(rig.fetch(rig.a, second), [7; 4]);
    assert_eq!((rig.hazards(), rig.outstanding().markers), (vec![], 0));
}

#[test]
fn a_graphs_branches_race_unless_the_capture_ordered_them() {
    twins(&[Race], |rig, ordered| {
        let graph = capture(rig, || {
            rig.order(rig.a, rig.b);
            rig.write(rig.a, rig.block());
            if ordered {
                rig.order(rig.a, rig.b);
            }
            rig.write(rig.b, rig.block());
            rig.order(rig.b, rig.a);
        });
        rig.launch_graph(rig.stream(), &graph.unwrap());
    });
}

#[test]
fn a_graph_that_outlives_its_memory_is_caught_at_its_launch() {
    let rig = Rig::new();
    let graph = capture(&rig, || rig.write(rig.a, rig.block())).unwrap();
    unsafe { rig.release_segment(rig.segment) }.unwrap();
    rig.launch_graph(rig.a, &graph);
    assert_eq!(rig.kinds(), [InvalidAccess]);
}

#[test]
fn a_fork_must_be_joined_back() {
    twins(&[Capture], |rig, joined| {
        let graph = capture(rig, || {
            rig.order(rig.a, rig.b);
            rig.write(rig.b, rig.block());
            if joined {
                rig.order(rig.b, rig.a);
            }
        });
        assert_eq!(graph.is_some(), joined);
    });
}

#[test]
fn queries_host_waits_unmaps_and_releases_are_reported_during_a_capture() {
    let rig = Rig::new();
    let (marker, (range, pages)) = (rig.mark(rig.b), rig.range());
    capture(&rig, || unsafe {
        let pinned = rig.allocate_pinned(1).unwrap();
        rig.map(range.span(2 * PAGE, PAGE), &[rig.allocate_page().unwrap()]).unwrap();
        rig.passed(marker);
        rig.is_idle(rig.b).unwrap();
        rig.wait_on_host(marker, None).unwrap();
        rig.sync(rig.b);
        rig.unmap(range.span(0, 2 * PAGE), &pages).unwrap();
        rig.release_page(pages[0]).unwrap();
        rig.release_segment(rig.segment).unwrap();
        rig.release_pinned(pinned).unwrap();
    });
    assert_eq!(rig.kinds(), [Capture; 8]);
}

#[test]
fn nothing_crosses_a_captures_border() {
    let rig = Rig::new();
    let (outside, undeclared, mut inside) = (rig.mark(rig.b), rig.stream(), None);
    capture(&rig, || unsafe {
        assert!(rig.wait_on_stream(rig.a, outside).is_err());
        assert!(rig.wait_on_stream(undeclared, *inside.insert(rig.mark(rig.a))).is_err());
        assert!(rig.upload(rig.a, rig.segment.span(0, 1), pageable(&mut [0])).is_err());
    });
    assert!(unsafe { rig.wait_on_stream(rig.a, inside.unwrap()) }.is_err());
    assert!(unsafe { rig.has_passed(inside.unwrap()) }.is_err());
    assert_eq!(rig.kinds(), [Capture; 5]);
}

#[test]
fn a_backend_call_joins_only_a_declared_capture() {
    let rig = Rig::new();
    rig.begin_capture(rig.a).unwrap();
    assert!(unsafe { rig.fill(rig.a, rig.block(), 0).is_err() && rig.record_marker(rig.a).is_err() });
    assert_eq!(rig.kinds(), [Capture; 2]);
}
