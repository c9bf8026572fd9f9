//! Loading the driver, and knowing when it may no longer be called.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::mem::{self, ManuallyDrop};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{process, ptr};

use cudarc::driver::sys::CUdevice;
use devheap_backend::{BackendError, ForkWatch, Result};
use libloading::Library;
use libloading::os::unix::{self, RTLD_LAZY};

use crate::api::{Api, CALLED_BY_CUDARC, OptionalApi, PagingApi, call};
use crate::status::Status;

/// The name under which the driver is installed.
const NAME: &str = "libcuda.so.1";
/// The name that programs are linked against, and that cudarc loads. Toolkits give it to a stub that does nothing.
const LINKER_NAME: &str = "libcuda.so";

pub(crate) const STUB_ADVICE: &str =
    "is the CUDA toolkit's stub, not the driver (code 34): take its folder `stubs` out of LD_LIBRARY_PATH";

/// The process that initialised the driver, or 0. Its children inherit a driver that they cannot use.
static INITIALISED_IN: AtomicU32 = AtomicU32::new(0);

/// The initialised driver, as one device sees it.
#[derive(Debug)]
pub(crate) struct Driver {
    pub api: Api,
    pub paging: Option<PagingApi>,
    pub optional: OptionalApi,
    pub is_standin: bool,
    pub fork: ForkWatch,
    fatal: OnceLock<BackendError>,
}

impl Driver {
    pub fn load() -> Result<Self> {
        if ![0, process::id()].contains(&INITIALISED_IN.load(Ordering::Relaxed)) {
            return Err(BackendError::Forked);
        }
        let installed = || open_library(NAME, 0);
        // The handles of a driver that the process has loaded already are good for no other copy of it.
        if let Ok(loaded) = open_library(LINKER_NAME, libc::RTLD_NOLOAD) {
            return Self::start(LINKER_NAME, &loaded).or_else(|error| match installed() {
                Ok(other) if file_of(&other) != file_of(&loaded) => Self::start(NAME, &other),
                _ => Err(error),
            });
        }
        let (name, library) = installed().map(|library| (NAME, library)).or_else(|first| {
            open_library(LINKER_NAME, 0).map(|library| (LINKER_NAME, library)).map_err(|second| {
                BackendError::Unavailable(format!(
                    "no CUDA driver: tried {NAME} and {LINKER_NAME} ({first}; {second})"
                ))
            })
        })?;
        Self::start(name, &library)
    }

    fn start(name: &str, library: &Library) -> Result<Self> {
        let refuse = |why: &str| BackendError::Unavailable(format!("{name} {why}"));
        // SAFETY: the symbol is only looked for.
        let exports = |symbol: &str| unsafe { library.get::<*const ()>(symbol) }.is_ok();
        if exports("xpu_device_count") || is_named_as_kunlunxin(library) {
            return Err(refuse("is Kunlunxin's look-alike of the CUDA driver: use the xpu backend"));
        }
        let lacks = |function| refuse(&format!("lacks {function}: it is too old, or not NVIDIA's driver"));
        // SAFETY: the library goes by the driver's name, and is never unloaded.
        let (api, paging, optional) = unsafe {
            (Api::find(library).map_err(lacks)?, PagingApi::find(library).ok(), OptionalApi::find(library))
        };
        if let Some(function) = CALLED_BY_CUDARC.into_iter().find(|function| !exports(function)) {
            return Err(lacks(function));
        }
        let is_standin = exports("devheap_standin");
        let driver =
            Self { api, paging, optional, is_standin, fork: ForkWatch::new(), fatal: OnceLock::new() };

        // SAFETY: the flags must be 0.
        match unsafe { (api.cuInit)(0) } {
            Status::SUCCESS => {
                INITIALISED_IN.store(process::id(), Ordering::Relaxed);
                Ok(driver)
            }
            Status::DEINITIALIZED => Err(BackendError::ShutDown),
            Status::STUB_LIBRARY => Err(refuse(STUB_ADVICE)),
            Status::NO_DEVICE => Err(refuse("finds no device")),
            Status::NOT_INITIALIZED => Err(refuse("cannot start, as happens after a fork (code 3)")),
            status => Err(refuse(&format!("cannot start: {}", driver.describe(status)))),
        }
    }

    pub fn device_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: it only writes the count.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }?;
        Ok(count as usize)
    }

    pub fn device(&self, ordinal: usize) -> Result<CUdevice> {
        let count = self.device_count()?;
        if ordinal >= count {
            let why = format!("there is no CUDA device {ordinal}: the driver finds {count}");
            return Err(BackendError::Unavailable(why));
        }
        let mut device = 0;
        // SAFETY: it only writes the device.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal as c_int)) }?;
        Ok(device)
    }

    /// Fails if the driver must not be called.
    pub fn ensure_alive(&self) -> Result<()> {
        self.fork.check()?;
        self.fatal.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Turns a call's status into a result, and remembers one that is fatal.
    pub fn judge(&self, call: &'static str, status: Status) -> Result<()> {
        Err(match status {
            Status::SUCCESS => return Ok(()),
            Status::OUT_OF_MEMORY => BackendError::OutOfMemory,
            Status::DEINITIALIZED => self.give_up(BackendError::ShutDown),
            _ => match status.cause_of_loss() {
                Some(cause) => {
                    self.give_up(BackendError::Lost(format!("{call} reported {cause} (code {})", status.0)))
                }
                None => BackendError::Failed { call, reason: self.describe(status) },
            },
        })
    }

    /// As [`Self::judge`], for a call that asks whether work has ended.
    pub fn judge_query(&self, call: &'static str, status: Status) -> Result<bool> {
        if status == Status::NOT_READY { Ok(false) } else { self.judge(call, status).map(|()| true) }
    }

    /// Ends all calls, and returns the error that they fail with from now on.
    pub fn give_up(&self, error: BackendError) -> BackendError {
        self.fatal.get_or_init(|| error).clone()
    }

    fn describe(&self, status: Status) -> String {
        type Describe = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
        let mut text = ptr::null();
        // SAFETY: a `Status` is laid out as a `CUresult`. The driver gives a static string, or null for a
        // code that it does not know.
        let text = unsafe {
            let describe = mem::transmute::<*const (), Describe>(self.api.cuGetErrorString as *const ());
            let is_known = describe(status, &mut text) == Status::SUCCESS && !text.is_null();
            if is_known { CStr::from_ptr(text) } else { c"unknown error" }
        };
        format!("{} (code {})", text.to_string_lossy(), status.0)
    }
}

/// The library is never unloaded: the driver has threads and exit handlers of its own.
fn open_library(name: &str, flags: c_int) -> Result<ManuallyDrop<Library>, String> {
    // SAFETY: whatever goes by the driver's name is trusted to be safe to load.
    match unsafe { unix::Library::open(Some(name), RTLD_LAZY | flags) } {
        Ok(library) => Ok(ManuallyDrop::new(library.into())),
        Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    }
}

/// Kunlunxin's runtime installs `libcuda.so.1` as a link to its own `libxpucuda.so`.
fn is_named_as_kunlunxin(library: &Library) -> bool {
    file_of(library)
        .is_some_and(|file| file.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libxpu")))
}

/// The file that the library's code comes from, with links followed.
fn file_of(library: &Library) -> Option<PathBuf> {
    // SAFETY: the symbol's address is only looked up. `dladdr` fills in plain data, whose file name lives as
    // long as the library.
    let name = unsafe {
        let address = *library.get::<*const libc::c_void>("cuInit").ok()?;
        let mut info: libc::Dl_info = mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| CStr::from_ptr(info.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}
