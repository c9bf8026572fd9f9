use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use devheap::backend::BackendError;
use devheap::cuda::CudaDevice;
use devheap::cuda::cudarc::driver::CudaContext;
use devheap::{Buffer, Error, Heap};
use devheap_standin::isolated;

use crate::{MIB, contents, current_context, filled, on_standin, open};

#[test]
fn buffers_that_outlive_the_driver_leak_and_the_process_exits_cleanly() {
    static IN_STATIC: Mutex<Option<Buffer>> = Mutex::new(None);
    thread_local!(static IN_THREAD: RefCell<Option<Buffer>> = const { RefCell::new(None) });

    /// Plays a C++ static's destructor. A failed assertion in it aborts.
    extern "C" fn at_exit() {
        drop(IN_STATIC.lock().unwrap().take());
        assert_eq!(devheap_standin::cuda().calls_after_tear_down(), 1);
    }

    let mut is_child = false;
    for _ in 0..100 {
        isolated(|| {
            is_child = true;
            let (driver, heap) = (devheap_standin::cuda(), open(0));
            let stream = heap.stream().unwrap();
            *IN_STATIC.lock().unwrap() = Some(filled(&stream, MIB, 1));
            IN_THREAD.set(Some(filled(&stream, MIB, 2)));
            drop((heap, stream));
            driver.tear_down();
            assert_eq!(unsafe { libc::atexit(at_exit) }, 0);
        });
        if is_child {
            break;
        }
    }
}

#[test]
fn a_fresh_thread_gives_memory_back_and_keeps_its_context() {
    on_standin(|driver| {
        let other = CudaContext::new(1).unwrap();
        for virtual_memory in [true, false] {
            let heap =
                Heap::builder(CudaDevice::open(0).unwrap()).virtual_memory(virtual_memory).build().unwrap();
            let (stream, baseline) = (heap.stream().unwrap(), driver.free_bytes(0));
            for round in 0..20 {
                let model = stream.alloc(1 << 30).unwrap();
                assert!(driver.free_bytes(0) <= baseline - (1 << 30));
                let unload = || {
                    if round % 2 == 1 {
                        other.bind_to_thread().unwrap();
                    }
                    let before = current_context();
                    drop(model);
                    heap.synchronize().unwrap();
                    heap.trim().unwrap();
                    assert_eq!(current_context(), before);
                };
                thread::scope(|scope| scope.spawn(unload).join().unwrap());
                assert_eq!(driver.free_bytes(0), baseline);
            }
        }
    });
}

/// Whether `child` ran to its end in a fork of this process.
fn succeeds_in_a_fork(child: impl FnOnce()) -> bool {
    let mut status = -1;
    unsafe {
        match libc::fork() {
            0 => {
                // Ends a child that deadlocks.
                libc::alarm(30);
                libc::_exit(catch_unwind(AssertUnwindSafe(child)).is_err().into())
            }
            process => process > 0 && libc::waitpid(process, &mut status, 0) == process && status == 0,
        }
    }
}

#[test]
fn a_forked_child_is_told_so_and_calls_no_driver() {
    on_standin(|driver| {
        let heap = open(0);
        let (stream, is_done) = (heap.stream().unwrap(), AtomicBool::new(false));
        let mut inherited = Some(filled(&stream, 4 * MIB, 7));
        let children_passed = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    drop(stream.alloc(8 * MIB).unwrap());
                    heap.synchronize().unwrap();
                    heap.trim().unwrap();
                }
            });
            let passed = (0..20).all(|_| {
                succeeds_in_a_fork(|| {
                    let calls = driver.calls();
                    drop(inherited.take());
                    let error = stream.alloc(MIB).unwrap_err();
                    assert!(
                        error == Error::Device(BackendError::Forked) && error.to_string().contains("fork")
                    );
                    assert_eq!(CudaDevice::open(0).unwrap_err(), BackendError::Forked);
                    assert_eq!(driver.calls(), calls);
                })
            });
            is_done.store(true, Ordering::Relaxed);
            passed
        });
        assert!(children_passed);
        assert!(contents(&stream, &inherited.unwrap()).iter().all(|&byte| byte == 7));
    });
}

#[test]
fn a_forked_child_may_drop_the_device() {
    on_standin(|_| {
        let mut stream = Some(open(0).stream().unwrap());
        stream.as_ref().unwrap().synchronize().unwrap();
        assert!(succeeds_in_a_fork(|| drop(stream.take())));
    });
}

#[test]
fn no_single_failed_call_leaks_or_changes_the_threads_context() {
    on_standin(|driver| {
        let (device, own) = (CudaDevice::open(0).unwrap(), CudaContext::new(1).unwrap());
        let work = || -> Result<(), Box<dyn std::error::Error>> {
            let heap = Heap::builder(device.clone()).build()?;
            let (first, second) = (heap.stream()?, heap.stream()?);
            let mut buffer = first.alloc(3 * MIB)?;
            first.fill(&mut buffer, 7)?;
            assert_eq!(second.download(&buffer.view(..4)?, heap.pinned(4)?)?.wait()?[..], [7; 4]);
            Ok(())
        };
        for skip in 0.. {
            driver.fail_call(skip, 999);
            let result = work();
            if driver.cancel_failures() {
                assert!(result.is_ok() && skip > 50);
                break;
            }
            assert_eq!(current_context(), Some(own.cu_ctx()), "after failing call {skip}");
            assert_eq!(driver.outstanding().device_bytes, 0, "after failing call {skip}");
        }
    });
}
