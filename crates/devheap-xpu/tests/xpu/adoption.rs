use std::ptr;

use devheap::backend::{BackendError, DeviceBackend};
use devheap::host::HostDevice;
use devheap::xpu::{XpuBufferExt, XpuHeapExt, XpuJobExt, XpuStreamExt};
use devheap::{Error, Heap, StreamOptions};

use crate::rig::{KIB, MIB, Rig, download, eventually, on_both};

on_both!(
    an_adopted_stream_is_handed_back_with_its_work_protected,
    an_adopted_stream_is_left_alone_after_a_failed_hand_back,
    the_default_stream_can_be_adopted,
    a_stream_can_be_adopted_by_its_number,
    a_kernel_gets_its_stream_and_device_and_is_ordered,
);

fn an_adopted_stream_is_handed_back_with_its_work_protected(rig: Rig) {
    let (heap, raw) = (rig.heap(), rig.create_stream());
    // SAFETY: it is this device's, and is destroyed last.
    let stream = unsafe { heap.adopt_xpu_stream(raw, StreamOptions::new()) }.unwrap();
    assert_eq!(stream.xpu_stream(), Ok(raw));
    let (buffer, hold) = (stream.alloc(MIB).unwrap(), rig.hold(&stream));
    rig.driver.queue_fill(raw, buffer.xpu_pointer().unwrap() as u64, MIB, 1);
    drop((buffer, stream));
    assert_eq!(heap.trim(), Ok(0));

    drop(hold);
    rig.drain_and_destroy(raw);
    heap.synchronize().unwrap();
    assert!(heap.trim().unwrap() >= MIB);
    drop(heap);
    assert_eq!(rig.driver.calls_to("xpu_stream_destroy"), 1);
}

fn an_adopted_stream_is_left_alone_after_a_failed_hand_back(rig: Rig) {
    let (heap, raw) = (rig.heap(), rig.create_stream());
    // SAFETY: it is this device's, and is destroyed after the result has been dropped.
    let stream = unsafe { heap.adopt_xpu_stream(raw, StreamOptions::new()) }.unwrap();
    // The heap's last marker is recorded, and the backend's own is not.
    (1..10).for_each(|skip| rig.driver.fail_call_to("xpu_event_record", skip, -712));
    drop(stream);
    rig.driver.cancel_failures();
    rig.drain_and_destroy(raw);
    drop(heap);
    rig.driver.assert_no_violations();
    eventually("the last event is destroyed", || rig.driver.outstanding().events == 0);
}

fn the_default_stream_can_be_adopted(rig: Rig) {
    let heap = rig.heap_on(1);
    // SAFETY: the default stream is never destroyed.
    let stream = unsafe { heap.adopt_xpu_stream(ptr::null_mut(), StreamOptions::new()) }.unwrap();
    let mut buffer = stream.alloc(KIB).unwrap();
    stream.fill(&mut buffer, 4).unwrap();
    assert_eq!(download(&heap.stream().unwrap(), &buffer, KIB), [4; KIB as usize]);
}

fn a_stream_can_be_adopted_by_its_number(rig: Rig) {
    let (heap, raw) = (rig.heap(), rig.create_stream());
    let device = heap.xpu_device().unwrap();
    // SAFETY: it is this device's, and is destroyed last.
    let handle = unsafe { device.adopt_raw_stream(raw.expose_provenance()) }.unwrap();
    assert_eq!(device.raw_stream(handle), Ok(raw));
    // SAFETY: nothing else uses the handle.
    unsafe { device.release_stream(handle) }.unwrap();
    rig.drain_and_destroy(raw);
}

fn a_kernel_gets_its_stream_and_device_and_is_ordered(rig: Rig) {
    let heap = rig.heap_on(1);
    let [producer, consumer, reader] = [(); 3].map(|()| heap.stream().unwrap());
    let (mut input, mut output) = (producer.alloc(KIB).unwrap(), consumer.alloc(KIB).unwrap());
    let hold = rig.hold(&producer);
    let produce = producer.submit(&[], &mut [&mut input], |job| {
        job.xpu_launch(|raw| rig.driver.queue_fill(raw, job.writes()[0].address, KIB, 20))
    });
    let consume = consumer.submit(&[&input], &mut [&mut output], |job| {
        let (from, to) = (job.reads()[0].address, job.writes()[0].address);
        job.xpu_launch(|raw| {
            assert_eq!((Ok(raw), rig.current_device()), (consumer.xpu_stream(), 1));
            rig.driver.queue(raw, &[(from, KIB), (to, KIB)], move |memory| {
                let doubled: Vec<_> = memory.read(from, KIB as usize).iter().map(|byte| byte * 2).collect();
                memory.write(to, &doubled);
            });
        })
    });
    assert_eq!((produce, consume, rig.current_device()), (Ok(Ok(())), Ok(Ok(())), 0));
    drop((input, hold));
    assert_eq!(download(&reader, &output, KIB), [40; KIB as usize]);
}

#[test]
fn another_backends_heap_has_no_xpu_handles() {
    let heap = Heap::builder(HostDevice::new().unwrap()).build().unwrap();
    let stream = heap.stream().unwrap();
    let errors = [
        heap.xpu_device().err(),
        // SAFETY: null is always allowed.
        unsafe { heap.adopt_xpu_stream(ptr::null_mut(), StreamOptions::new()) }.err(),
        stream.xpu_stream().err(),
        stream.alloc(KIB).unwrap().xpu_pointer().err(),
        stream.submit(&[], &mut [], |job| job.xpu_launch(drop)).unwrap().err(),
    ];
    for error in errors {
        assert_eq!(error, Some(Error::Device(BackendError::Unsupported("XPU handles"))));
    }
}
