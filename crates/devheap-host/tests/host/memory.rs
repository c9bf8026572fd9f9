use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use devheap_backend::{BackendError, DeviceBackend, Priority, Region, Result, VirtualMemory};
use devheap_host::HostDevice;

use crate::MIB;

const SMALL_PAGE: u64 = 64 << 10;

/// The permissions of each kernel mapping that overlaps the region.
fn kernel_mappings(region: Region) -> Vec<String> {
    let hex = |text| u64::from_str_radix(text, 16).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let overlapping = maps.lines().filter_map(|line| {
        let (start, rest) = line.split_once('-')?;
        let (end, rest) = rest.split_once(' ')?;
        (hex(start) < region.address + region.size && hex(end) > region.address).then(|| rest[..4].to_owned())
    });
    overlapping.collect()
}

/// The bytes of RAM behind each page file that the process has open.
fn page_files() -> Vec<u64> {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    descriptors
        .filter(|path| fs::read_link(path).is_ok_and(|name| name.to_string_lossy().contains("devheap-pages")))
        .map(|path| fs::metadata(path).unwrap().blocks() * 512)
        .collect()
}

/// Runs the calling test again in a process of its own, for tests that watch or exhaust what a
/// process shares.
fn alone(test: fn() -> Result<()>) -> Result<()> {
    const FLAG: &str = "DEVHEAP_HOST_TEST_IS_ALONE";
    if std::env::var_os(FLAG).is_some() {
        return test();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output =
        command.args(["--exact", std::thread::current().name().unwrap()]).env(FLAG, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}", output.status);
    Ok(())
}

#[test]
fn the_default_device_has_the_machines_ram_and_2_mib_pages() -> Result<()> {
    let device = HostDevice::new()?;
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let total_kib: u64 = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(device.info().capacity >= total_kib * 1024, "a container may show less, never more");
    assert_eq!(device.virtual_memory().unwrap().page_size(), 2 * MIB);
    Ok(())
}

#[test]
fn an_impossible_page_size_is_refused_by_name() {
    for size in [0, 256, 3 * MIB, 1 << 31, u64::MAX] {
        let error = HostDevice::builder().page_size(size).build().unwrap_err();
        assert!(error.to_string().contains(&format!("page size {size} ")), "{error}");
    }
}

#[test]
fn segments_and_pages_share_the_capacity_and_pinned_memory_does_not() -> Result<()> {
    let device = HostDevice::builder().capacity(4 * MIB).build()?;
    unsafe {
        device.allocate_pinned(8 * MIB)?;
        let segment = device.allocate_segment(2 * MIB)?;
        device.allocate_page()?;
        assert_eq!(device.available_bytes()?, Some(0));
        assert_eq!(device.allocate_page(), Err(BackendError::OutOfMemory));
        assert_eq!(device.allocate_segment(SMALL_PAGE), Err(BackendError::OutOfMemory));
        device.release_segment(segment)?;
    }
    device.allocate_page().map(drop)
}

#[test]
fn sizes_beyond_the_address_space_are_out_of_memory() -> Result<()> {
    let device = HostDevice::builder().capacity(u64::MAX).build()?;
    assert_eq!(unsafe { device.allocate_segment(1 << 63) }, Err(BackendError::OutOfMemory));
    assert_eq!(unsafe { device.allocate_pinned(isize::MAX as u64) }, Err(BackendError::OutOfMemory));
    assert_eq!(device.usage(), Default::default());
    Ok(())
}

#[test]
fn addresses_without_a_page_allow_no_access() -> Result<()> {
    alone(|| unsafe {
        let device = HostDevice::new()?;
        let range = device.reserve_range(6 * MIB)?;
        let pages = [device.allocate_page()?, device.allocate_page()?, device.allocate_page()?];
        assert_eq!(kernel_mappings(range), ["---p"]);
        device.map(range.span(0, 6 * MIB), &pages)?;
        assert_eq!(kernel_mappings(range), ["rw-s"]);
        device.unmap(range.span(2 * MIB, 2 * MIB), &pages[1..2])?;
        assert_eq!(kernel_mappings(range), ["rw-s", "---p", "rw-s"]);
        Ok(())
    })
}

#[test]
fn released_memory_goes_back_to_the_system_and_so_does_a_dropped_devices() -> Result<()> {
    alone(|| unsafe {
        let device = HostDevice::new()?;
        let (stream, range) = (device.create_stream(Priority::Normal)?, device.reserve_range(4 * MIB)?);
        let pages = [device.allocate_page()?, device.allocate_page()?];
        device.map(range.span(0, 4 * MIB), &pages)?;
        device.fill(stream, range.span(0, 4 * MIB), 1)?;
        device.synchronize(stream)?;
        device.unmap(range.span(0, 2 * MIB), &pages[..1])?;
        assert_eq!(page_files(), [4 * MIB]);
        device.release_page(pages[0])?;
        assert_eq!(page_files(), [2 * MIB]);

        let (released, kept) = (device.allocate_segment(MIB)?, device.allocate_segment(MIB)?);
        let pinned = Region { address: device.allocate_pinned(MIB)?.start.addr().get() as u64, ..kept };
        device.release_segment(released)?;
        assert!(kernel_mappings(released).is_empty());

        drop(device);
        assert!(page_files().is_empty());
        assert!([range, kept, pinned].iter().all(|&region| kernel_mappings(region).is_empty()));
        Ok(())
    })
}

#[test]
fn a_hundred_thousand_pages_in_order_take_one_descriptor_and_one_mapping() -> Result<()> {
    alone(|| unsafe {
        let device = HostDevice::builder().capacity(u64::MAX).page_size(SMALL_PAGE).build()?;
        let range = device.reserve_range(100_000 * SMALL_PAGE)?;
        for first in (0..100_000).step_by(100) {
            let pages = (0..100).map(|_| device.allocate_page()).collect::<Result<Vec<_>>>()?;
            device.map(range.span(first * SMALL_PAGE, 100 * SMALL_PAGE), &pages)?;
        }
        assert_eq!((page_files().len(), kernel_mappings(range).len()), (1, 1));
        Ok(())
    })
}

#[test]
fn tens_of_thousands_of_scattered_pages_work_and_the_kernels_limit_is_out_of_memory() -> Result<()> {
    const PAGES: usize = 70_000;
    const BATCH: usize = 1000;
    alone(|| unsafe {
        let device = HostDevice::builder().capacity(u64::MAX).page_size(SMALL_PAGE).build()?;
        let range = device.reserve_range(PAGES as u64 * SMALL_PAGE)?;
        let at =
            |first: usize, count: usize| range.span(first as u64 * SMALL_PAGE, count as u64 * SMALL_PAGE);
        let mut pages = (0..PAGES).map(|_| device.allocate_page()).collect::<Result<Vec<_>>>()?;
        fastrand::Rng::with_seed(1).shuffle(&mut pages);

        let mut mapped = 0;
        for batch in pages.chunks(BATCH) {
            if let Err(error) = device.map(at(mapped, BATCH), batch) {
                assert_eq!(error, BackendError::OutOfMemory);
                let refused = Region { address: at(mapped, BATCH).address, size: SMALL_PAGE, ..range };
                assert_eq!(kernel_mappings(refused), ["---p"]);
                break;
            }
            mapped += BATCH;
        }
        assert!(mapped >= 50_000, "only {mapped} pages were mapped");

        // A new thread needs mappings too.
        let (stream, last) = (device.create_stream(Priority::Normal)?, at(mapped - 1, 1));
        device.fill(stream, last, 7)?;
        device.synchronize(stream)?;
        device.unmap(at(0, mapped), &pages[..mapped])?;
        device.map(at(0, 1), &pages[mapped - 1..mapped])?;
        assert_eq!((range.address as *const u8).read(), 7);
        Ok(())
    })
}

#[test]
fn every_range_starts_on_a_page_and_has_all_its_addresses() -> Result<()> {
    for page_size in [SMALL_PAGE, 2 * MIB, 1024 * MIB] {
        let device = HostDevice::builder().page_size(page_size).build()?;
        for pages in 1..=8 {
            unsafe {
                // It shifts where the system puts the next mapping.
                device.allocate_segment(device.info().segment_granularity)?;
                let range = device.reserve_range(pages * page_size)?;
                assert_eq!((range.address % page_size, range.size), (0, pages * page_size));
                let last_byte = Region { address: range.address + range.size - 1, size: 1, ..range };
                assert_eq!(kernel_mappings(range), ["---p"]);
                assert_eq!(kernel_mappings(last_byte), ["---p"]);
                if pages % 2 == 0 {
                    device.release_range(range)?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn an_exported_file_is_the_segment_and_outlives_it() {
    use std::os::unix::fs::FileExt;

    let device = crate::small_device().build().unwrap();
    let segment = unsafe { device.allocate_exportable(crate::MIB) }.unwrap();
    let Ok(devheap_backend::Export::Fd(descriptor)) = (unsafe { device.export(segment) }) else { panic!() };
    let (file, start, mut seen) = (std::fs::File::from(descriptor), segment.address as *mut u8, [0; 2]);
    file.write_all_at(&[7], 0).unwrap();
    unsafe { start.add(1).write(start.read() + 1) };
    assert!(file.set_len(0).is_err(), "a shorter file would make the segment fault");
    assert_eq!(device.usage().reserved_bytes, crate::MIB);

    unsafe { device.release_segment(segment) }.unwrap();
    file.read_exact_at(&mut seen, 0).unwrap();
    assert_eq!((seen, file.metadata().unwrap().len()), ([7, 8], crate::MIB));
    assert!(unsafe { device.export(segment) }.is_err());
}
