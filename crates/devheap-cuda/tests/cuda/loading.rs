use std::{fs, ptr};

use devheap_backend::{BackendError, DeviceBackend};
use devheap_cuda::CudaDevice;
use devheap_standin::{Library, isolated};

use crate::on_standin;

#[track_caller]
fn why_unavailable<T: std::fmt::Debug>(result: Result<T, BackendError>) -> String {
    match result {
        Err(BackendError::Unavailable(why)) => why,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_missing_driver_is_an_error_that_names_the_libraries() {
    isolated(|| {
        if ["libcuda.so", "libcuda.so.1"]
            .iter()
            .any(|name| unsafe { libloading::Library::new(*name) }.is_ok())
        {
            return eprintln!("skipped: this machine has a CUDA driver");
        }
        for why in [why_unavailable(CudaDevice::count()), why_unavailable(CudaDevice::open(0))] {
            assert!(why.contains("tried libcuda.so.1 and libcuda.so"), "{why}");
        }
    });
}

fn refuses_a_driver_without(function: &str) {
    isolated(|| {
        let driver = Library::Cuda.load_without(function);
        assert!(why_unavailable(CudaDevice::open(0)).contains(&format!("lacks {function}")));
        assert_eq!(driver.calls(), 0);
    });
}

#[test]
fn a_missing_function_is_an_error_before_any_call() {
    refuses_a_driver_without("cuEventQuery");
}

#[test]
fn a_missing_function_that_only_cudarc_calls_is_an_error_too() {
    refuses_a_driver_without("cuCtxSetCurrent");
}

#[test]
fn a_driver_without_a_paging_function_has_no_virtual_memory() {
    isolated(|| {
        let driver = Library::Cuda.load_without("cuMemSetAccess");
        assert!(CudaDevice::open(0).unwrap().virtual_memory().is_none());
        assert!(driver.outstanding().is_empty());
    });
}

#[test]
fn kunlunxins_look_alike_does_not_pass_as_nvidia() {
    isolated(|| {
        let folder = tempfile::tempdir().unwrap();
        let (file, link) = (folder.path().join("libxpucuda.so"), folder.path().join("libcuda.so.1"));
        fs::copy(Library::Cuda.directory().join("libcuda.so"), &file).unwrap();
        std::os::unix::fs::symlink(file, &link).unwrap();
        let _loaded = unsafe { libloading::Library::new(&link) }.unwrap();
        assert!(why_unavailable(CudaDevice::open(0)).contains("Kunlunxin"));
    });
}

#[test]
fn a_driver_that_cannot_start_says_why() {
    on_standin(|driver| {
        driver.fail_call_to("cuInit", 0, 100);
        assert!(why_unavailable(CudaDevice::count()).contains("finds no device"));
        driver.fail_call_to("cuInit", 0, 34);
        assert!(why_unavailable(CudaDevice::open(0)).contains("code 34"));
    });
}

#[test]
fn a_device_describes_itself_and_others_are_refused() {
    on_standin(|driver| {
        assert_eq!(CudaDevice::count(), Ok(2));
        let device = CudaDevice::builder().virtual_memory(false).open(1).unwrap();
        let info = device.info();
        assert_eq!((info.backend, &*info.driver_version, info.capacity), ("cuda", "12.8", 16 << 30));
        assert!(info.is_emulated && info.stream_priorities && info.name.contains("stand-in"), "{info:?}");
        assert_eq!(device.available_bytes(), Ok(Some(driver.free_bytes(1))));
        assert!(device.virtual_memory().is_none());

        for ordinal in [2, 1 << 32, usize::MAX] {
            assert!(why_unavailable(CudaDevice::open(ordinal)).contains("the driver finds 2"));
        }
        assert!(why_unavailable(unsafe { CudaDevice::adopt_raw(ptr::null_mut()) }).contains("null"));
    });
}
