//! A lost device, and a forked child.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use devheap::backend::{BackendError, DeviceBackend, Priority};
use devheap::vulkan::{VulkanBufferExt, VulkanDevice};
use devheap::{Error, Heap};

use crate::rig::{Gpu, MIB, Rig, Setup, assert_filled, sparse};

#[test]
fn a_lost_device_is_never_called_again_and_leaks() {
    let gpu = Gpu::new(Setup::default());
    let backend = gpu.adopt(sparse(), std::slice::from_ref(&gpu.queue)).unwrap();
    let stream = Heap::builder(backend.clone()).build().unwrap().stream().unwrap();
    let mut buffer = stream.alloc(MIB).unwrap();
    stream.fill(&mut buffer, 1).unwrap();

    gpu.spy.is_lost.store(true, SeqCst);
    let lost = unsafe { backend.allocate_segment(MIB) }.unwrap_err();
    assert!(matches!(&lost, BackendError::Lost(text) if text.contains("vkAllocateMemory")), "{lost}");
    let calls = gpu.spy.calls.load(SeqCst);
    assert_eq!(backend.create_stream(Priority::Normal), Err(lost.clone()));
    assert_eq!(stream.fill(&mut buffer, 2), Err(Error::Device(lost)));
    drop((buffer, stream, backend));
    assert_eq!(gpu.spy.calls.load(SeqCst), calls);
    assert_eq!(Arc::strong_count(&gpu), 2, "a device with leaked objects must not be destroyed");

    unsafe { gpu.device.device_wait_idle() }.unwrap();
    assert_eq!(gpu.take_messages(), [""; 0]);
}

#[test]
fn a_semaphore_that_jumps_to_its_largest_value_is_a_lost_device_and_no_progress() {
    for blocks in [false, true] {
        let gpu = Gpu::new(Setup::default());
        let backend = gpu.adopt(sparse(), std::slice::from_ref(&gpu.queue)).unwrap();
        let stream = backend.create_stream(Priority::Normal).unwrap();
        unsafe {
            backend.submit(stream, &[], &[]).unwrap();
            let marker = backend.record_marker(stream).unwrap();
            gpu.spy.is_silently_lost.store(true, SeqCst);
            let answer = if blocks { backend.wait_on_host(marker, None) } else { backend.has_passed(marker) };
            assert!(matches!(answer, Err(BackendError::Lost(_))), "{answer:?}");
            assert_eq!(backend.is_idle(stream), answer);
            gpu.device.device_wait_idle().unwrap();
        }
    }
}

#[test]
fn a_forked_child_gets_errors_and_leaves_the_parent_unharmed() {
    let rig = Rig::new(Setup::default(), sparse());
    let heap = rig.heap();
    let stream = heap.stream().unwrap();
    let mut inherited = Some(stream.alloc(4 * MIB).unwrap());
    stream.fill(inherited.as_mut().unwrap(), 6).unwrap();
    VulkanDevice::count().unwrap();

    let is_over = AtomicBool::new(false);
    let statuses = thread::scope(|scope| {
        scope.spawn(|| {
            let busy = heap.stream().unwrap();
            while !is_over.load(SeqCst) {
                busy.fill(&mut busy.alloc(2 * MIB).unwrap(), 1).unwrap();
                busy.synchronize().unwrap();
                heap.trim().unwrap();
            }
        });
        let statuses = [(); 5].map(|()| {
            in_child(|| {
                let (calls, forked) =
                    (rig.gpu.spy.calls.load(SeqCst), Some(Error::Device(BackendError::Forked)));
                let has_no_slice = inherited.take().unwrap().vulkan_slice().err() == forked;
                has_no_slice
                    && stream.alloc(MIB).err() == forked
                    && unsafe { rig.allocate_segment(MIB) } == Err(BackendError::Forked)
                    && VulkanDevice::open(0).err() == Some(BackendError::Forked)
                    && rig.gpu.spy.calls.load(SeqCst) == calls
            })
        });
        is_over.store(true, SeqCst);
        statuses
    });
    assert_eq!(statuses, [0; 5]);
    assert_filled(&stream, &inherited.unwrap(), 6);
}

/// The wait status of a child that runs `body`: 0 if that returned `true`. An alarm ends a deadlock.
fn in_child(body: impl FnOnce() -> bool) -> i32 {
    let mut status = -1;
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(20);
                libc::_exit(i32::from(!catch_unwind(AssertUnwindSafe(body)).unwrap_or(false)))
            }
            -1 => {}
            child => _ = libc::waitpid(child, &mut status, 0),
        }
    }
    status
}
