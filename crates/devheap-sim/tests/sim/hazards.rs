use devheap_backend::{DeviceBackend, VirtualMemory};
use devheap_sim::HazardKind::{EarlyRelease, EarlyUnmap, Race};
use devheap_sim::SimDevice;

use crate::rig::{PAGE, Rig, twins};

#[test]
fn reuse_before_a_reader_is_waited_for_is_a_race() {
    twins(&[Race], |rig, ordered| {
        rig.read(rig.b, rig.block());
        if ordered {
            rig.order(rig.b, rig.a);
        }
        unsafe { rig.fill(rig.a, rig.block().part(4095, 1), 0) }.unwrap();
    });
}

#[test]
fn a_missing_wait_for_a_writer_is_a_race() {
    twins(&[Race], |rig, ordered| {
        rig.write(rig.a, rig.block());
        if ordered {
            rig.order(rig.a, rig.b);
        }
        unsafe { rig.copy(rig.b, rig.segment.span(PAGE, 4096), rig.block()) }.unwrap();
    });
}

#[test]
fn a_marker_covers_only_the_work_before_it() {
    twins(&[Race], |rig, ordered| {
        let early = rig.mark(rig.a);
        rig.write(rig.a, rig.block());
        let late = rig.mark(rig.a);
        unsafe { rig.wait_on_stream(rig.b, if ordered { late } else { early }) }.unwrap();
        rig.write(rig.b, rig.block());
    });
}

#[test]
fn work_that_has_ended_is_unordered_until_the_host_is_told() {
    let questions: [fn(&Rig); 4] = [
        |rig| rig.sync(rig.a),
        |rig| assert!(unsafe { rig.is_idle(rig.a) }.unwrap()),
        |rig| assert!(unsafe { rig.wait_on_host(rig.mark(rig.a), None) }.unwrap()),
        |rig| {
            let marker = rig.mark(rig.a);
            rig.drain();
            assert!(rig.passed(marker));
        },
    ];
    for ask in questions {
        twins(&[Race], |rig, ordered| {
            rig.write(rig.a, rig.block());
            rig.tick(1000);
            rig.drain();
            if ordered {
                ask(rig);
            }
            rig.write(rig.b, rig.block());
        });
    }
}

#[test]
fn a_negative_answer_teaches_the_host_nothing() {
    let rig = Rig::on(SimDevice::builder().idle_queries(false));
    rig.write(rig.a, rig.block());
    assert!(!rig.passed(rig.mark(rig.a)));
    rig.drain();
    assert!(!unsafe { rig.is_idle(rig.a) }.unwrap());
    rig.write(rig.b, rig.block());
    assert_eq!(rig.kinds(), [Race]);
}

#[test]
fn reads_and_neighbours_need_no_order() {
    let rig = Rig::new();
    rig.launch(rig.a, &[rig.block()], &[rig.segment.span(4096, 1)]);
    rig.launch(rig.b, &[rig.block()], &[rig.segment.span(4097, 1)]);
    assert_eq!(rig.hazards(), []);
}

#[test]
fn unmapping_under_a_kernel_is_reported_and_so_is_releasing_its_page() {
    twins(&[EarlyUnmap, EarlyRelease], |rig, ordered| {
        let (range, pages) = rig.range();
        rig.read(rig.a, range.span(PAGE, 1));
        rig.drain();
        if ordered {
            rig.sync(rig.a);
        }
        unsafe { rig.unmap(range.span(0, 2 * PAGE), &pages) }.unwrap();
        pages.into_iter().for_each(|page| unsafe { rig.release_page(page) }.unwrap());
    });
}

#[test]
fn an_idle_page_may_be_unmapped_beside_a_busy_one() {
    let rig = Rig::new();
    let (range, pages) = rig.range();
    rig.write(rig.a, range.span(0, PAGE));
    unsafe { rig.unmap(range.span(PAGE, PAGE), &pages[1..]) }.unwrap();
    assert_eq!(rig.hazards(), []);
}

#[test]
fn releasing_a_segment_takes_a_host_wait_and_not_a_stream_wait() {
    twins(&[EarlyRelease], |rig, ordered| {
        rig.write(rig.a, rig.block());
        rig.order(rig.a, rig.b);
        if ordered {
            rig.sync(rig.b);
        }
        unsafe { rig.release_segment(rig.segment) }.unwrap();
    });
}

#[test]
fn the_host_side_of_copies_is_checked_too() {
    twins(&[Race, EarlyRelease], |rig, ordered| {
        let pinned = unsafe { rig.allocate_pinned(4096) }.unwrap();
        unsafe { rig.download(rig.a, pinned.at(0), rig.block()) }.unwrap();
        if ordered {
            rig.order(rig.a, rig.b);
        }
        unsafe { rig.upload(rig.b, rig.segment.span(PAGE, 96), pinned.at(4000)) }.unwrap();
        rig.sync(if ordered { rig.b } else { rig.a });
        unsafe { rig.release_pinned(pinned) }.unwrap();
    });
}

#[test]
fn a_reissued_stream_handle_inherits_no_order() {
    twins(&[Race], |rig, ordered| {
        rig.write(rig.b, rig.block());
        let marker = rig.mark(rig.b);
        unsafe { rig.release_stream(rig.b) }.unwrap();
        let successor = rig.stream();
        assert_eq!(successor, rig.b);
        if ordered {
            unsafe { rig.wait_on_stream(successor, marker) }.unwrap();
        }
        rig.write(successor, rig.block());
    });
}

#[test]
fn a_hazard_names_the_call_the_bytes_and_both_streams() {
    let rig = Rig::new();
    rig.read(rig.b, rig.block());
    unsafe { rig.fill(rig.a, rig.segment.span(256, 8192), 0) }.unwrap();
    assert_eq!(
        rig.hazards()[0].to_string(),
        "race in fill: a write on stream 1 is not ordered after the read of device bytes \
         0x10000000100..0x10000001000 on stream 2 (operation 1)"
    );
}

#[test]
fn the_list_of_hazards_is_bounded_and_the_count_is_not() {
    let rig = Rig::new();
    rig.write(rig.a, rig.block());
    (0..1000).for_each(|_| rig.read(rig.b, rig.block()));
    assert_eq!((rig.hazards().len(), rig.hazard_count()), (100, 1000));
}
