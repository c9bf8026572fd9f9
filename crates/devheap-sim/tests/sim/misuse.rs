use devheap_backend::{BackendError, DeviceBackend, HostSpan, Result, Span, VirtualMemory};
use devheap_sim::HazardKind::{self, InvalidAccess, Misuse};
use devheap_sim::SimDevice;

use crate::rig::{PAGE, Rig};

/// The call must fail, be reported once, and change nothing.
#[track_caller]
fn refused<T>(rig: &Rig, kind: HazardKind, call: impl FnOnce() -> Result<T>) {
    let (count, usage, outstanding) = (rig.hazard_count(), rig.usage(), rig.outstanding());
    assert!(matches!(call(), Err(BackendError::Failed { .. })));
    assert_eq!(rig.kinds()[count as usize..], [kind]);
    assert_eq!((rig.usage(), rig.outstanding()), (usage, outstanding));
}

#[test]
fn dead_handles_are_refused() {
    let rig = &Rig::new();
    let (marker, page) = (rig.mark(rig.a), rig.allocate_page().unwrap());
    unsafe {
        let (pinned, range) = (rig.allocate_pinned(1).unwrap(), rig.reserve_range(PAGE).unwrap());
        let releases: [&dyn Fn() -> Result<()>; 6] = [
            &|| rig.release_marker(marker),
            &|| rig.release_stream(rig.b),
            &|| rig.release_page(page),
            &|| rig.release_range(range),
            &|| rig.release_pinned(pinned),
            &|| rig.release_segment(rig.segment),
        ];
        for release in releases {
            release().unwrap();
            refused(rig, Misuse, release);
        }
        refused(rig, Misuse, || rig.has_passed(marker));
        refused(rig, Misuse, || rig.wait_on_host(marker, None));
        refused(rig, Misuse, || rig.wait_on_stream(rig.a, marker));
        refused(rig, Misuse, || rig.record_marker(rig.b));
        refused(rig, Misuse, || rig.is_idle(rig.b));
        refused(rig, Misuse, || rig.synchronize(rig.b));

        let successor = rig.allocate_segment(2 * PAGE).unwrap();
        assert_eq!(successor.address, rig.segment.address);
        refused(rig, InvalidAccess, || rig.fill(rig.a, rig.block(), 0));
        refused(rig, InvalidAccess, || rig.upload(rig.a, successor.span(0, 1), pinned.at(0)));
    }
    rig.stall(rig.b).resume();
    assert_eq!(rig.hazards().last().unwrap().call, "stall");
}

#[test]
fn mappings_keep_to_the_rules() {
    let rig = &Rig::new();
    let (range, [first, second]) = rig.range();
    let (spare, free) = (rig.allocate_page().unwrap(), range.span(2 * PAGE, PAGE));
    unsafe {
        refused(rig, Misuse, || rig.map(range.span(PAGE, PAGE), &[spare]));
        refused(rig, Misuse, || rig.map(range.span(2 * PAGE, 2 * PAGE), &[spare, first]));
        refused(rig, Misuse, || rig.map(range.span(2 * PAGE, 2 * PAGE), &[spare, spare]));
        refused(rig, Misuse, || rig.map(range.span(2 * PAGE, 2 * PAGE), &[spare]));
        refused(rig, Misuse, || rig.map(range.span(2 * PAGE + 256, PAGE), &[spare]));
        refused(rig, Misuse, || rig.map(range.span(4 * PAGE, PAGE), &[spare]));
        refused(rig, Misuse, || rig.map(rig.segment.span(0, PAGE), &[spare]));
        refused(rig, Misuse, || rig.unmap(range.span(0, 2 * PAGE), &[second, first]));
        refused(rig, Misuse, || rig.unmap(range.span(0, 0), &[]));
        refused(rig, Misuse, || rig.unmap(free, &[spare]));
        refused(rig, Misuse, || rig.release_page(first));
        refused(rig, Misuse, || rig.release_range(range));
        refused(rig, Misuse, || rig.release_segment(range));
        rig.map(free, &[spare]).unwrap();
    }
}

