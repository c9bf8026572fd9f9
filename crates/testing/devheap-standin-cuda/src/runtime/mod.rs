//! The part of the CUDA 13 runtime that PyTorch uses, for a process that has this library in `LD_PRELOAD`.
//!
//! Like the real runtime it is a layer over the driver, so its streams, events and captures are the
//! driver's. Copies and fills really run. A kernel takes its place on the stream and computes nothing.

/// Exports runtime functions. Each runs in the thread's context, and its body returns the driver's code.
macro_rules! in_context {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $kind),*) -> i32 {
            match crate::runtime::call(stringify!($name), |call| crate::runtime::bind(call)) {
                0 => crate::runtime::remember($body),
                code => code,
            }
        }
    )*};
}

/// Exports runtime functions that are a driver function by another name.
macro_rules! forward {
    ($($name:ident = $target:ident($($argument:ident: $kind:ty),* $(,)?);)*) => {
        in_context! { $(fn $name($($argument: $kind),*) { $target($($argument),*) })* }
    };
}

/// Exports functions that ignore their arguments and succeed.
macro_rules! no_ops {
    ($($name:ident),* $(,)?) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i32 {
            0
        }
    )*};
}

mod controls;
mod device;
mod launch;
mod libraries;
mod memory;
mod stream;

use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};

use devheap_standin_core::{In, Out, Outcome};

use crate::codes::{self, NOT_READY, NOT_SUPPORTED};
use crate::{Call, DRIVER, State, context};

thread_local!(static LAST_ERROR: Cell<i32> = const { Cell::new(0) });

/// Keeps a failure for `cudaGetLastError`. The runtime numbers these errors as the driver does.
fn remember(code: i32) -> i32 {
    if ![0, NOT_READY].contains(&code) {
        LAST_ERROR.set(code);
    }
    code
}

/// Runs a function that the driver has no twin of. Any runtime call initializes the driver.
fn call(function: &'static str, body: impl FnOnce(&mut Call) -> Outcome) -> i32 {
    remember(DRIVER.call(function, |call| {
        call.vendor.is_initialized = true;
        body(call)
    }))
}

/// Gives a thread that has no context the first device's.
fn bind(state: &mut State) -> Outcome {
    if state.vendor.thread().contexts.is_empty() { select(state, 0) } else { Ok(()) }
}

/// Makes the device's primary context current. The runtime retains each once, and for good.
fn select(state: &mut State, device: usize) -> Outcome {
    let handle = match state.vendor.runtime_contexts[device] {
        Some(handle) => handle,
        None => context::retain_primary(state, device)?,
    };
    state.vendor.runtime_contexts[device] = Some(handle);
    let stack = &mut state.vendor.thread().contexts;
    stack.pop();
    stack.push(handle);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> i32 {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> i32 {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: i32) -> *const u8 {
    codes::describe(code).map_or("unrecognized error code\0", |[name, _]| name).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: i32) -> *const u8 {
    codes::describe(code).map_or("unrecognized error code\0", |[_, text]| text).as_ptr()
}

extern "C" fn not_supported() -> i32 {
    NOT_SUPPORTED
}

/// PyTorch insists on finding functions that it will never call, so every name is found.
#[unsafe(no_mangle)]
extern "C" fn cudaGetDriverEntryPointByVersion(
    name: In<c_char>,
    out: Out<*mut c_void>,
    _version: u32,
    _flags: u64,
    status: Out<u32>,
) -> i32 {
    let Ok(name) = name.text() else { return remember(codes::INVALID_VALUE) };
    let function = [format!("{name}_v2"), name].into_iter().find_map(|symbol| {
        let symbol = CString::new(symbol).ok()?;
        // SAFETY: the name is terminated. This library is preloaded, so its symbols come first.
        Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) }).filter(|found| !found.is_null())
    });
    call("cudaGetDriverEntryPointByVersion", |_| {
        out.set(function.unwrap_or(not_supported as *mut c_void))?;
        status.offer(0)
    })
}

// The stand-in keeps no log.
no_ops!(cuLogsRegisterCallback, cuLogsUnregisterCallback);
