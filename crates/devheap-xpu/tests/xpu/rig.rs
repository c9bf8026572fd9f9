use std::ffi::{CStr, CString, c_int};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, mem, ptr, thread};

use devheap::xpu::{RawStream, XpuDevice, XpuStreamExt};
use devheap::{Heap, Readable, Stream};
use devheap_standin::{Hold, Library, Standin};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A timeout that held work is sure to outlast.
pub const MOMENT: Duration = Duration::from_millis(20);
/// A timeout that only a hang reaches.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Makes a test of each function for each generation, through [`run`] or the named runner.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => { $crate::rig::on_both!($crate::rig::run => $($test),*); };
    ($run:path => $($test:ident),* $(,)?) => {$(
        mod $test {
            #[allow(unused_imports)]
            use super::*;

            #[test]
            fn xre4() {
                $run(devheap_standin::Library::Xre4, super::$test);
            }

            #[test]
            fn xre5() {
                $run(devheap_standin::Library::Xre5, super::$test);
            }
        }
    )*};
}
pub(crate) use on_both;

/// Runs a test that must break no rule and give everything back.
pub fn run(library: Library, test: fn(Rig)) {
    run_leaking(library, |rig| {
        test(rig);
        rig.assert_nothing_is_held();
    });
}

/// Runs a test that ends with a dead driver, which can be given nothing back.
pub fn run_leaking(library: Library, test: impl FnOnce(Rig)) {
    devheap_standin::isolated(|| test(Rig { library, driver: library.load() }));
}

#[derive(Clone, Copy)]
pub struct Rig {
    pub library: Library,
    pub driver: &'static Standin,
}

impl Rig {
    pub fn is_xre4(self) -> bool {
        self.library == Library::Xre4
    }

    pub fn device(self) -> Arc<XpuDevice> {
        XpuDevice::open(0).unwrap()
    }

    pub fn heap(self) -> Heap {
        self.heap_on(0)
    }

    pub fn heap_on(self, ordinal: usize) -> Heap {
        Heap::builder(XpuDevice::open(ordinal).unwrap()).build().unwrap()
    }

    pub fn hold(self, stream: &Stream) -> Hold {
        self.driver.hold(stream.xpu_stream().unwrap())
    }

    pub fn copy_calls(self) -> u64 {
        self.driver.calls_to("xpu_memcpy") + self.driver.calls_to("xpu_memcpy_async")
    }

    pub fn assert_nothing_is_held(self) {
        assert_eq!(self.driver.outstanding(), Default::default());
        eventually("the waiters end", || waiters() == 0);
    }
}

/// Calls that the heap's user makes to the runtime itself.
impl Rig {
    pub fn set_device(self, device: c_int) {
        self.call(c"xpu_set_device", device);
    }

    pub fn current_device(self) -> c_int {
        let mut device = -1;
        self.call(c"xpu_current_device", &raw mut device);
        device
    }

    pub fn create_stream(self) -> RawStream {
        let mut stream = ptr::null_mut();
        self.call(c"xpu_stream_create", &raw mut stream);
        stream
    }

    pub fn drain_and_destroy(self, stream: RawStream) {
        self.call(c"xpu_wait", stream);
        self.call(c"xpu_stream_destroy", stream);
    }

    fn call<A>(self, name: &CStr, argument: A) {
        let soname = CString::new(self.library.soname()).unwrap();
        // SAFETY: the library is loaded, and the callers above pass each function the one argument that it takes.
        let code = unsafe {
            let symbol = libc::dlsym(libc::dlopen(soname.as_ptr(), libc::RTLD_NOW), name.as_ptr());
            mem::transmute::<*mut libc::c_void, extern "C" fn(A) -> c_int>(symbol)(argument)
        };
        assert_eq!(code, 0, "{name:?}");
    }
}

pub fn download(stream: &Stream, from: &impl Readable, len: u64) -> Vec<u8> {
    stream.download(from, stream.heap().pinned(len).unwrap()).unwrap().wait().unwrap().to_vec()
}

/// How many waiter threads this process has.
pub fn waiters() -> usize {
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).unwrap_or_default();
    fs::read_dir("/proc/self/task")
        .unwrap()
        .flatten()
        .map(name)
        .filter(|name| name == "devheap-xpu\n")
        .count()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened that {what}");
        thread::sleep(Duration::from_micros(200));
    }
}
