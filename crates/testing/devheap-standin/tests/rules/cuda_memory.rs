use std::thread;

use crate::raw::{MIB, cuda_event, cuda_stream, with_cuda};

const PAGE: u64 = 2 * MIB;
const ON_DEVICE_0: [u32; 8] = [1, 0, 1, 0, 0, 0, 0, 0];
const READ_WRITE: [u32; 3] = [1, 0, 3];

fn physical(len: u64) -> u64 {
    get!(cuMemCreate(len, ON_DEVICE_0.as_ptr(), 0))
}

fn mapped(handle: u64, len: u64) -> u64 {
    let address = get!(cuMemAddressReserve(len, 0, 0, 0));
    ok!(cuMemMap(address, len, 0, handle, 0));
    ok!(cuMemSetAccess(address, len, READ_WRITE.as_ptr(), 1));
    address
}

#[test]
fn capacity_is_enforced_for_each_device_and_reported_truly() {
    with_cuda(|driver| {
        driver.set_capacity(1024 * MIB);
        let mut out = 0_u64;
        for _ in 0..20 {
            let address = get!(cuMemAlloc_v2(1000 * MIB));
            assert_eq!((get!(cuMemGetInfo_v2(0)), driver.free_bytes(1)), (24 * MIB, 1024 * MIB));
            assert_eq!(call!(cuMemAlloc_v2(&raw mut out, 25 * MIB)), 2);
            ok!(cuMemFree_v2(address));
        }
        refused!(cuMemAlloc_v2(&raw mut out, 0), 1, "zero");
    });
}

#[test]
fn copies_keep_bytes_and_respect_bounds_and_kinds() {
    with_cuda(|_| {
        let data: Vec<u8> = (0..700_001_u32).map(|index| (index % 251) as u8).collect();
        let (len, mut back) = (data.len(), vec![0_u8; data.len()]);
        let [first, second] = [(); 2].map(|()| get!(cuMemAlloc_v2(len + 3)));
        ok!(cuMemcpyHtoD_v2(first + 3, data.as_ptr(), len));
        ok!(cuMemcpyDtoD_v2(second + 1, first + 3, len));
        ok!(cuMemcpyDtoH_v2(back.as_mut_ptr(), second + 1, len));
        assert!(back == data);
        ok!(cuMemcpyDtoH_v2(back.as_mut_ptr(), second, 1));
        assert_eq!(back[0], 0xCD, "fresh memory is not zeroed");
        refused!(cuMemcpyHtoD_v2(first + 4, data.as_ptr(), len), 1, "out of bounds");
        refused!(cuMemcpyHtoD_v2(back.as_mut_ptr(), first, 8), 1, "copy kind");
        refused!(cuMemcpyDtoD_v2(first, first + 4, 8), 1, "overlap");
        refused!(cuMemcpyDtoH_v2(get!(cuMemHostAlloc(8, 0)), first, 9), 1, "out of bounds");
    });
}

#[test]
fn memory_needs_its_own_context_on_the_calling_thread() {
    with_cuda(|_| {
        let (address, stream) = (get!(cuMemAlloc_v2(64)), cuda_stream());
        thread::spawn(move || refused!(cuMemFree_v2(address), 201, "no context")).join().unwrap();
        let other = get!(cuCtxCreate_v2(0, 1));
        refused!(cuMemFree_v2(address), 201, "another context");
        refused!(cuMemsetD8Async(address, 0, 64, stream), 201, "another context");
        refused!(cuMemsetD8_v2(address, 0, 64), 1, "is on device 0");
        assert_eq!(get!(cuCtxPopCurrent_v2()), other);
        ok!(cuMemFree_v2(address));
        refused!(cuMemFree_v2(address), 1, "not the start of a live allocation");
    });
}

#[test]
fn the_last_release_resets_the_primary_context_and_shows_what_was_leaked() {
    with_cuda(|driver| {
        get!(cuMemAlloc_v2(64));
        cuda_stream();
        ok!(cuDevicePrimaryCtxRelease_v2(0));
        assert_eq!((driver.outstanding().abandoned, driver.outstanding().device_bytes), (2, 0));
        refused!(cuCtxSynchronize(), 709, "destroyed");
        refused!(cuDevicePrimaryCtxRelease_v2(0), 201, "not retained");
    });
}

#[test]
fn finished_work_guards_its_memory_until_the_host_is_told() {
    with_cuda(|driver| {
        let (plain, pinned, page) =
            (get!(cuMemAlloc_v2(64)), get!(cuMemHostAlloc(64, 0)), mapped(physical(PAGE), PAGE));
        let (first, second) = (cuda_stream(), cuda_stream());
        ok!(cuMemcpyHtoDAsync_v2(plain, pinned, 64, first));
        ok!(cuMemsetD8Async(page, 1, 64, first));
        let (finished, has_finished) = std::sync::mpsc::channel();
        driver.queue(first, &[], move |_| finished.send(()).unwrap());
        has_finished.recv().unwrap();
        ok!(cuStreamSynchronize(second));
        refused!(cuMemFree_v2(plain), 1, "under queued work");
        refused!(cuMemFreeHost(pinned), 1, "under queued work");
        refused!(cuMemUnmap(page, PAGE), 1, "under queued work");
        refused!(cuDevicePrimaryCtxRelease_v2(0), 1, "under queued work");

        ok!(cuStreamWaitEvent(second, cuda_event(first), 0));
        ok!(cuStreamSynchronize(second));
        ok!(cuMemFree_v2(plain));
        ok!(cuMemFreeHost(pinned));
        ok!(cuMemUnmap(page, PAGE));
    });
}

