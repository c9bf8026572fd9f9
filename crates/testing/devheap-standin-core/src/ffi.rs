//! The C boundary. Pointer arguments have types that only a C caller can make, so entry points are safe code.

use std::ffi::{CStr, c_char};

use crate::{Outcome, require};

/// A pointer through which the caller wants a result.
#[derive(Debug)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    /// Stores the result.
    pub fn set(&self, value: T) -> Outcome {
        self.set_all(&[value])
    }

    /// Stores an array for which the API says that the caller has made room.
    pub fn set_all(&self, values: &[T]) -> Outcome {
        require(!self.0.is_null(), "a result pointer is null")?;
        // SAFETY: the vendor's API obliges the caller to pass room for the result.
        unsafe { self.0.copy_from(values.as_ptr(), values.len()) };
        Ok(())
    }

    /// Stores a result that the caller may decline with a null pointer.
    pub fn offer(&self, value: T) -> Outcome {
        if self.0.is_null() { Ok(()) } else { self.set(value) }
    }

    /// Reads an argument that is both input and output.
    pub fn get(&self) -> Outcome<T> {
        In(self.0).get()
    }
}

/// A pointer to the caller's input.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    /// Whether the caller left the argument out.
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Reads the value.
    pub fn get(&self) -> Outcome<T> {
        Ok(self.array(1)?[0])
    }

    /// Reads an array of the length that the API prescribes.
    pub fn array(&self, len: usize) -> Outcome<Vec<T>> {
        if len == 0 {
            return Ok(Vec::new());
        }
        require(!self.is_null(), "an argument pointer is null")?;
        // SAFETY: the vendor's API obliges the caller to pass this many values.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) }.to_vec())
    }
}

impl In<c_char> {
    /// Reads a C string.
    pub fn text(&self) -> Outcome<String> {
        require(!self.is_null(), "a string is null")?;
        // SAFETY: the vendor's API obliges the caller to pass a terminated string.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// Exports C functions that run through `crate::DRIVER`. The first parameter names the [`Call`](crate::Call).
#[macro_export]
#[expect(clippy::crate_in_macro_def, reason = "each library has a driver of its own")]
macro_rules! entry_points {
    ($(fn $name:ident($call:ident $(, $argument:ident: $kind:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) extern "C" fn $name($($argument: $kind),*) -> i32 {
            crate::DRIVER.call(stringify!($name), |$call| $body)
        }
    )*};
}
