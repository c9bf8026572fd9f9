use std::thread;

use devheap::backend::{DeviceBackend, HostSpan};
use devheap_standin::Library;

use crate::markers::Direct;
use crate::rig::{GIB, KIB, MIB, MOMENT, PATIENCE, Rig, download, eventually, on_both, run};

on_both!(
    long_copies_are_split,
    a_gibibyte_is_filled_in_twenty_calls,
    fills_of_every_byte_can_be_in_flight_at_once,
    a_blocking_copy_keeps_its_place_among_other_threads_work,
);

fn pageable(bytes: &mut [u8]) -> HostSpan {
    HostSpan { start: bytes.as_mut_ptr(), pinned: None }
}

fn long_copies_are_split(rig: Rig) {
    const LEN: u64 = 256 * MIB + 3;
    let seam = LEN as usize - 6..;
    let stream = rig.heap().stream().unwrap();
    let (mut buffer, mut host) = (stream.alloc(LEN).unwrap(), stream.heap().pinned(LEN).unwrap());
    host[seam.clone()].copy_from_slice(b"a seam");
    let mut host = stream.upload(&mut buffer, host).unwrap().wait().unwrap();
    assert_eq!(rig.driver.read(buffer.address() + LEN - 6, 6), b"a seam");
    host[seam.clone()].fill(0);
    assert_eq!(&stream.download(&buffer, host).unwrap().wait().unwrap()[seam], b"a seam");
    assert_eq!(rig.copy_calls(), 4);
}

fn a_gibibyte_is_filled_in_twenty_calls(rig: Rig) {
    let stream = rig.heap().stream().unwrap();
    let mut buffer = stream.alloc(GIB + 1).unwrap();
    stream.fill(&mut buffer.view_mut(..GIB).unwrap(), 0xA5).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(rig.copy_calls(), 20);
    for seam in (12..30).map(|bit| 1 << bit).chain([768 * MIB]) {
        assert_eq!(rig.driver.read(buffer.address() + seam - 1, 2), [0xA5; 2], "at {seam}");
    }
    assert_eq!(rig.driver.read(buffer.address() + GIB - 1, 2), [0xA5, 0xCD]);
}

fn fills_of_every_byte_can_be_in_flight_at_once(rig: Rig) {
    let stream = rig.heap().stream().unwrap();
    let mut buffer = stream.alloc(256).unwrap();
    // On XRE4 a fill would block behind the hold.
    let hold = (!rig.is_xre4()).then(|| rig.hold(&stream));
    for byte in 0..=u8::MAX {
        stream.fill(&mut buffer.view_mut(u64::from(byte)..=u64::from(byte)).unwrap(), byte).unwrap();
    }
    drop(hold);
    assert_eq!(download(&stream, &buffer, 256), Vec::from_iter(0..=u8::MAX));
}

fn a_blocking_copy_keeps_its_place_among_other_threads_work(rig: Rig) {
    let device = rig.device();
    let (stream, follower) = (device.stream(), device.stream());
    // SAFETY: the size is a multiple of the granularity.
    let segment = unsafe { device.allocate_segment(32 * MIB) }.unwrap();
    // Long enough that whatever does not wait for the copy overtakes it.
    let (all, last_byte) = (segment.span(0, segment.size), segment.span(segment.size - 1, 1));
    let first_hold = device.hold(rig, stream);
    rig.driver.queue_fill(device.raw_stream(stream).unwrap(), all.address, all.len, 1);
    let has_turns =
        |count| eventually("a copy takes its turn", || rig.driver.calls_to("xpu_event_record") == count);

    // SAFETY: the handles and the host bytes outlive the scope, and one stream orders all the work.
    thread::scope(|scope| unsafe {
        scope.spawn(|| device.upload(stream, all, pageable(&mut vec![2; all.len as usize])).unwrap());
        has_turns(1);
        scope.spawn(|| device.fill(stream, last_byte, 3).unwrap());
        has_turns(2);
        let behind_copies = device.mark(stream);
        device.wait_on_stream(follower, behind_copies).unwrap();
        let followed = device.mark(follower);
        let _later_hold = device.hold(rig, stream);
        assert!(!device.passes_within(behind_copies, MOMENT));
        assert_eq!(rig.copy_calls(), 0);

        drop(first_hold);
        assert!(device.passes_within(followed, PATIENCE));
        assert_eq!(rig.driver.read(last_byte.address - 1, 2), [2, 3]);
    });
    // SAFETY: the marker has shown that the work on it has ended.
    unsafe { device.release_segment(segment) }.unwrap();
}

#[test]
fn a_blocking_upload_ends_only_once_the_default_stream_has_drained() {
    run(Library::Xre5, |rig| {
        let device = rig.device();
        // SAFETY: the bytes outlive the blocking upload, which is all that touches the segment.
        unsafe {
            let segment = device.allocate_segment(KIB).unwrap();
            device.upload(device.stream(), segment.span(0, 1), pageable(&mut [7])).unwrap();
            assert_eq!((rig.driver.calls_to("xpu_memcpy"), rig.driver.calls_to("xpu_wait")), (1, 1));
            device.release_segment(segment).unwrap();
        }
    });
}

#[test]
fn pinned_copies_do_not_block_where_they_can_be_queued() {
    run(Library::Xre5, |rig| {
        let stream = rig.heap().stream().unwrap();
        let (mut first, mut second) = (stream.alloc(KIB).unwrap(), stream.alloc(KIB).unwrap());
        let (mut source, hold) = (stream.heap().pinned(KIB).unwrap(), rig.hold(&stream));
        source.fill(6);
        let upload = stream.upload(&mut first, source).unwrap();
        stream.copy(&mut second, &first).unwrap();
        let download = stream.download(&second, stream.heap().pinned(KIB).unwrap()).unwrap();
        assert_eq!((upload.is_done(), download.is_done()), (Ok(false), Ok(false)));
        drop(hold);
        assert_eq!(*download.wait().unwrap(), [6; KIB as usize]);
    });
}