#[test]
fn mappings_are_granular_whole_and_closed_until_access_is_set() {
    with_cuda(|_| {
        let (handle, range, mut out) =
            (physical(2 * PAGE), get!(cuMemAddressReserve(4 * PAGE, 0, 0, 0)), 0_u64);
        refused!(cuMemCreate(&raw mut out, MIB, ON_DEVICE_0.as_ptr(), 0), 1, "granularity");
        refused!(cuMemMap(range + MIB, 2 * PAGE, 0, handle, 0), 1, "granularity");
        refused!(cuMemMap(range, PAGE, PAGE, handle, 0), 1, "offset");
        refused!(cuMemMap(range + 3 * PAGE, 2 * PAGE, 0, handle, 0), 1, "not reserved");
        refused!(cuMemMap(range, PAGE, 0, handle, 0), 801, "the handle holds");
        refused!(cuMemMap(range, 3 * PAGE, 0, handle, 0), 801, "the handle holds");
        ok!(cuMemMap(range, 2 * PAGE, 0, handle, 0));
        refused!(cuMemMap(range + PAGE, 2 * PAGE, 0, handle, 0), 1, "mapped already");
        refused!(cuMemsetD8_v2(range, 0, 1), 1, "without ReadWrite access");
        refused!(cuMemUnmap(range, PAGE), 1, "only part");
        refused!(cuMemUnmap(range + PAGE, PAGE), 1, "only part");
        refused!(cuMemUnmap(range, 3 * PAGE), 1, "not mapped");
        refused!(cuMemAddressFree(range, 4 * PAGE), 1, "still has mappings");
        refused!(cuMemFree_v2(range), 1, "not the start of a live allocation");
        ok!(cuMemUnmap(range, 2 * PAGE));
        refused!(cuMemAddressFree(range, 2 * PAGE), 1, "not those of a reserved range");
        ok!(cuMemAddressFree(range, 4 * PAGE));
    });
}

#[test]
fn physical_memory_is_shared_by_its_mappings_and_lives_as_long_as_one_does() {
    with_cuda(|driver| {
        let handle = physical(PAGE);
        let (first, second) = (mapped(handle, PAGE), mapped(handle, PAGE));
        ok!(cuMemRelease(handle));
        refused!(cuMemRelease(handle), 1, "not a live");
        driver.write(first, &[7]);
        ok!(cuMemUnmap(first, PAGE));
        assert_eq!((driver.read(second, 1), driver.outstanding().device_bytes), (vec![7], PAGE));
        ok!(cuMemUnmap(second, PAGE));
        assert_eq!(driver.outstanding().device_bytes, 0);
    });
}

#[test]
fn only_plain_memory_has_an_ipc_handle() {
    with_cuda(|_| {
        let mut handle = [0_u8; 64];
        ok!(cuIpcGetMemHandle(&raw mut handle, get!(cuMemAlloc_v2(64))));
        refused!(cuIpcGetMemHandle(&raw mut handle, mapped(physical(PAGE), PAGE)), 1, "cuMemAlloc");
    });
}

#[test]
fn virtual_memory_can_be_hidden() {
    with_cuda(|driver| {
        assert_eq!(get!(cuDeviceGetAttribute(102, 0)), 1);
        driver.hide_virtual_memory();
        assert_eq!(get!(cuDeviceGetAttribute(102, 0)), 0);
        refused!(cuMemAddressReserve(0, PAGE, 0, 0, 0), 801, "no virtual memory");
    });
}

#[test]
fn the_pool_frees_in_stream_order_and_keeps_up_to_its_threshold() {
    with_cuda(|driver| {
        let (stream, pool, threshold) = (cuda_stream(), get!(cuDeviceGetDefaultMemPool(0)), MIB);
        ok!(cuMemPoolSetAttribute(pool, 4, &raw const threshold));
        let address = get!(cuMemAllocAsync(3 * MIB, stream));
        ok!(cuMemsetD8Async(address, 0, 64, stream));
        refused!(cuMemFreeAsync(address, cuda_stream()), 1, "under queued work");
        ok!(cuMemFreeAsync(address, stream));
        refused!(cuMemsetD8Async(address, 0, 64, stream), 1, "already freed");
        assert_eq!(driver.outstanding().device_bytes, 3 * MIB);
        ok!(cuStreamSynchronize(stream));
        assert_eq!(driver.outstanding().device_bytes, MIB);
        ok!(cuMemPoolTrimTo(pool, 0));
        assert_eq!(driver.outstanding().device_bytes, 0);
    });
}