#[test]
fn large_pages_are_mapped_whole_and_with_their_like() {
    let rig = &Rig::on(SimDevice::builder().max_page_size(3 * PAGE));
    unsafe {
        for size in [0, 2 * PAGE + 256, 4 * PAGE, u64::MAX] {
            refused(rig, Misuse, || rig.allocate_large_page(size));
        }
        let range = rig.reserve_range(8 * PAGE).unwrap();
        let at = |first, pages| range.span(first * PAGE, pages * PAGE);
        let (small, large) = (rig.allocate_page().unwrap(), rig.allocate_large_page(3 * PAGE).unwrap());
        refused(rig, Misuse, || rig.map(at(0, 1), &[large]));
        refused(rig, Misuse, || rig.map(at(0, 4), &[large]));
        refused(rig, Misuse, || rig.map(at(0, 4), &[large, small]));
        refused(rig, Misuse, || rig.map(at(6, 3), &[large]));

        rig.map(at(1, 3), &[large]).unwrap();
        refused(rig, Misuse, || rig.map(at(2, 1), &[small]));
        rig.map(at(4, 1), &[small]).unwrap();
        refused(rig, Misuse, || rig.unmap(at(1, 1), &[large]));
        refused(rig, Misuse, || rig.unmap(at(2, 3), &[large]));
        refused(rig, Misuse, || rig.unmap(at(1, 4), &[large, small]));
        refused(rig, Misuse, || rig.release_page(large));
        rig.unmap(at(1, 3), &[large]).unwrap();
        refused(rig, InvalidAccess, || rig.fill(rig.a, at(3, 2), 0));
    }
}

#[test]
fn accesses_stay_inside_memory() {
    let rig = &Rig::new();
    let ((range, _), block) = (rig.range(), rig.block());
    unsafe {
        let pinned = rig.allocate_pinned(4096).unwrap();
        for span in [
            range.span(PAGE, PAGE + 1),
            rig.segment.span(PAGE, PAGE + 1),
            Span { offset: 1, len: u64::MAX, ..block },
            Span { address: block.address + 256, ..block },
        ] {
            refused(rig, InvalidAccess, || rig.fill(rig.a, span, 0));
        }
        for host in [
            pinned.at(1),
            HostSpan { start: pinned.at(1).start, ..pinned.at(0) },
            HostSpan { start: std::ptr::null_mut(), pinned: None },
        ] {
            refused(rig, InvalidAccess, || rig.download(rig.a, host, block));
        }
        refused(rig, Misuse, || rig.fill(rig.a, block.part(0, 0), 0));
        refused(rig, Misuse, || rig.copy(rig.a, block.part(0, 8), block.part(7, 8)));
        refused(rig, Misuse, || rig.copy(rig.a, block.part(0, 8), block.part(8, 9)));
        assert!(rig.is_idle(rig.a).unwrap());
    }
}

#[test]
fn sizes_and_counts_keep_to_the_limits() {
    let rig =
        &Rig::on(SimDevice::builder().max_segment_size(2 * PAGE).max_range_size(2 * PAGE).max_segments(2));
    unsafe {
        for size in [0, PAGE + 256, 3 * PAGE, u64::MAX] {
            refused(rig, Misuse, || rig.allocate_segment(size));
            refused(rig, Misuse, || rig.reserve_range(size));
        }
        refused(rig, Misuse, || rig.allocate_pinned(0));
        refused(rig, Misuse, || rig.allocate_pinned(u64::MAX));
        rig.allocate_segment(PAGE).unwrap();
        refused(rig, Misuse, || rig.allocate_segment(PAGE));
    }
}

#[test]
fn a_device_without_virtual_memory_has_no_pages() {
    let rig = &Rig::on(SimDevice::builder().virtual_memory(false));
    assert!(rig.virtual_memory().is_none());
    refused(rig, Misuse, || rig.allocate_page());
}

#[test]
fn impossible_settings_become_possible_ones() {
    for (asked, page_size) in [(0, 256), (5000, 8192), (u64::MAX, 1 << 40)] {
        let device = SimDevice::builder().page_size(asked).max_page_size(0).max_range_size(0).build();
        assert_eq!(device.max_page_size(), page_size);
        assert_eq!(
            [device.page_size(), device.max_range_size(), device.info().segment_granularity],
            [page_size; 3]
        );
    }
}
