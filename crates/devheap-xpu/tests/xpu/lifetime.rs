//! The end of a device and of a process, and forks.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, thread};

use devheap::Buffer;
use devheap::backend::{BackendError, DeviceBackend, Priority};
use devheap::xpu::XpuDevice;
use devheap_standin::Library;

use crate::markers::Direct;
use crate::rig::{KIB, MIB, MOMENT, PATIENCE, Rig, download, eventually, on_both, run_leaking, waiters};

on_both!(dropping_the_device_waits_for_its_work, a_forked_child_gets_an_error_and_makes_no_call);
on_both!(run_leaking => a_teardown_wakes_waits_and_ends_all_calls, a_stalled_stream_does_not_hang_the_exit);
on_both!(run_a_hundred_times => buffers_can_outlive_the_runtime);

fn dropping_the_device_waits_for_its_work(rig: Rig) {
    let device = rig.device();
    let (live, released) = (device.stream(), device.stream());
    let holds = [live, released].map(|stream| device.hold(rig, stream));
    device.mark(live);
    // SAFETY: nothing uses it again.
    unsafe { device.release_stream(released) }.unwrap();
    eventually("each stream has a waiter, if it needs one", || {
        waiters() == if rig.is_xre4() { 2 } else { 0 }
    });

    let dropping = thread::spawn(move || drop(device));
    for hold in holds {
        thread::sleep(MOMENT);
        assert!(!dropping.is_finished());
        drop(hold);
    }
    dropping.join().unwrap();
}

fn a_teardown_wakes_waits_and_ends_all_calls(rig: Rig) {
    let device = rig.device();
    let stream = device.stream();
    let _hold = device.hold(rig, stream);
    let markers = [(); 3].map(|()| device.mark(stream));
    // SAFETY: the handles are alive.
    let wait = || unsafe { device.wait_on_host(markers[2], Some(PATIENCE)) };
    thread::scope(|scope| {
        let waiting = scope.spawn(wait);
        assert!(!device.passes_within(markers[0], MOMENT));
        rig.driver.tear_down();
        assert_eq!(waiting.join().unwrap(), Err(BackendError::ShutDown));
    });

    let calls = rig.driver.calls();
    assert_eq!(device.create_stream(Priority::Normal), Err(BackendError::ShutDown));
    drop(device);
    eventually("the waiter ends", || waiters() == 0);
    assert_eq!(rig.driver.calls(), calls);
}

fn a_stalled_stream_does_not_hang_the_exit(rig: Rig) {
    let device = rig.device();
    let stream = device.stream();
    mem::forget(device.hold(rig, stream));
    assert!(!device.passes_within(device.mark(stream), MOMENT));
    mem::forget(device);
    // SAFETY: it only sets a timer, whose signal fails a process that hangs.
    unsafe { libc::alarm(PATIENCE.as_secs() as u32) };
}

fn run_a_hundred_times(library: Library, test: fn(Rig)) {
    let mut is_child = false;
    for _ in 0..100 {
        run_leaking(library, |rig| {
            is_child = true;
            test(rig);
        });
        if is_child {
            return;
        }
    }
}

fn buffers_can_outlive_the_runtime(rig: Rig) {
    static GLOBAL: Mutex<Option<(Rig, Buffer)>> = Mutex::new(None);
    thread_local!(static LOCAL: RefCell<Option<Buffer>> = const { RefCell::new(None) });

    /// A panic here aborts, which fails the run.
    extern "C" fn at_exit() {
        let (rig, buffer) = GLOBAL.lock().unwrap().take().unwrap();
        drop(buffer);
        eventually("the waiter ends", || waiters() == 0);
        // This thread and the waiter may each have a call under way when the first is answered.
        let calls = rig.driver.calls_after_tear_down();
        assert!(calls <= 1 + u64::from(rig.is_xre4()), "{calls} calls after the teardown");
        assert!(rig.driver.outstanding().device_bytes >= 2 * MIB);
        rig.driver.assert_no_violations();
    }

    let heap = rig.heap();
    let stream = heap.stream().unwrap();
    let [global, local] = [1, 2].map(|byte| {
        let mut buffer = stream.alloc(MIB).unwrap();
        stream.fill(&mut buffer.view_mut(..KIB).unwrap(), byte).unwrap();
        buffer
    });
    *GLOBAL.lock().unwrap() = Some((rig, global));
    LOCAL.set(Some(local));
    drop((heap, stream));
    // SAFETY: the handler is an ordinary function, and the timer's signal fails a process that hangs.
    unsafe {
        assert_eq!(libc::atexit(at_exit), 0);
        libc::alarm(PATIENCE.as_secs() as u32);
    }
    rig.driver.tear_down();
}

/// Whether `body` returns in a forked child.
fn survives_in_a_child(body: impl FnOnce()) -> bool {
    // SAFETY: the child never returns from here, and the timer ends it if it deadlocks.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0) == child && status == 0
    }
}

fn a_forked_child_gets_an_error_and_makes_no_call(rig: Rig) {
    let heap = rig.heap();
    let stream = heap.stream().unwrap();
    let mut buffer = stream.alloc(4 * MIB).unwrap();
    stream.fill(&mut buffer.view_mut(..KIB).unwrap(), 8).unwrap();
    // A device that the child can drop for good, with a waiter on XRE4.
    let device = rig.device();
    device.mark(device.stream());
    let mut inherited = Some((buffer, device));

    let is_over = AtomicBool::new(false);
    let survived = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                drop(heap.stream().unwrap().alloc(32 * MIB).unwrap());
                heap.synchronize().unwrap();
                heap.trim().unwrap();
            }
        });
        let survived = (0..10).all(|_| {
            survives_in_a_child(|| {
                let calls = rig.driver.calls();
                drop(inherited.take());
                assert!(stream.alloc(MIB).unwrap_err().to_string().contains("fork"));
                assert_eq!(heap.backend().create_stream(Priority::Normal), Err(BackendError::Forked));
                assert_eq!(XpuDevice::open(0).unwrap_err(), BackendError::Forked);
                assert_eq!(rig.driver.calls(), calls);
            })
        });
        is_over.store(true, Ordering::Relaxed);
        survived
    });
    assert!(survived);
    assert_eq!(download(&stream, &inherited.unwrap().0.view(..KIB).unwrap(), KIB), [8; KIB as usize]);
}
