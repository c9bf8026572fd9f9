//! A caller's bad value is an error that changes nothing.

use devheap::backend::DeviceBackend;
use devheap::sim::Call;
use devheap::{Cause, Error, Heap, InvalidRequest};

use crate::rig::*;

#[test]
fn huge_sizes_fail_at_once_and_never_wrap_to_small_ones() {
    for virtual_memory in [true, false] {
        let rig = Rig::new(device().capacity(64 * MIB).virtual_memory(virtual_memory));
        let [stream] = rig.streams();
        drop((stream.alloc(8 * MIB), stream.alloc(8)));
        let (before, calls) = (rig.stats(), rig.device.calls() - rig.device.calls_of(Call::AvailableBytes));
        for len in [0, 3, 254, 255, 256, 510, 511, 2 * MIB]
            .map(|less| u64::MAX - less)
            .into_iter()
            .chain([1 << 63, 65 * MIB])
        {
            for result in [stream.alloc(len), stream.alloc_aligned(len, 2 * MIB)] {
                let error = figures(result);
                assert_eq!(
                    (error.cause, error.requested_bytes, error.steps_tried),
                    (Cause::NeverFits, len, vec![])
                );
            }
        }
        assert_eq!(stream.alloc_array(1 << 62, 4).unwrap_err(), InvalidRequest::SizeOverflow.into());
        for alignment in [0, 3, 4 * MIB, 1 << 63] {
            assert_eq!(
                stream.alloc_aligned(8, alignment).unwrap_err(),
                InvalidRequest::Alignment(alignment).into()
            );
        }
        assert_eq!(rig.pinned(u64::MAX).unwrap_err(), Error::OutOfHostMemory(u64::MAX));
        let after = rig.stats();
        assert_eq!((after.live_bytes, after.reserved_bytes), (before.live_bytes, before.reserved_bytes));
        // An error asks the driver what is free, and nothing else.
        assert_eq!(rig.device.calls() - rig.device.calls_of(Call::AvailableBytes), calls);
    }
}

#[test]
fn empty_buffers_own_no_bytes_and_work_everywhere() {
    let rig = Rig::new(device());
    let [a, b] = rig.streams();
    let (mut first, second) = (a.alloc(0).unwrap(), a.alloc_aligned(0, 4096).unwrap());
    assert!(first.is_empty() && first.span().is_none());
    b.fill(&mut first, 1).unwrap();
    b.copy(&mut first, &second).unwrap();
    second.record_use(&b).unwrap();
    assert_eq!(contents(&b, &first, 0), [0u8; 0]);
    drop((first, second));
    assert_eq!((rig.stats().allocations, rig.device.usage().driver_calls), (0, 0));
}

#[test]
fn every_allowed_alignment_holds() {
    for virtual_memory in [true, false] {
        let rig = Rig::new(device().page_size(64 * KIB).virtual_memory(virtual_memory));
        let [stream] = rig.streams();
        let buffers: Vec<_> =
            (0..=21).map(|bit| (stream.alloc_aligned(111, 1 << bit).unwrap(), 1 << bit)).collect();
        assert!(buffers.iter().all(|(buffer, alignment)| buffer.address() % alignment == 0));
    }
}

#[test]
fn views_stay_inside_their_buffer() {
    let rig = Rig::new(device());
    let buffer = rig.stream().unwrap().alloc(100).unwrap();
    let out_of_bounds = |start, end, len| Error::from(InvalidRequest::OutOfBounds { start, end, len });
    assert_eq!(buffer.view(..101).unwrap_err(), out_of_bounds(0, 101, 100));
    assert_eq!(buffer.view(101..).unwrap_err(), out_of_bounds(101, 100, 100));
    assert_eq!(buffer.view(..=u64::MAX).unwrap_err(), out_of_bounds(0, u64::MAX, 100));
    assert_eq!(buffer.view(10..20).unwrap().view(5..11).unwrap_err(), out_of_bounds(5, 11, 10));
    assert_eq!(buffer.view(10..20).unwrap().view(5..).unwrap().address(), buffer.address() + 15);
}

#[test]
fn another_heaps_buffers_and_streams_are_refused() {
    let (rig, other) = (Rig::new(device()), Rig::new(device()));
    let (stream, foreign) = (rig.stream().unwrap(), other.stream().unwrap());
    let buffer = foreign.alloc(8).unwrap();
    let refused = Err(InvalidRequest::ForeignHeap.into());
    assert_eq!(stream.submit(&[&buffer], &mut [], |_| panic!("must not run")), refused);
    assert_eq!(buffer.record_use(&stream), refused);
    assert_eq!(stream.wait_for(&foreign), refused);
}

#[test]
fn a_refused_upload_gives_its_data_back() {
    let rig = Rig::new(device());
    let [stream] = rig.streams();
    let mut data = rig.pinned(4).unwrap();
    data.copy_from_slice(b"kept");
    let failed = stream.upload(&mut stream.alloc(5).unwrap(), data).unwrap_err();
    assert_eq!(failed.error, InvalidRequest::LengthMismatch { from: 4, to: 5 }.into());
    assert_eq!(&*failed.host.unwrap().wait().unwrap(), b"kept");
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let builder = || Heap::builder(device().capacity(8 * MIB).build());
    for builder in [builder().growth_unit(0), builder().initial_reservation(u64::MAX)] {
        assert!(matches!(builder.build(), Err(Error::InvalidRequest(InvalidRequest::Setting(_)))));
    }
    let heap = builder().budget(u64::MAX).growth_unit(u64::MAX).virtual_memory(false).build().unwrap();
    assert_eq!(heap.budget(), 8 * MIB);
    heap.stream().unwrap().alloc(1).unwrap();
    assert_eq!(
        figures(builder().budget(0).build().unwrap().stream().unwrap().alloc(1)).cause,
        Cause::NeverFits
    );
}
