use std::sync::mpsc::channel;

use devheap_backend::BackendError::{Lost, OutOfMemory, ShutDown};
use devheap_backend::{DeviceBackend, Priority, VirtualMemory};
use devheap_sim::{Call, SimDevice};

use crate::rig::{PAGE, Rig};

#[test]
fn segments_and_pages_share_the_capacity() {
    let rig = Rig::on(SimDevice::builder().capacity(3 * PAGE + 1));
    assert_eq!(unsafe { rig.allocate_segment(2 * PAGE) }, Err(OutOfMemory));
    let page = rig.allocate_page().unwrap();
    assert_eq!((rig.allocate_page(), rig.available_bytes()), (Err(OutOfMemory), Ok(Some(1))));
    unsafe { rig.release_page(page) }.unwrap();
    assert_eq!(rig.available_bytes(), Ok(Some(PAGE + 1)));
    assert_eq!((rig.usage().peak_reserved_bytes, rig.hazard_count()), (3 * PAGE, 0));
    assert_eq!(unsafe { rig.allocate_pinned(isize::MAX as u64) }, Err(OutOfMemory));
}

#[test]
fn the_chosen_call_fails_once_and_without_effect() {
    let rig = Rig::new();
    rig.fail_call(1, OutOfMemory);
    assert_eq!(rig.page_size(), PAGE, "a call that cannot fail takes no turn");
    let results = [(); 3].map(|()| rig.allocate_page().err());
    assert_eq!(results, [None, Some(OutOfMemory), None]);
    assert_eq!((rig.outstanding().pages, rig.calls_of(Call::AllocatePage), rig.hazard_count()), (2, 3, 0));
}

#[test]
fn a_fault_for_one_kind_of_call_waits_for_it() {
    let rig = Rig::new();
    rig.fail_next(Call::Fill, OutOfMemory);
    rig.fail_next(Call::Map, OutOfMemory);
    rig.sync(rig.a);
    assert_eq!(unsafe { rig.fill(rig.a, rig.block(), 0) }, Err(OutOfMemory));
    assert_eq!(unsafe { rig.fill(rig.b, rig.block(), 0) }, Ok(()));
    assert_eq!((rig.clear_faults(), rig.hazard_count()), (1, 0));
    rig.range();
}

#[test]
fn a_fatal_error_is_the_answer_to_every_later_call() {
    let (lost, shut_down) = (Rig::new(), Rig::new());
    lost.lose_device();
    shut_down.fail_call(0, ShutDown);
    for _ in 0..2 {
        assert!(matches!(unsafe { lost.release_segment(lost.segment) }, Err(Lost(_))));
        assert_eq!(shut_down.create_stream(Priority::Normal), Err(ShutDown));
    }
}

#[test]
fn only_backend_calls_are_counted() {
    let rig = Rig::new();
    assert_eq!(rig.calls(), 3);
    let _ = (rig.info(), rig.usage(), rig.virtual_memory());
    rig.write(rig.a, rig.block());
    rig.drain();
    assert_eq!((rig.calls(), rig.calls_of(Call::CreateStream)), (3, 2));
}

#[test]
fn everything_is_outstanding_until_it_is_released() {
    let rig = Rig::new();
    let ((range, pages), marker) = (rig.range(), rig.mark(rig.a));
    unsafe {
        let pinned = rig.allocate_pinned(1).unwrap();
        let held = rig.outstanding();
        assert_eq!([held.segments, held.ranges, held.pages], [1, 1, 2]);
        assert_eq!([held.pinned, held.streams, held.markers], [1, 2, 1]);
        rig.unmap(range.span(0, 2 * PAGE), &pages).unwrap();
        pages.into_iter().for_each(|page| rig.release_page(page).unwrap());
        [rig.a, rig.b].into_iter().for_each(|stream| rig.release_stream(stream).unwrap());
        rig.release_range(range).unwrap();
        rig.release_segment(rig.segment).unwrap();
        rig.release_pinned(pinned).unwrap();
        assert!(!rig.outstanding().is_empty());
        rig.release_marker(marker).unwrap();
    }
    assert!(rig.outstanding().is_empty());
    assert_eq!((rig.usage().reserved_bytes, rig.usage().pinned_bytes), (0, 0));
}

#[test]
fn an_intercepted_call_is_held_alone_and_can_still_fail() {
    let device = SimDevice::builder().build();
    let ((arrive, arrived), (open, gate)) = (channel(), channel::<()>());
    device.intercept(Call::AllocatePage, 1, move || {
        arrive.send(()).unwrap();
        _ = gate.recv();
    });
    device.allocate_page().unwrap();
    std::thread::scope(|scope| {
        let held = scope.spawn(|| device.allocate_page());
        arrived.recv().unwrap();
        device.allocate_page().unwrap();
        device.fail_next(Call::AllocatePage, OutOfMemory);
        drop(open);
        assert_eq!(held.join().unwrap(), Err(OutOfMemory));
    });
    assert_eq!(device.outstanding().pages, 2);
}

#[test]
fn a_wait_for_unknown_streams_covers_the_unknown_stream_and_no_other() {
    for (is_unknown, hazards) in [(true, 0), (false, 1)] {
        let rig = Rig::new();
        let unknown = rig.unknown_stream();
        rig.write(if is_unknown { unknown } else { rig.a }, rig.block());
        rig.synchronize_unknown_streams().unwrap();
        unsafe { rig.release_segment(rig.segment) }.unwrap();
        assert_eq!((rig.hazard_count(), rig.outstanding().streams), (hazards, 2));
        assert_eq!(rig.calls_of(Call::SynchronizeUnknownStreams), 1);
    }
}
