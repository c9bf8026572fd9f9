//! The memory handler of NEP 49, over the host heap.
//!
//! NumPy calls it on any thread, with or without the GIL, and only with pointers that it gave out.

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::{PyCapsule_New, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::host::{self, Host};
use crate::system::Pages;
use crate::untouched::SHORTEST_LAZY;

/// Places in NumPy's table of C functions, which never move.
const GET_FEATURE_VERSION: usize = 211;
const SET_HANDLER: usize = 304;
/// `NPY_1_22_API_VERSION`, the first with handlers.
const FIRST_FEATURE_VERSION: c_uint = 0xf;

/// NumPy asks for huge pages for arrays from this length on, while its switch is on.
const SHORTEST_IN_HUGE_PAGES: usize = 4 << 20;

/// NumPy's `_set_madvise_hugepage`, which returns the switch's old state. NumPy 1.22 has no other way to read it.
static SET_HUGE_PAGES: OnceLock<Py<PyAny>> = OnceLock::new();

/// Version 1 of `PyDataMem_Handler`.
#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    context: Option<&'static ()>,
    malloc: extern "C" fn(*mut c_void, usize) -> *mut u8,
    calloc: extern "C" fn(*mut c_void, usize, usize) -> *mut u8,
    realloc: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut u8,
    free: unsafe extern "C" fn(*mut c_void, *mut u8, usize),
}

static HANDLER: Handler = {
    let mut name = [0; 127];
    *name.first_chunk_mut().unwrap() = *b"devheap";
    Handler { name, version: 1, context: None, malloc, calloc, realloc, free }
};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(install_numpy, module)?)
}

#[pyfunction]
fn install_numpy(py: Python<'_>, learn: bool) -> PyResult<()> {
    let refusal = |why: String| PyRuntimeError::new_err(format!("devheap cannot serve NumPy: {why}"));
    let version: String = py.import("numpy")?.getattr("__version__")?.extract()?;
    let core = if version.starts_with("1.") { "core" } else { "_core" };
    let extension = py.import(format!("numpy.{core}._multiarray_umath"))?;
    let table = c_functions(&extension)?;
    // SAFETY: every NumPy has this function there.
    let feature_version =
        unsafe { table.add(GET_FEATURE_VERSION).cast::<extern "C" fn() -> c_uint>().read() };
    if feature_version() < FIRST_FEATURE_VERSION {
        return Err(refusal(format!("it needs NumPy 1.22 or later, and this is {version}")));
    }
    _ = SET_HUGE_PAGES.set(extension.getattr("_set_madvise_hugepage")?.unbind());
    host::open(learn).map_err(refusal)?;

    type SetHandler = unsafe extern "C" fn(*mut PyObject) -> *mut PyObject;
    let handler = (&raw const HANDLER).cast_mut().cast();
    // SAFETY: this NumPy has the function. The handler and the capsule's name are static, NumPy writes to
    // neither, and both calls return a new reference or null with an error set.
    unsafe {
        let capsule =
            Bound::from_owned_ptr_or_err(py, PyCapsule_New(handler, c"mem_handler".as_ptr(), None))?;
        let set_handler = table.add(SET_HANDLER).cast::<SetHandler>().read();
        Bound::from_owned_ptr_or_err(py, set_handler(capsule.as_ptr())).map(drop)
    }
}

/// The table is a static of NumPy's extension, which is never unloaded.
fn c_functions(extension: &Bound<'_, PyModule>) -> PyResult<NonNull<*const c_void>> {
    Ok(extension.getattr("_ARRAY_API")?.cast_into::<PyCapsule>()?.pointer_checked(None)?.cast())
}

/// The pages that NumPy's own allocator would ask for.
fn pages_for(len: usize) -> Pages {
    if len < SHORTEST_IN_HUGE_PAGES {
        return Pages::Any;
    }
    let is_on = Python::try_attach(|py| {
        // A call fails while an exception is pending, and NumPy may allocate as it cleans up after one.
        let pending = PyErr::take(py);
        let is_on = SET_HUGE_PAGES.get().is_some_and(|set| read_switch(set.bind(py)).unwrap_or(false));
        pending.into_iter().for_each(|error| error.restore(py));
        is_on
    });
    if is_on == Some(true) { Pages::Huge } else { Pages::Default }
}

/// The GIL is held throughout, so no Python code sees the switch change.
fn read_switch(set: &Bound<'_, PyAny>) -> PyResult<bool> {
    let is_on = set.call1((false,))?.is_truthy()?;
    set.call1((is_on,)).map(|_| is_on)
}

/// NumPy turns a null pointer into `MemoryError`.
fn or_null(call: impl FnOnce(&Host) -> Option<*mut u8>) -> *mut u8 {
    catch_unwind(AssertUnwindSafe(|| call(host::get()?))).ok().flatten().unwrap_or(ptr::null_mut())
}

extern "C" fn malloc(_: *mut c_void, len: usize) -> *mut u8 {
    or_null(|host| host.alloc(len, pages_for(len)).ok())
}

extern "C" fn calloc(_: *mut c_void, count: usize, size: usize) -> *mut u8 {
    or_null(|host| {
        let len = count.checked_mul(size)?;
        let pages = pages_for(len);
        let zeroed = || host.alloc_zeroed(len, pages).ok().map(<*mut u8>::expose_provenance);
        // NumPy's own lets other threads run while it zeroes.
        let detached = (len >= SHORTEST_LAZY).then(|| Python::try_attach(|py| py.detach(zeroed))).flatten();
        detached.unwrap_or_else(zeroed).map(ptr::with_exposed_provenance_mut)
    })
}

/// # Safety
///
/// As for C's `realloc`.
unsafe extern "C" fn realloc(context: *mut c_void, old: *mut u8, len: usize) -> *mut u8 {
    if old.is_null() {
        return malloc(context, len);
    }
    // SAFETY: the caller's promise.
    or_null(|host| unsafe { host.realloc(old, len, pages_for(len)) })
}

/// # Safety
///
/// As for C's `free`. The size is not needed, and NumPy's is only a guess for an empty array.
unsafe extern "C" fn free(_: *mut c_void, pointer: *mut u8, _: usize) {
    _ = catch_unwind(|| host::get().is_some_and(|host| host.free(pointer)));
}
