//! The runtime's functions and constants, and finding them.

use std::error::Error;
use std::ffi::{c_int, c_uint, c_void};
use std::mem;
use std::sync::OnceLock;

use devheap_backend::{BackendError, ForkWatch, Result};
use libloading::Library;

use crate::code::{Code, Failure, Generation};

/// XRE5, XRE4, and the link that only some installations have.
const LIBRARIES: [&str; 3] = ["libxpurt.so.2", "libxpurt.so.1", "libxpurt.so"];

pub const MAIN_MEMORY: c_int = 0;

/// A pointer that only the runtime may follow: a stream, an event, or a side of a copy.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Pointer(pub *mut c_void);

// SAFETY: the runtime's objects belong to the process, and using one takes `unsafe`.
unsafe impl Send for Pointer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pointer {}

impl Pointer {
    pub fn at(address: u64) -> Self {
        Self(address as *mut c_void)
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn plus(self, offset: u64) -> Self {
        Self(self.0.wrapping_byte_add(offset as usize))
    }
}

/// Not CUDA's numbers.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum CopyKind {
    Download = 0,
    Upload = 1,
    OnDevice = 2,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum Attribute {
    Model = 4,
    MainCapacity = 5,
}

macro_rules! functions {
    (required { $($name:ident($($argument:ty),*);)* } optional { $($extra:ident($($extra_argument:ty),*);)* }) => {
        /// The functions of a library that stays loaded for good.
        #[derive(Debug)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Code,)*
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> Code>,)*
            pub is_standin: bool,
            pub generation: Generation,
        }

        impl Api {
            fn resolve(library: &Library) -> Result<Self, String> {
                // SAFETY: the signatures are the vendor's, and `open` never unloads the library.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).or(Err(concat!("no ", stringify!($name))))?,)*
                        $($extra: library.get(stringify!($extra)).ok().map(|symbol| *symbol),)*
                        is_standin: library.get::<*const ()>("devheap_standin").is_ok(),
                        // Until the runtime has been asked.
                        generation: Generation::Xre4,
                    })
                }
            }
        }
    };
}

functions! {
    required {
        xpu_device_count(*mut c_int);
        xpu_current_device(*mut c_int);
        xpu_set_device(c_int);
        xpu_device_get_attr(*mut u64, Attribute, c_int);
        xpu_get_runtime_version(*mut u32, *mut u32);
        xpu_get_driver_version(*mut u32, *mut u32);
        xpu_malloc(*mut Pointer, u64, c_int);
        xpu_free(Pointer);
        xpu_host_alloc(*mut Pointer, u64, c_uint);
        xpu_host_free(Pointer);
        xpu_memcpy(Pointer, Pointer, u64, CopyKind);
        xpu_stream_create(*mut Pointer);
        xpu_stream_destroy(Pointer);
        xpu_stream_wait_event(Pointer, Pointer);
        xpu_wait(Pointer);
        xpu_event_create(*mut Pointer);
        xpu_event_record(Pointer, Pointer);
        xpu_event_wait(Pointer);
        xpu_event_destroy(Pointer);
    }
    optional {
        xpu_event_query(Pointer);
        xpu_memcpy_async(Pointer, Pointer, u64, CopyKind, Pointer);
    }
}

impl Api {
    /// Loads the first library that has every required function.
    pub fn load() -> Result<Self> {
        // A child inherits the runtime's open sessions, which the kernel driver ties to the parent.
        static LOADED_BY: OnceLock<ForkWatch> = OnceLock::new();
        LOADED_BY.get().map_or(Ok(()), ForkWatch::check)?;

        let mut reasons = Vec::new();
        for name in LIBRARIES {
            match Self::open(name) {
                Ok(api) => {
                    LOADED_BY.get_or_init(ForkWatch::new);
                    log::debug!("loaded the XPU runtime from {name}");
                    return api.with_generation();
                }
                Err(reason) => reasons.push(reason),
            }
        }
        Err(BackendError::Unavailable(format!("cannot load the XPU runtime: {}", reasons.join("; "))))
    }

    fn open(name: &str) -> Result<Self, String> {
        // SAFETY: a library of this name is the vendor's, whose initialisers ask nothing of the caller.
        let library = unsafe { Library::new(name) }.map_err(|error| {
            let reason = error.source().unwrap_or(&error).to_string();
            format!("{name}: {}", reason.trim_start_matches(name).trim_start_matches(": "))
        })?;
        let api = Self::resolve(&library).map_err(|reason| format!("{name}: {reason}"));
        // The runtime may have started threads and registered exit handlers.
        mem::forget(library);
        api
    }

    fn with_generation(self) -> Result<Self> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes two integers.
        self.ensure_started(unsafe { (self.xpu_get_runtime_version)(&mut major, &mut minor) })?;
        Ok(Self { generation: if major < 5 { Generation::Xre4 } else { Generation::Xre5 }, ..self })
    }

    pub fn device_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        self.ensure_started(unsafe { (self.xpu_device_count)(&mut count) })?;
        Ok(count.max(0) as usize)
    }

    /// What one of this runtime's return values means. `None` for success.
    pub fn failure(&self, code: Code) -> Option<Failure> {
        code.failure(self.generation)
    }

    fn ensure_started(&self, code: Code) -> Result<()> {
        let Some(failure) = self.failure(code) else { return Ok(()) };
        Err(BackendError::Unavailable(format!("the XPU runtime (libxpurt) did not start: {failure}")))
    }
}
