use devheap_backend::{BackendError, DeviceBackend, PageHandle, Priority, Span, VirtualMemory};
use devheap_cuda::CudaDevice;
use devheap_standin::{Standin, isolated};

use crate::on_standin;

const OUT_OF_MEMORY: i32 = 2;
const UNKNOWN: i32 = 999;

/// Runs a test with four unmapped pages and a range for them, which it must leave unmapped. It runs once with the
/// smallest pages and once with large ones.
fn with_pages(test: impl Fn(&Standin, &CudaDevice, &dyn VirtualMemory, Span, &[PageHandle])) {
    on_standin(|driver| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let memory = device.virtual_memory().unwrap();
        let size = 3 * memory.page_size();
        let range = memory.reserve_range(4 * size).unwrap();
        assert!(range.address.is_multiple_of(memory.page_size()));
        let small = [(); 4].map(|()| memory.allocate_page().unwrap());
        let large = [(); 4].map(|()| memory.allocate_large_page(size).unwrap());
        for (pages, size) in [(small, memory.page_size()), (large, size)] {
            test(driver, &device, memory, range.span(0, 4 * size), &pages);
            pages.into_iter().for_each(|page| memory.release_page(page).unwrap());
        }
        memory.release_range(range).unwrap();
    });
}

#[test]
fn a_run_of_pages_is_opened_by_one_call() {
    with_pages(|driver, _, memory, span, pages| unsafe {
        let calls = || (driver.calls_to("cuMemMap"), driver.calls_to("cuMemSetAccess"));
        let before = calls();
        memory.map(span, pages).unwrap();
        assert_eq!(calls(), (before.0 + 4, before.1 + 1));
        memory.unmap(span, pages).unwrap();
    });
}

#[test]
fn a_failed_map_leaves_nothing_mapped() {
    with_pages(|driver, _, memory, span, pages| {
        for (function, skip) in [("cuMemMap", 0), ("cuMemMap", 1), ("cuMemMap", 3), ("cuMemSetAccess", 0)] {
            driver.fail_call_to(function, skip, OUT_OF_MEMORY);
            assert_eq!(unsafe { memory.map(span, pages) }, Err(BackendError::OutOfMemory));
            assert_eq!(driver.outstanding().mappings, 0);
        }
    });
}

#[test]
fn a_failed_unmap_leaves_every_page_usable() {
    with_pages(|driver, device, memory, span, pages| unsafe {
        let stream = device.create_stream(Priority::Normal).unwrap();
        memory.map(span, pages).unwrap();
        for skip in 0..4 {
            driver.fail_call_to("cuMemUnmap", skip, UNKNOWN);
            assert!(matches!(
                memory.unmap(span, pages),
                Err(BackendError::Failed { call: "cuMemUnmap", .. })
            ));
            device.fill(stream, span, skip as u8).unwrap();
            device.synchronize(stream).unwrap();
            assert_eq!(driver.read(span.address, 1), [skip as u8]);
        }
        memory.unmap(span, pages).unwrap();
        device.release_stream(stream).unwrap();
    });
}

#[test]
fn a_page_whose_release_failed_keeps_its_size() {
    on_standin(|driver| unsafe {
        let device = CudaDevice::open(0).unwrap();
        let memory = device.virtual_memory().unwrap();
        let page = memory.allocate_large_page(3 * memory.page_size()).unwrap();
        driver.fail_call_to("cuMemRelease", 0, UNKNOWN);
        memory.release_page(page).unwrap_err();
        assert_eq!(device.usage().reserved_bytes, 3 * memory.page_size());
        memory.release_page(page).unwrap();
        assert_eq!(device.usage().reserved_bytes, 0);
    });
}

#[test]
fn a_map_that_cannot_be_undone_loses_the_device() {
    isolated(|| unsafe {
        let (driver, device) = (devheap_standin::cuda(), CudaDevice::open(0).unwrap());
        let memory = device.virtual_memory().unwrap();
        let range = memory.reserve_range(memory.page_size()).unwrap();
        driver.fail_call_to("cuMemSetAccess", 0, OUT_OF_MEMORY);
        driver.fail_call_to("cuMemUnmap", 0, UNKNOWN);
        driver.fail_call_to("cuMemUnmap", 1, UNKNOWN);
        let result = memory.map(range.span(0, range.size), &[memory.allocate_page().unwrap()]);
        assert!(matches!(result, Err(BackendError::Lost(_))), "{result:?}");
    });
}

#[test]
fn a_code_from_a_newer_driver_is_an_ordinary_failure() {
    on_standin(|driver| {
        let device = CudaDevice::open(0).unwrap();
        driver.fail_call_to("cuMemGetInfo_v2", 0, 12345);
        let error = device.available_bytes().unwrap_err();
        assert_eq!(error.to_string(), "cuMemGetInfo_v2 failed: unknown error (code 12345)");
        assert!(device.available_bytes().is_ok());
    });
}

#[test]
fn a_lost_device_is_never_called_again() {
    isolated(|| unsafe {
        let (driver, device) = (devheap_standin::cuda(), CudaDevice::open(0).unwrap());
        let stream = device.create_stream(Priority::Normal).unwrap();
        let marker = device.record_marker(stream).unwrap();
        driver.lose_device();
        let (calls, error) = (driver.calls(), device.has_passed(marker).unwrap_err());
        assert!(matches!(error, BackendError::Lost(_)), "{error:?}");

        assert_eq!(device.release_marker(marker), Err(error.clone()));
        assert_eq!(device.release_stream(stream), Err(error));
        drop(device);
        assert_eq!(driver.calls(), calls + 1);
    });
}
