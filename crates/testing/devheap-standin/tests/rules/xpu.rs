use std::thread;

use devheap_standin::{isolated, xre4, xre5};

use crate::raw::{MIB, symbol};

const TO_HOST: i32 = 0;
const TO_DEVICE: i32 = 1;

#[test]
fn xre4_has_no_query_and_no_asynchronous_copy() {
    isolated(|| {
        xre4();
        assert!(symbol("xpu_event_query").is_null() && symbol("xpu_memcpy_async").is_null());
        assert!(symbol("xpu_strerror").is_null() && !symbol("xpu_event_wait").is_null());
    });
}

#[test]
fn xre5_copies_asynchronously_and_answers_queries() {
    isolated(|| {
        let driver = xre5();
        let (stream, event) = (get!(xpu_stream_create()), get!(xpu_event_create()));
        let (address, pinned) = (get!(xpu_malloc(1, 0)), get!(xpu_host_alloc(1, 0)));
        driver.write(pinned, &[7]);
        let hold = driver.hold(stream);
        ok!(xpu_memcpy_async(address, pinned, 1, TO_DEVICE, stream));
        ok!(xpu_event_record(event, stream));
        assert_eq!((call!(xpu_event_query(event)), driver.read(address, 1)), (-600, vec![0xCD]));
        refused!(xpu_host_free(pinned), -707, "under queued work");
        drop(hold);
        while call!(xpu_event_query(event)) != 0 {
            thread::yield_now();
        }
        assert_eq!(driver.read(address, 1), [7]);
        ok!(xpu_host_free(pinned));
    });
}

#[test]
fn copy_free_and_the_default_stream_do_not_order_with_other_streams() {
    isolated(|| {
        let driver = xre4();
        let (stream, address, mut byte) = (get!(xpu_stream_create()), get!(xpu_malloc(1, 0)), 0_u8);
        let hold = driver.hold(stream);
        driver.queue_fill(stream, address, 1, 7);
        ok!(xpu_wait(0));
        ok!(xpu_memcpy(&raw mut byte, address, 1, TO_HOST));
        assert_eq!(byte, 0xCD);
        refused!(xpu_free(address), -707, "under queued work");
        drop(hold);
        ok!(xpu_wait(stream));
        ok!(xpu_memcpy(&raw mut byte, address, 1, TO_HOST));
        assert_eq!(byte, 7);
        ok!(xpu_free(address));
        ok!(xpu_stream_destroy(stream));
        assert!(driver.outstanding().is_empty());
    });
}

#[test]
fn the_current_device_is_per_thread_and_must_match() {
    isolated(|| {
        let driver = xre4();
        assert_eq!(call!(xpu_set_device(2)), -701);
        ok!(xpu_set_device(1));
        let (stream, address) = (get!(xpu_stream_create()), get!(xpu_malloc(1, 0)));
        let elsewhere = move || {
            refused!(xpu_free(address), -701, "current device is 0");
            refused!(xpu_wait(stream), -701, "current device is 0");
            refused!(xpu_memcpy(address, [0_u8].as_ptr(), 1, TO_DEVICE), -707, "is on device 1");
            ok!(xpu_memcpy_peer(0, get!(xpu_malloc(1, 0)), 1, address, 1));
        };
        thread::spawn(elsewhere).join().unwrap();
        driver.pose_as_simulator();
        assert_eq!(get!(xpu_current_device()), 65);
    });
}

#[test]
fn sizes_kinds_and_alignment_follow_the_vendor() {
    isolated(|| {
        xre4();
        let (address, host, mut out) =
            (get!(xpu_malloc(4096 * MIB, 0)), get!(xpu_host_alloc(400 * MIB, 0)), 0_u64);
        assert_eq!(address % 128, 64);
        assert_eq!(call!(xpu_malloc(&raw mut out, 4096 * MIB + 1, 0)), -705);
        get!(xpu_malloc(4096 * MIB + 1, 17));
        refused!(xpu_memcpy(address, host, 400 * MIB, TO_DEVICE), -999, "too large");
        refused!(xpu_memcpy(host, address, 1, 2), -707, "copy kind");
    });
}

#[test]
fn a_stream_cannot_wait_for_an_event_that_was_never_recorded_or_is_dead() {
    isolated(|| {
        let driver = xre4();
        let event = get!(xpu_event_create());
        refused!(xpu_stream_wait_event(0, event), -707, "never recorded");
        ok!(xpu_event_destroy(event));
        refused!(xpu_stream_wait_event(0, event), -707, "not a live event");
        assert_eq!(get!(xpu_event_create()), event);
        driver.tear_down();
        assert_eq!(call!(xpu_event_wait(event)), -702);
    });
}

#[test]
fn xre5_reports_a_fault_and_a_teardown_in_cudas_codes() {
    isolated(|| {
        let driver = xre5();
        let (stream, event) = (get!(xpu_stream_create()), get!(xpu_event_create()));
        let hold = driver.hold(stream);
        driver.queue(stream, &[], |memory| memory.fault("a wild store"));
        ok!(xpu_event_record(event, stream));
        drop(hold);
        refused!(xpu_wait(stream), -700, "a wild store");
        assert_eq!(call!(xpu_event_query(event)), -700);
        driver.tear_down();
        assert_eq!(call!(xpu_event_query(event)), -4);
    });
}

#[test]
fn freed_memory_comes_back_once_the_work_queued_before_has_ended() {
    isolated(|| {
        let driver = xre4();
        driver.set_capacity(MIB);
        let (stream, address, mut out) = (get!(xpu_stream_create()), get!(xpu_malloc(MIB, 0)), 0_u64);
        let hold = driver.hold(stream);
        ok!(xpu_free(address));
        assert_eq!(call!(xpu_malloc(&raw mut out, MIB, 0)), -705);
        drop(hold);
        ok!(xpu_wait(stream));
        get!(xpu_malloc(MIB, 0));
    });
}
