//! Finding and opening devices, with several backends in one process.

use std::sync::Mutex;

use devheap::backend::BackendError;
use devheap::{BackendKind, Buffer, DeviceName, Error, Stream};
use devheap_standin::isolated;

#[test]
fn a_name_reads_back_as_it_prints() {
    for &backend in BackendKind::ALL {
        let name = DeviceName::new(backend, 12);
        assert_eq!(name.to_string().parse(), Ok(name));
        assert_eq!(backend.as_str().to_uppercase().parse(), Ok(DeviceName::new(backend, 0)));
    }
}

#[test]
fn a_bad_name_is_an_invalid_request_that_says_what_is_expected() {
    let bad_backends = ["", ":0", "tpu", "auto:0", "cuda0"].map(|name| (name, "expected cuda, xpu"));
    let bad_numbers =
        ["cuda:", "cuda:-1", "cuda:0:0", "cuda:99999999999999999999"].map(|name| (name, "device number"));
    for (name, advice) in bad_backends.into_iter().chain(bad_numbers) {
        let error = devheap::open(name).unwrap_err();
        assert!(
            matches!(error, Error::InvalidRequest(_)) && error.to_string().contains(advice),
            "{name}: {error}"
        );
    }
}

struct Log(Mutex<String>);

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        *self.0.lock().unwrap() += &format!("{} {}\n", record.level(), record.args());
    }

    fn flush(&self) {}
}

/// Leaves this process with drivers that load and cannot be used, whatever the machine has.
fn break_cuda_and_vulkan() {
    devheap_standin::Library::Cuda.load_without("cuInit");
    break_vulkan();
}

fn break_vulkan() {
    // SAFETY: an isolated test has its process to itself, and has started no thread.
    unsafe { std::env::set_var("VK_ICD_FILENAMES", "/dev/null") };
}

#[test]
fn auto_logs_why_it_passed_a_backend_over_and_warns_of_an_emulated_one() {
    isolated(|| {
        static LOG: Log = Log(Mutex::new(String::new()));
        log::set_logger(&LOG).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        break_cuda_and_vulkan();
        devheap_standin::xre5();

        assert_eq!(devheap::open("auto").unwrap().backend().info().backend, "xpu");
        let log = LOG.0.lock().unwrap().clone();
        assert!(log.lines().any(|line| line.contains("passing over") && line.contains("cuInit")), "{log}");
        assert!(log.contains("WARN found no real accelerator, and chose xpu:0"), "{log}");
    });
}

#[test]
fn auto_prefers_cuda_to_xpu() {
    isolated(|| {
        break_vulkan();
        let _ = (devheap_standin::xre5(), devheap_standin::cuda());
        assert_eq!(devheap::open("auto").unwrap().backend().info().backend, "cuda");
    });
}

#[test]
fn with_no_accelerator_the_error_and_the_listing_give_every_reason() {
    isolated(|| {
        break_cuda_and_vulkan();
        devheap_standin::Library::Xre5.load_without("xpu_device_count");
        let Err(Error::Device(BackendError::Unavailable(text))) = devheap::open("auto") else { panic!() };
        let devices = devheap::devices();
        assert_eq!(
            Vec::from_iter(devices.unavailable.iter().map(|each| each.backend)),
            BackendKind::ACCELERATORS
        );
        for each in &devices.unavailable {
            assert!(text.contains(&format!("{}: {}", each.backend, each.reason)), "{text}");
        }
        assert_eq!(
            Vec::from_iter(devices.available.iter().map(|each| each.name.to_string())),
            ["host:0", "sim:0"]
        );
    });
}

#[test]
fn bytes_survive_a_tour_of_every_device_of_every_backend() {
    const LEN: u64 = (3 << 20) + 5;
    isolated(|| {
        let standins = [devheap_standin::cuda(), devheap_standin::xre4()];
        let names = ["host", "cuda:0", "cuda:1", "xpu:1", "vulkan", "xpu:0", "cuda:1", "vulkan", "host"];
        let streams = names.map(|name| devheap::open(name).and_then(|heap| heap.stream()).expect(name));
        let bytes: Vec<_> = (0..LEN).map(|at| (at % 251) as u8).collect();

        let mut staging = streams[0].heap().pinned(LEN).unwrap();
        staging.copy_from_slice(&bytes);
        let mut buffer = streams[0].alloc(LEN).unwrap();
        drop(streams[0].upload(&mut buffer, staging).unwrap());
        for [from, to] in streams.windows(2).map(|pair| [&pair[0], &pair[1]]) {
            buffer = move_between(from, buffer, to);
        }
        let last = streams.last().unwrap();
        let arrived = last.download(&buffer, last.heap().pinned(LEN).unwrap()).unwrap().wait().unwrap();
        assert!(*arrived == bytes[..]);

        drop((arrived, buffer, streams));
        assert!(standins.iter().all(|standin| standin.outstanding().is_empty()));
    });
}

/// Copies a buffer, then frees it and overwrites whatever takes its place.
fn move_between(from: &Stream, source: Buffer, to: &Stream) -> Buffer {
    let mut copy = to.alloc(source.len()).unwrap();
    to.copy_from_heap(&mut copy, from, &source).unwrap();
    drop(source);
    from.fill(&mut from.alloc(copy.len()).unwrap(), 0).unwrap();
    copy
}
